"""Sharding and `invariant=True` on CUDA and NCCL. `make test-gpu` runs these; each skips without enough devices."""

import signal
import warnings

import pytest
import torch
from support import tiny
from support.processes import on_ranks, results_on
from support.sharded import Network, fit, whole_weights

import treadle
from treadle.errors import TreadleWarning

pytestmark = pytest.mark.gpu


def require_gpus(count):
    if torch.cuda.device_count() < count:
        pytest.skip(f"needs {count} CUDA devices")


def _fit_on_gpus(folder, at=None, **options):
    with warnings.catch_warnings(action="ignore", category=TreadleWarning):
        return whole_weights(fit(folder, callbacks=[at or tiny.At()], **{"device": "cuda"} | options).model)


def test_a_meta_model_gets_the_same_weights_on_a_gpu_as_on_the_cpu():
    with torch.device("meta"):
        on_cpu, on_gpu = Network(), Network()
    tiny.trainer(on_cpu, init="reset_parameters", seed=0)
    tiny.trainer(on_gpu, init="reset_parameters", seed=0, device="cuda")
    assert all(tensor.is_cuda for tensor in [*on_gpu.parameters(), *on_gpu.buffers()])
    assert tiny.same(whole_weights(on_gpu), on_cpu)


@pytest.mark.parametrize(
    ("count", "options"),
    [
        (2, {}),
        (2, {"compile": True}),
        (2, {"recomputes": "function"}),
        (2, {"precision": "bf16"}),
        (4, {"parallel": "hsdp", "per_node": 2}),
    ],
    ids=str,
)
def test_a_sharded_run_makes_the_update_of_one_gpu_resumes_exactly_and_loads_on_the_cpu(count, options):
    require_gpus(count)
    weights = results_on(count, _fit_on_gpus, "whole", **options)[0]
    precision = options.get("precision", "fp32")
    tolerance = 1e-5 if precision == "fp32" else 1e-2
    torch.testing.assert_close(weights, _fit_on_gpus("alone", precision=precision), rtol=0, atol=tolerance)
    assert on_ranks(count, _fit_on_gpus, "run", tiny.At(4, signal.SIGTERM), **options)[0] == [143] * count
    results_on(count, _fit_on_gpus, "run", **options)
    assert tiny.result("run") == tiny.result("whole")
    assert tiny.same(treadle.load("run", Network(), weights="last"), weights)


def test_a_whole_checkpoint_loads_into_shards():
    require_gpus(2)
    weights = _fit_on_gpus("alone")
    assert tiny.same(results_on(2, _fit_on_gpus, "branch", from_checkpoint="alone")[1], weights)


def _invariant_run(folder, at=None):
    """It has dropout, BatchNorm and an uneven last batch."""
    options = {"invariant": True, "micro_batch": 3, "samples": 32, "batch_size": 12, "device": "cuda"}
    tiny.noisy_run(folder, at=at, **options)


@pytest.mark.parametrize(("before", "after"), [(1, 1), (2, 1), (1, 2), (3, 4)])
def test_an_invariant_run_ends_on_the_bits_of_one_gpu(before, after):
    require_gpus(max(before, after))
    results_on(1, _invariant_run, "whole")
    assert on_ranks(before, _invariant_run, "run", tiny.At(4, signal.SIGTERM))[0] == [143] * before
    results_on(after, _invariant_run, "run")
    for name in ("model.safetensors", "ema.safetensors", "steps.jsonl", "history.csv"):
        assert tiny.result("run")[name] == tiny.result("whole")[name]
