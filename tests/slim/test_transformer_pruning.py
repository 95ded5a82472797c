"""Pruning a transformer's attention heads and hidden units, and the losses of distillation."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.special import expit, rel_entr, softmax
from timm.models import VisionTransformer
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import treadle
from treadle._slim import branch_refitting, calibration, channel_importance, pruning, refitting
from treadle._slim.branch_refitting import BranchRefitter
from treadle._slim.distillation_losses import distillation_loss
from treadle._slim.loss_objective import LossObjective
from treadle._slim.plan import SlimPlan
from treadle._step.model_calls import ModelCall

HEAD_DIM = 8
PLAN = SlimPlan("flops", 0.5, 0, 0, 0, False)


def transformer(*, fused=True, **options):
    treadle.seed(0)
    model = VisionTransformer(16, 4, num_classes=3, embed_dim=32, depth=2, num_heads=4, init_values=0.7, **options)
    for block in model.blocks:
        block.attn.fused_attn = fused
        for layer in (block.attn.qkv, block.attn.proj, block.mlp.fc1, block.mlp.fc2):
            layer.reset_parameters()  # each row gets a bias by which it can be known after the cut
    return model.eval()


def images(count):
    return torch.randn(count, 3, 16, 16, generator=torch.Generator().manual_seed(count))


def flops(model):
    model = copy.deepcopy(model)
    for block in model.blocks:
        block.attn.fused_attn = False  # so that torch's own counter sees attention
    with FlopCounterMode(display=False) as counter:
        model(images(1))
    return counter.get_total_flops()


def groups_of(model):
    return pruning.prunable_channels(model, ModelCall((images(2),), {}), PLAN)


@pytest.mark.parametrize("options", [{}, {"fused": False}, {"qk_norm": True}], ids=str)
@torch.no_grad()
def test_a_narrow_transformer_gives_what_the_masked_one_gives_at_the_predicted_flops(options):
    wide = transformer(**options)
    channels = groups_of(wide)
    importance = np.random.default_rng(0).random(channels.num_units)
    keep_mask = pruning.choose_units(channels, importance, PLAN)
    narrow = pruning.pruned_copy(wide, channels.kept_indices(keep_mask))
    masked = copy.deepcopy(wide)
    for block, cut in zip(masked.blocks, narrow.blocks, strict=True):
        assert cut.attn.num_heads * HEAD_DIM == cut.attn.proj.in_features < 32
        assert cut.mlp.fc1.out_features < 128
        block.attn.proj.weight[:, ~torch.isin(block.attn.qkv.bias[64:], cut.attn.qkv.bias)] = 0
        block.mlp.fc2.weight[:, ~torch.isin(block.mlp.fc1.bias, cut.mlp.fc1.bias)] = 0
    torch.testing.assert_close(narrow(images(5)), masked(images(5)))
    assert not torch.allclose(narrow(images(5)), wide(images(5)), atol=1e-3)
    widths = np.array([keep_mask[group].sum() for group in channels.groups])
    assert flops(narrow) / flops(wide) == pytest.approx(channels.cost("flops", widths))
    assert 0.45 < flops(narrow) / flops(wide) <= 0.5


def test_heads_stay_where_another_layer_has_a_weight_for_each():
    assert groups_of(transformer(scale_attn_norm=True)).widths.tolist() == [128, 128]


def test_the_heads_that_nothing_reads_go_first_in_whichever_block():
    model = transformer()
    with torch.no_grad():
        model.blocks[1].attn.proj.weight[:, HEAD_DIM : 3 * HEAD_DIM] = 0
    channels = groups_of(model)
    importance = channel_importance.taylor_importance(
        model, channels, lambda network: [cross_entropy(network(images(9)), torch.arange(9) % 3).backward()]
    )
    kept = channels.kept_indices(pruning.choose_units(channels, importance, SlimPlan("flops", 0.93, 0, 0, 0, False)))
    assert kept["blocks.1.attn.proj.weight", 1].tolist() == [*range(8), *range(24, 32)]
    assert ("blocks.0.attn.proj.weight", 1) not in kept


@torch.no_grad()
def test_refitting_lets_a_later_branch_make_up_for_a_pruned_one():
    wide = transformer()
    first, last = wide.blocks
    for block in wide.blocks:  # the second block repeats the first, and both add little to the stream
        block.ls1.gamma.zero_()
        block.ls2.gamma.fill_(0.01)
    last.load_state_dict(first.state_dict())
    channels = groups_of(wide)
    keep_mask = ~np.isin(np.arange(channels.num_units), channels.units["blocks.0.mlp.fc1.weight", 0][16:])
    kept = channels.kept_indices(keep_mask)
    narrow = pruning.pruned_copy(wide, kept)

    def error():
        return (narrow.forward_features(images(20)) - wide.forward_features(images(20))).square().mean()

    before = error()
    refitting.refit(narrow, wide, kept, [ModelCall((images(300),), {})])
    assert error() < before / 100


def test_refitting_holds_the_targets_of_one_branch_at_a_time(monkeypatch):
    refitters = []
    held = []
    monkeypatch.setattr(
        refitting, "BranchRefitter", lambda *args: refitters.append(BranchRefitter(*args)) or refitters[-1]
    )
    monkeypatch.setattr(branch_refitting, "fit_ridge", lambda *_: held.append(sum(len(r._targets) for r in refitters)))
    refitting.refit(transformer(), transformer(), {}, [ModelCall((images(4),), {})], scratch_folder=Path())
    assert held == [1, 0] * 4
    assert not list(Path().iterdir())


def test_a_model_with_large_outputs_is_calibrated_on_fewer_samples(monkeypatch):
    monkeypatch.setattr(calibration, "_MAX_OUTPUT_ELEMENTS", 8 * 3)
    loader = DataLoader(TensorDataset(images(48), torch.arange(48) % 3), 4)
    data = calibration.CalibrationData(loader, LossObjective(cross_entropy), torch.device("cpu"), 0, None)
    assert len(list(data.backward_passes(transformer()))) == 2


@pytest.mark.slow
def test_a_frozen_transformer_is_pruned_trained_and_loaded_again():
    wide = transformer().requires_grad_(False)
    data = DataLoader(TensorDataset(images(48), torch.arange(48) % 3), 16)
    optimizer = lambda model: torch.optim.Adam(model.parameters())  # noqa: E731
    narrow = treadle.slim(wide, optimizer, data, data, loss=cross_entropy, flops=0.4, epochs=1, run_dir="run")
    assert sum(block.attn.num_heads for block in narrow.blocks) < 8
    assert not torch.equal(narrow.blocks[0].ls1.gamma, wide.blocks[0].ls1.gamma)
    assert json.loads(Path("run/slim.json").read_text())["after"]["flops"] == flops(narrow) <= 0.4 * flops(wide)
    assert torch.equal(treadle.load("run", transformer())(images(3)), narrow(images(3)))


@pytest.mark.parametrize(("comparison", "axis", "temperature"), [("classes", 1, 2), ("positions", (2, 3), 1)])
def test_logits_are_distilled_by_the_divergence_of_their_softmaxes(comparison, axis, temperature):
    student, teacher = np.random.default_rng(0).normal(size=(2, 3, 4, 5, 6))
    divergence = rel_entr(softmax(teacher / temperature, axis), softmax(student / temperature, axis)).sum(axis).mean()
    loss = distillation_loss(comparison, [torch.tensor(student)], [torch.tensor(teacher)], [])
    assert loss.item() == pytest.approx(divergence * temperature**2, rel=1e-5)


def test_several_labels_are_distilled_by_the_divergence_of_their_sigmoids():
    student, teacher = np.random.default_rng(0).normal(size=(2, 5, 3))
    learnt, taught = expit(student / 2), expit(teacher / 2)
    divergence = (rel_entr(taught, learnt) + rel_entr(1 - taught, 1 - learnt)).mean()
    loss = distillation_loss("labels", [torch.tensor(student)], [torch.tensor(teacher)], [])
    assert loss.item() == pytest.approx(divergence * 4, rel=1e-5)


def test_embeddings_of_another_length_are_distilled_by_their_cosines():
    generator = np.random.default_rng(0)
    student, teacher = generator.normal(size=(5, 3)), generator.normal(size=(5, 7))

    def neighbours(vectors):
        directions = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return softmax([np.delete(row, index) * 10 for index, row in enumerate(directions @ directions.T)], 1)

    loss = distillation_loss("similarities", [torch.tensor(student)], [torch.tensor(teacher)], [])
    assert loss.item() == pytest.approx(rel_entr(neighbours(teacher), neighbours(student)).sum(1).mean(), rel=1e-5)
    assert distillation_loss("similarities", [torch.ones(1, 3)], [torch.ones(1, 7)], []) == 0
