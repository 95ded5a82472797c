"""FSDP beside its checkpoints: hybrid sharding, `compile`, activation checkpointing, and evaluation by blocks."""

import os
import signal
import warnings
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from support import tiny
from support.processes import on_ranks, results_on
from support.sharded import Network, fit, loader, whole_weights
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.functional import cross_entropy
from torch.utils._python_dispatch import TorchDispatchMode

import treadle
from treadle._step import fsdp_blocks
from treadle._step.fsdp_casts import recasting_in_backward
from treadle.errors import SettingError, TreadleWarning

VARIANTS = {
    "hybrid": (4, {"parallel": "hsdp", "per_node": 2, "micro_batch": 2}),
    "compiled": (2, {"compile": True}),
    "recomputed": (3, {"recomputes": "function"}),
    "wrapped": (2, {"recomputes": "wrapper"}),
    "compiled and recomputed": (2, {"compile": True, "recomputes": "function"}),
}


def _fit_variant(folder, options, at=None):
    if options.get("compile"):  # the same graphs as inductor gets, without a C++ compiler's minutes
        compile_with = torch.compile
        torch.compile = lambda function, **arguments: compile_with(function, backend="aot_eager", **arguments)
    trainer = fit(folder, callbacks=[at or tiny.At()], **options)
    if options.get("compile"):
        assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    return trainer.history, whole_weights(trainer.model)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_update_is_that_of_one_process_and_a_resume_is_exact(variant):
    count, options = VARIANTS[variant]
    alone = fit("alone")
    for history, weights in results_on(count, _fit_variant, "whole", options):
        assert history == [pytest.approx(row, abs=1e-5) for row in alone.history]
        torch.testing.assert_close(weights, whole_weights(alone.model), rtol=0, atol=1e-6)
    assert tiny.logged("whole", "grad_norm") == pytest.approx(tiny.logged("alone", "grad_norm"), rel=1e-4)
    assert tiny.record("whole")["model"]["flops"] == tiny.record("alone")["model"]["flops"]
    assert on_ranks(count, _fit_variant, "run", options, tiny.At(4, signal.SIGKILL, rank=count - 1))[0][-1] == -9
    results_on(count, _fit_variant, "run", options)
    assert tiny.result("run") == tiny.result("whole")
    shard_files = list(tiny.checkpoints("run")[-1].glob("state-rank*"))
    assert len(shard_files) == options.get("per_node", count)


def _on_unequal_nodes():
    with pytest.raises(SettingError, match="LOCAL_WORLD_SIZE is 1 and 2"):
        fit("run", parallel="hsdp", per_node=1 if os.environ["RANK"] == "2" else 2)
    return whole_weights(fit("run", parallel="hsdp", per_node=1).model)


@pytest.mark.slow
def test_hybrid_sharding_refuses_unequal_nodes_and_takes_nodes_of_one_process():
    torch.testing.assert_close(results_on(3, _on_unequal_nodes)[2], whole_weights(fit("alone").model))


def early_exit(model, batch):
    """Which blocks run depends on the batch, and one is entered through a layer within it."""
    hidden = model.embedding(batch[0])
    for token in batch[0].tolist():
        hidden = model.blocks[token % 2](hidden) if token else model.blocks[1].linear(hidden)
    return model.head(hidden)


def _evaluated_by_blocks():
    with torch.device("meta"):
        model = Network()
    trainer = tiny.trainer(model, parallel="fsdp", init="reset_parameters", seed=0)
    num_gathered = [1]

    def count_gathered(*_):
        num_gathered.append(sum(type(block.linear.weight) is nn.Parameter for block in model.blocks))

    for block in model.blocks:
        block.linear.register_forward_pre_hook(count_gathered)
    own_stream = list(loader(8, 2))[: 1 + int(os.environ.get("RANK", 0))]
    outcomes = [trainer.evaluate(loader(count, 3)) for count in (1, 7, 13)]
    outcomes += [trainer.predict(loader(count, 3), early_exit).tolist() for count in (1, 7, 13)]
    return outcomes, max(num_gathered), trainer.evaluate(own_stream)["samples"]


