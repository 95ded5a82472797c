"""What only a CUDA device can show. `make test-gpu` runs these; without one they skip."""

import signal
from pathlib import Path

import pytest
import torch
from support import processes, tiny
from support.tiny import At, noisy_run, result
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import treadle
from treadle import Result, metrics, schedules

pytestmark = pytest.mark.gpu
two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def pictures(count):
    generator = torch.Generator().manual_seed(0)
    return TensorDataset(torch.randn(count, 3, 16, 16, generator=generator), torch.arange(count) % 3)


def convolutional(**options):
    treadle.seed(0)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(0.2), nn.Flatten(), nn.Linear(3136, 3)
    )
    return tiny.trainer(
        model.to(memory_format=torch.channels_last),
        lambda model: torch.optim.AdamW(model.parameters(), fused=True),
        metrics={"accuracy": metrics.Accuracy(), "f1": metrics.F1(3), "auroc": metrics.AUROC()},
        schedule=schedules.cosine(),
        **{"device": "cuda", "ema": 0.9, "clip": 1.0, **options},
    )


def _fit(folder, at=None, **options):
    run = convolutional(run_dir=folder, checkpoint_every=2, callbacks=[at or At()], **options)
    run.fit(DataLoader(pictures(44), 8, shuffle=True, num_workers=1), DataLoader(pictures(16), 8), epochs=2)


@pytest.mark.parametrize(
    "options",
    [
        *({"precision": precision} for precision in ("fp32", "tf32", "bf16", "fp16")),
        {"compile": True},
        {"compile": "graphs", "precision": "bf16"},
        {"compile": "graphs", "precision": "fp16"},
        {"compile": "graphs", "micro_batch": 4},
    ],
    ids=str,
)
def test_a_killed_run_resumes_on_the_same_bytes(options):
    def fit(folder, at=None, cache="first"):
        return processes.finish(processes.start(_fit, folder, at, environment=compiling_in(cache), **options))

    assert fit("whole") == 0
    assert fit("run", At(9, signal.SIGKILL)) == -9
    assert fit("run", cache="as on another machine") == 0
    assert result("run") == result("whole")


def _fit_attention(folder, precision, at=None):
    """The sequences are long enough for the kernel to split them, which is what makes its backward pass inexact."""
    treadle.seed(0)
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    data = TensorDataset(torch.randn(24, 1024, 64), torch.randn(24, 1024, 64))
    options = {"loss": nn.MSELoss(), "precision": precision, "checkpoint_every": 2, "callbacks": [at or At()]}
    tiny.trainer(layer, device="cuda", run_dir=folder, **options).fit(DataLoader(data, 4, shuffle=True), epochs=2)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_killed_attention_model_resumes_on_the_same_bytes(precision):
    assert processes.call(_fit_attention, "whole", precision) == 0
    assert processes.call(_fit_attention, "run", precision, At(7, signal.SIGKILL)) == -9
    assert processes.call(_fit_attention, "run", precision) == 0
    assert result("run") == result("whole")


def test_cross_entropy_over_maps_trains_in_strict_mode_with_torchs_own_value():
    treadle.seed(0)
    images = torch.randn(4, 3, 8, 8)
    masks = torch.randint(3, (4, 8, 8))
    model = nn.Conv2d(3, 3, 1)
    expected = cross_entropy(model(images), masks).item()
    history = tiny.trainer(model, device="cuda").fit(DataLoader(TensorDataset(images, masks), 4), epochs=1)
    assert history[0]["train/loss"] == pytest.approx(expected, rel=1e-3)


def compiling_in(name):
    return {
        "TORCHINDUCTOR_CACHE_DIR": str(Path(name.replace(" ", "-")).resolve()),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
    }


@pytest.mark.parametrize("micro_batch", [None, 4])
def test_graphs_are_replayed_and_give_the_compiled_models_numbers(micro_batch):
    runs = [convolutional(run_dir=str(how), compile=how, micro_batch=micro_batch) for how in (True, "graphs")]
    with torch.profiler.profile() as profile:
        for run in runs:
            run.fit(DataLoader(pictures(64), 8, shuffle=True), DataLoader(pictures(16), 8), epochs=2)
    assert any("GraphLaunch" in event.name for event in profile.events())
    assert tiny.logged("graphs", "loss") == pytest.approx(tiny.logged("True", "loss"), rel=1e-4)
    assert runs[1].history[-1] == pytest.approx(runs[0].history[-1], rel=1e-4)


