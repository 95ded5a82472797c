"""Samples and tokens a second, MFU and peak memory. The logger's clock is a fake one, which the model advances."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from support import tiny
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from treadle._engine.diagnostics import workload
from treadle._engine.diagnostics.peak_flops import peak_flops
from treadle._engine.diagnostics.tokens import num_tokens
from treadle._logging import run_logger, terminal
from treadle._logging.throughput import Totals, speed_between
from treadle._scoring import train_metrics

IDS = torch.zeros(4, 6, dtype=torch.int64)


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(run_logger, "time", SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(train_metrics, "_FLUSH_AFTER_SECONDS", -1)  # as the real clock would for such slow steps
    return clock


def language_model():
    return nn.Sequential(nn.Embedding(10, 8), nn.Linear(8, 10))


def speed(folder="run"):
    return tiny.record(folder)["attempts"][-1]["speed"]


@pytest.mark.parametrize("calls", [1, 2])
def test_a_run_records_and_shows_its_speed(clock, monkeypatch, capsys, calls):
    def objective(model, batch):
        is_first = clock.now == 0
        clock.now += 100 if is_first or not model.training else 0.5  # neither warm-up nor validation counts
        return sum(model(batch).square().mean() for _ in range(calls))

    monkeypatch.setattr(terminal, "_PLAIN_INTERVAL", 0)
    monkeypatch.setattr(workload, "_gpu_name", lambda device: "a card")
    monkeypatch.setattr(workload, "peak_flops", lambda name, arithmetic: 100_000)
    batches = [IDS[:, :3], *[IDS] * 19]
    model = language_model()
    trainer = tiny.trainer(model, objective=objective, quiet=False)
    trainer.fit(DataLoader(batches, None), DataLoader([IDS], None), epochs=1, check_validation=False)
    with FlopCounterMode(display=False) as counter:
        model(IDS).sum().backward()
    mfu = calls * counter.get_total_flops() / 0.5 / 100_000
    expected = {"samples_per_s": 8, "tokens_per_s": 48, "mfu": pytest.approx(mfu)}
    last_timing = json.loads(Path("run/timing.jsonl").read_text().splitlines()[-1])
    for recorded in (speed(), last_timing):
        assert {name: recorded[name] for name in expected} == expected
    lines = capsys.readouterr().out.splitlines()
    assert f"8 samples/s, 48 tokens/s, {mfu:.1%} MFU, " in lines[-1]
    assert any(f"48 tokens/s  {mfu:.1%} MFU" in line and line.endswith("B peak memory") for line in lines)
    assert set(tiny.logged()[-1]) == {"step", "loss", "lr", "grad_norm"}


def test_on_the_cpu_there_is_no_mfu_and_the_memory_is_the_processs():
    held = torch.ones(50_000_000, dtype=torch.uint8)
    tiny.trainer().fit(tiny.loader(), epochs=1)
    assert set(speed()) == {"samples_per_s", "peak_memory_bytes"}
    assert held.nbytes < speed()["peak_memory_bytes"] < 1000 * held.nbytes


def test_tokens_are_those_of_all_processes():
    one_of_four = Totals(seconds=2, samples=32, local_tokens=80, local_samples=8)
    assert speed_between(Totals(), one_of_four, None) == {"samples_per_s": 16, "tokens_per_s": 160}


@pytest.mark.parametrize(
    ("batch", "has_embedding", "count"),
    [
        (IDS, True, 24),
        ([IDS.int(), IDS], True, 24),
        ({"text": IDS, "label": IDS[:, 0]}, True, 24),
        ({"pixels": torch.zeros(4, 3), "input_ids": IDS}, False, 24),
        ([IDS.byte(), IDS], False, 0),
        ([IDS.float(), IDS], True, 0),
        ([IDS[:, 0], IDS], True, 0),
        ([IDS.bool()], True, 0),
        (["text"], True, 0),
        ({}, True, 0),
    ],
)
def test_what_counts_as_tokens(batch, has_embedding, count):
    assert num_tokens(batch, has_embedding=has_embedding) == count


@pytest.mark.parametrize("trained", [(0, 1, 2, 3), (3,), (1,), (0,), (2, 3)])
def test_the_backward_pass_is_counted_as_far_as_it_runs(trained):
    model = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 16), nn.Linear(16, 32), nn.Linear(32, 4))
    for index, layer in enumerate(model):
        layer.requires_grad_(index in trained)
    with FlopCounterMode(display=False) as counter:
        loss = model(IDS).sum()
        forward_flops = counter.get_total_flops()
        loss.backward()
    assert workload.passes_per_step(model) == pytest.approx(counter.get_total_flops() / forward_flops)


def test_the_peak_is_that_of_the_arithmetic_in_use():
    cases = [
        (nn.Linear(2, 2), "fp32", "fp32"),
        (nn.Linear(2, 2), "tf32", "tf32"),
        (nn.Linear(2, 2), "fp16", "fp16"),
        (nn.Linear(2, 2).bfloat16(), "fp32", "bf16"),
        (nn.Linear(2, 2).double(), "fp32", None),
        (nn.Conv2d(2, 2, 3), "fp32", "tf32"),
    ]
    assert [workload.arithmetic_of(model, precision) for model, precision, _ in cases] == [case[2] for case in cases]


def test_a_card_is_known_only_by_its_whole_name():
    known = {"NVIDIA A100-SXM4-80GB": 312, "NVIDIA A10": 125, "NVIDIA H100 80GB HBM3": 989.4, "NVIDIA L40S": 362}
    assert {name: peak_flops(name, "bf16") / 1e12 for name in known} == known
    for name in ("NVIDIA A100-SXM4-40GB MIG 1g.5gb", "NVIDIA GeForce RTX 4090 Laptop GPU", "Tesla T4", "NVIDIA Z1"):
        assert peak_flops(name, "bf16") is None


@pytest.mark.gpu
def test_a_gpu_run_has_its_devices_memory_and_an_mfu_below_the_peak():
    model = nn.Sequential(nn.Embedding(10, 2048), *(nn.Linear(2048, 2048) for _ in range(4)))
    loader = DataLoader([torch.zeros(16, 512, dtype=torch.int64)] * 200, None)
    trainer = tiny.trainer(
        model, objective=lambda model, batch: model(batch).mean() * 0, device="cuda", precision="bf16"
    )
    trainer.fit(loader, epochs=1)
    assert speed()["peak_memory_bytes"] == torch.cuda.max_memory_allocated()
    assert speed()["tokens_per_s"] == pytest.approx(512 * speed()["samples_per_s"], rel=1e-3)
    if peak_flops(torch.cuda.get_device_name(), "bf16"):
        assert 0 < speed()["mfu"] < 1
    else:
        assert "mfu" not in speed()