@pytest.mark.slow
def test_evaluation_gathers_one_block_at_a_time_whatever_each_rank_runs():
    expected, _, _ = _evaluated_by_blocks()
    assert results_on(3, _evaluated_by_blocks) == [(expected, 1, 2 + 4 + 6)] * 3


def test_large_layers_and_the_layers_of_a_large_stack_are_blocks():
    with torch.device("meta"):
        stack = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 2, batch_first=True), 8)
        model = nn.Sequential(nn.Linear(2, 128), stack, nn.Linear(128, 10_000), nn.Sequential(nn.Linear(2, 2)))
    assert fsdp_blocks.find_blocks(model) == [*stack.layers, model[2], model[3]]


def _with_single_layers_as_blocks(folder, epochs):
    with torch.device("meta"):
        model = nn.Sequential(nn.Unflatten(1, (2, 2)), nn.Linear(2, 6), nn.ReLU(inplace=True), nn.Linear(6, 3))
    objective = lambda model, batch: cross_entropy(model(batch[0]).mean(1), batch[1])  # noqa: E731
    with (
        mock.patch.object(fsdp_blocks, "LARGE_PARAMETERS", 1),
        warnings.catch_warnings(action="ignore", category=TreadleWarning),
    ):
        trainer = tiny.trainer(model, objective=objective, parallel="fsdp", init="reset_parameters", run_dir=folder)
        trainer.fit(tiny.loader(), epochs=epochs)
    return whole_weights(model)


@pytest.mark.slow
def test_a_single_layer_may_be_a_block_before_an_in_place_activation_and_go_on_unsharded():
    results_on(2, _with_single_layers_as_blocks, "run", 1)
    torch.testing.assert_close(_with_single_layers_as_blocks("run", 2), _with_single_layers_as_blocks("alone", 2))


def _in_bf16():
    """Return how many casts outlive a forward pass, and the weights: with the casts saved, and with them made again."""
    from treadle._step import fsdp

    class NotingCasts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            output = function(*args, **kwargs or {})
            if function is torch.ops.aten._to_copy.default and output.shape == (8, 8):
                casts.append(StorageWeakRef(output.untyped_storage()))
            return output

    def objective(model, batch):
        casts.clear()
        with NotingCasts():
            loss = cross_entropy(model(batch[0]), batch[1])
        num_kept.append(sum(not cast.expired() for cast in casts))
        return loss

    casts = []
    outcomes = []
    for context in (lambda params: nullcontext(), fsdp.recasting_in_backward):
        fsdp.recasting_in_backward = context
        num_kept = []
        trainer = fit(None, steps=2, validate=False, objective=objective, precision="bf16")
        outcomes.append((num_kept[-1], whole_weights(trainer.model)))
    return outcomes


@pytest.mark.slow
def test_mixed_precision_keeps_no_copy_of_a_blocks_weights():
    (num_saved, expected), (num_kept, weights) = results_on(2, _in_bf16)[0]
    assert (num_saved, num_kept) == (2, 0)
    assert tiny.same(weights, expected)


def test_an_in_place_change_of_a_saved_tensor_is_still_an_error():
    with recasting_in_backward(()):
        output = torch.ones(2, requires_grad=True).exp()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.add_(1).sum().backward()


def _trained_by_muon(folder):
    treadle.seed(0)
    model = nn.Sequential(nn.Linear(4, 16, bias=False), nn.Tanh(), nn.Linear(16, 3, bias=False))
    before = whole_weights(model)
    trainer = tiny.trainer(model, torch.optim.Muon(model.parameters()), parallel="fsdp", run_dir=folder)
    trainer.fit(tiny.loader(24, 12), epochs=1)
    return whole_weights(model)["0.weight"] - before["0.weight"]


@pytest.mark.slow
def test_an_optimizer_that_rounds_to_bfloat16_is_not_refused():
    expected = _trained_by_muon("alone")
    assert (results_on(3, _trained_by_muon, "run")[0] - expected).norm() < 0.1 * expected.norm()