def test_batches_sent_ahead_of_a_slow_step_arrive_whole():
    def slow(model, batch):
        torch.cuda._sleep(20_000_000)
        return Result(model(batch[0][:, :4]).sum() * 0, logs={"least": batch[0].min(), "most": batch[0].max()})

    rows = TensorDataset(torch.arange(16.0).repeat_interleave(2)[:, None].expand(32, 2**20))
    tiny.trainer(objective=slow, device="cuda").fit(DataLoader(rows, 2), epochs=1)
    assert tiny.logged(key="least") == tiny.logged(key="most") == list(range(16))


def test_tf32_rounds_products_only_while_it_is_asked_for():
    treadle.seed(0)
    model = nn.Linear(512, 512)
    loader = DataLoader(TensorDataset(torch.randn(256, 512)), 256)
    rough, exact = (
        tiny.trainer(model, device="cuda", precision=precision).predict(loader) for precision in ("tf32", "fp32")
    )
    true = model.cpu().double()(loader.dataset.tensors[0].double())
    assert (exact - true).abs().max() < 1e-5 < (rough - true).abs().max() < 1e-2


def _sharing_a_gpu(folder, **options):
    torch.distributed.init_process_group("gloo")  # NCCL needs a GPU for each process
    return noisy_run(folder, device="cuda:0", **options)


@pytest.mark.parametrize("options", [{}, {"sync_batchnorm": True}, {"compile": "graphs"}], ids=str)
def test_two_processes_on_one_gpu_resume_on_the_same_bytes(options):
    processes.results_on(2, _sharing_a_gpu, "whole", **options)
    assert processes.on_ranks(2, _sharing_a_gpu, "run", at=At(5, signal.SIGTERM), **options)[0] == [143] * 2
    processes.results_on(2, _sharing_a_gpu, "run", **options)
    assert result("run") == result("whole")


def weighted(model, batch):
    output = model(batch[0])
    mask = batch[1] > 0
    loss = (cross_entropy(output, batch[1], reduction="none") * mask).sum() / mask.sum()
    return Result(loss, output, batch[1], weight=mask.sum(), logs={"mean": output.mean(0)})


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision": "bf16"},
        {"precision": "fp16"},
        {"objective": weighted, "micro_batch": 3},
        {"compile": "graphs"},
    ],
)
def test_a_normal_step_never_waits_for_the_device(options):
    strict, lax = (
        At(step, lambda _, mode=mode: torch.cuda.set_sync_debug_mode(mode))
        for step, mode in [(5, "error"), (15, "default")]
    )
    try:
        history = convolutional(callbacks=[strict, lax], checkpoint_every="1h", **options).fit(
            DataLoader(pictures(160), 8), epochs=1
        )
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert history[0]["train/samples"] == 160


def test_the_short_way_to_a_fused_adam_gives_its_own_bits():
    hooked = convolutional(run_dir="hooked")
    direct = convolutional()
    hooked.optimizer.register_step_post_hook(lambda *_: None)
    for run in (hooked, direct):
        run.fit(DataLoader(pictures(40), 8), epochs=2)
    assert tiny.same(hooked.model, direct.model)


def test_a_batch_without_labels_weighs_nothing_and_a_nan_is_named():
    data = pictures(24)
    data.tensors[1][:8] = 0
    data.tensors[0][17] = torch.nan
    with pytest.raises(treadle.errors.NonFiniteError, match=r"(?s)At step 3 the loss is nan.*that cause it: 17\."):
        convolutional(objective=weighted).fit(DataLoader(data, 8), epochs=1)


def test_really_running_out_of_memory_halves_the_micro_batch():
    def greedy(model, batch):
        torch.empty(len(batch[0]) * total // 6, dtype=torch.uint8, device="cuda")
        return cross_entropy(model(batch[0]), batch[1])

    total = torch.cuda.mem_get_info()[0]
    convolutional(objective=greedy, halve_on_oom=True).fit(DataLoader(pictures(16), 8), epochs=1)
    torch.cuda.empty_cache()
    assert tiny.record()["changes"][0]["change"].startswith("micro_batch: 8 -> 4")


@two_gpus
@pytest.mark.parametrize("options", [{"sync_batchnorm": True}, {"parallel": "fsdp"}])
def test_two_gpus_resume_on_the_same_bytes(options):
    processes.results_on(2, noisy_run, "whole", device="cuda", **options)
    assert processes.on_ranks(2, noisy_run, "run", at=At(5, signal.SIGTERM), device="cuda", **options)[0] == [143] * 2
    processes.results_on(2, noisy_run, "run", device="cuda", **options)
    assert result("run") == result("whole")
