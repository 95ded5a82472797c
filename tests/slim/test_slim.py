"""Channel pruning with `treadle.slim`: what is pruned, and what is refused."""

import copy
import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from support import processes
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from torch.utils.flop_counter import FlopCounterMode

import treadle
from treadle._recipes import recipe_class, settings_of
from treadle._slim import channel_importance, comparison, pruning, refitting
from treadle._slim.phases import _FreezeStatistics
from treadle._slim.plan import SlimPlan
from treadle._step.model_calls import ModelCall
from treadle.callbacks import Freeze, Sparsity
from treadle.errors import SettingError

FACTS = {"classes": [*"abc"], "joints": [*"abcd"], "identities": [*"abc"], "bands": 3}


def plan(measure="flops", share=0.6):
    return SlimPlan(measure, share, 0, 0, 0, False)


def flops(model, inputs):
    with FlopCounterMode(display=False) as counter:
        model.eval()(inputs)
    return counter.get_total_flops()


def marked(model):
    """Every channel gets a bias, or a scale, by which it can be known after the cut."""
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.weight.data = 0.5 + torch.randperm(layer.num_features) / layer.num_features
            layer.bias.data.normal_(0, 0.2)
            layer.running_mean.normal_(0, 0.2)
            layer.running_var.uniform_(0.5, 2)
        elif isinstance(layer, (nn.Conv2d, nn.Linear)) and layer.bias is not None:
            layer.bias.data = torch.randperm(len(layer.bias)) / len(layer.bias) - 0.5
    return model.eval()


def masked(wide, narrow):
    """The wide model, with zeros from each channel that the narrow one lacks."""
    wide = copy.deepcopy(wide)
    for ours, theirs in zip(wide.modules(), narrow.modules(), strict=True):
        if isinstance(ours, (nn.BatchNorm2d, nn.Conv2d, nn.Linear)) and ours.bias is not None:
            mark = "weight" if isinstance(ours, nn.BatchNorm2d) else "bias"
            is_gone = ~torch.isin(getattr(ours, mark), getattr(theirs, mark))
            ours.weight.data[is_gone] = ours.bias.data[is_gone] = 0
    return wide


def cut_at_random(model, inputs, pruning_plan=None):
    structure = pruning.prunable_channels(model, ModelCall((inputs,), {}), pruning_plan or plan())
    kept = pruning.choose_units(structure, np.random.default_rng(0).random(structure.num_units), pruning_plan or plan())
    return pruning.pruned_copy(model, structure.kept_indices(kept))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "settings"),
    [
        ("classify", {"model": "small"}),
        ("classify", {"model": "seresnet18"}),
        ("classify", {"model": "mobilenetv3_small_100"}),
        ("classify", {"model": "regnety_002"}),
        ("segment", {"model": "small"}),
        ("segment", {"model": "resnet10t", "decoder": "unet"}),
        ("keypoints", {"model": "small"}),
        ("keypoints", {"model": "small", "decoder": "deconv"}),
        ("keypoints", {"model": "resnet10t", "decoder": "fastpose"}),
        ("reid", {"model": "resnet10t"}),
        ("handpose", {}),
    ],
    ids=str,
)
@torch.no_grad()
def test_the_narrow_network_gives_what_the_masked_wide_one_gives(recipe, settings, request):
    treadle.seed(0)
    wide = marked(recipe_class(recipe)(settings_of(recipe)(image_size=32, **settings), FACTS, print).model())
    inputs = torch.randn(2, 32, 32) if recipe == "handpose" else torch.randint(256, (2, 32, 32, 3), dtype=torch.uint8)
    narrow = cut_at_random(wide, inputs)
    assert 0.45 < flops(narrow, inputs) / flops(wide, inputs) <= 0.6
    inputs = inputs.double() if recipe == "handpose" else inputs
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.Tensor, "float", torch.Tensor.double)
        torch.set_default_dtype(torch.float64)
        request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
        actual, wanted, whole = (network.double()(inputs) for network in (narrow, masked(wide, narrow), wide))
    torch.testing.assert_close(actual, wanted, rtol=1e-9, atol=1e-9)
    assert not torch.allclose(actual[0], whole[0], atol=1e-7)
    for before, after in zip(wide.modules(), narrow.modules(), strict=True):
        if isinstance(after, nn.Conv2d) and after.out_channels != before.out_channels:
            assert (len(after.weight), after.out_channels % 8) == (after.out_channels, 0)


class UserNet(nn.Module):
    def __init__(self, flatten=lambda maps: maps.flatten(1)):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(32, 32, 3, 2, 1, bias=False), nn.BatchNorm2d(32), nn.PReLU(32))
        self.last = nn.Sequential(nn.Linear(512, 48), nn.ReLU(), nn.Dropout(0.1), nn.Linear(48, 3))
        self.flatten = flatten

    def forward(self, images):
        return self.last(self.flatten(self.second(self.first(images))))


def stripes(count=96, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.arange(count) % 3
    images = torch.randn(count, 1, 8, 8, generator=generator)
    images[torch.arange(count), 0, 3 * labels] += 1.5
    return TensorDataset(images, labels)


def trained(model_class=UserNet):
    treadle.seed(0)
    model = model_class()
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for images, labels in [*DataLoader(stripes(), 16)] * 4:
        optimizer.zero_grad()
        cross_entropy(model(images), labels).backward()
        optimizer.step()
    return model


def slimmed(model, **options):
    usual = {"run_dir": "run", "epochs": 2, "flops": 0.4, "loss": cross_entropy, "device": "cpu"}
    loaders = DataLoader(stripes(), 16, shuffle=True), DataLoader(stripes(60, 1), 30)
    return treadle.slim(
        model, lambda network: torch.optim.Adam(network.parameters(), 1e-3), *loaders, **usual | options
    )


@pytest.mark.slow
@pytest.mark.parametrize("measure", ["flops", "parameters", "channels"])
def test_a_users_model_meets_its_budget_keeps_its_score_and_loads_again(measure, capsys):
    wide = trained()
    images, labels = stripes(60, 1).tensors
    before = copy.deepcopy(wide.state_dict())
    narrow = slimmed(wide, **{"flops": None, measure: 0.6}, metrics={"accuracy": treadle.metrics.Accuracy()})
    assert all(torch.equal(before[name], value) for name, value in wide.state_dict().items())
    count = {
        "flops": lambda model: flops(model, images[:1]),
        "parameters": lambda model: sum(parameter.numel() for parameter in model.parameters()),
        "channels": lambda model: sum(len(parameter) for parameter in model.parameters() if parameter.ndim > 1),
    }[measure]
    assert 0.4 < count(narrow) / count(wide) <= 0.6
    table = json.loads(Path("run/slim.json").read_text())
    assert table["after"]["flops"] == flops(narrow, images[:1])
    assert table["after"]["accuracy"] == pytest.approx((narrow(images).argmax(1) == labels).double().mean().item())
    assert table["after"]["accuracy"] > 0.9
    assert "latency, one sample" in capsys.readouterr().out
    assert torch.equal(treadle.load("run", UserNet())(images), narrow(images))
    assert "train/loss/distil" in Path("run/history.csv").read_text()


def test_a_size_that_is_written_in_the_code_keeps_that_layer_whole():
    inputs = torch.randn(2, 1, 8, 8)
    fixed, free = (
        cut_at_random(UserNet(flatten), inputs, plan("channels"))
        for flatten in (lambda maps: maps.view(-1, 512), lambda maps: maps.view(-1, maps[0].numel()))
    )
    assert (fixed.last[0].in_features, fixed(inputs).shape, free(inputs).shape) == (512, (2, 3), (2, 3))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (
            lambda: UserNet(lambda maps: maps.flatten(1) / maps.shape[1]),
            "its output is not what is left of the wide one's",
        ),
        (lambda: UserNet(lambda maps: maps.flatten(1) + 1 // (maps.shape[1] == 32)), "it fails with ZeroDivisionError"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 3)), "Sequential cannot be slimmed at all"),
        (lambda: nn.Sequential(nn.Flatten(), nn.Linear(64, 64), nn.LayerNorm(64), nn.Linear(64, 3)), "layer_norm"),
        (lambda: timm.create_model("nf_resnet26", in_chans=1, num_classes=3), "a layer with computed weights"),
    ],
)
def test_a_model_that_cannot_be_slimmed_gets_the_reason_before_any_training(model, reason):
    with pytest.raises(SettingError, match=reason):
        slimmed(model())
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_folder_is_tied_to_its_budget_and_its_weights():
    wide = trained()
    with pytest.raises(SettingError, match="cannot be slimmed to less than 8% of its FLOPs"):
        slimmed(wide, flops=0.01)
    first = slimmed(wide, sparse_epochs=0, distil=0)
    assert torch.equal(slimmed(wide, sparse_epochs=0, distil=0).last[0].weight, first.last[0].weight)
    with pytest.raises(SettingError, match=r"started with flops=0\.4, not flops=0\.5"):
        slimmed(wide, flops=0.5, sparse_epochs=0, distil=0)
    with pytest.raises(SettingError, match="slimmed from other weights"):
        slimmed(UserNet(), sparse_epochs=0, distil=0)


def test_channels_that_carry_nothing_go_first_whatever_the_scales():
    model = trained().eval()
    images, labels = stripes().tensors
    with torch.no_grad():
        model.first[1].weight[::4] = 0  # what sparsity leads to
        model.second[0].weight[:, 1::4] = 0  # large, and read by nothing
        model.first[1].weight[1::4] = 9
    structure = pruning.prunable_channels(model, ModelCall((images[:2],), {}), plan())
    harms = channel_importance.taylor_importance(
        model, structure, lambda network: [cross_entropy(network(images), labels).backward()]
    )
    assert sorted(harms[structure.units["first.1.weight", 0]].argsort()[:16] % 4) == [0] * 8 + [1] * 8


@torch.no_grad()
def test_refitting_gives_back_what_a_twin_of_the_cut_channel_knows():
    treadle.seed(0)
    wide = marked(UserNet())
    images = torch.randn(400, 1, 8, 8)
    for tensor in wide.first.state_dict().values():
        tensor.view(-1)[tensor.numel() // 2 :] = tensor.view(-1)[: -(-tensor.numel() // 2)]
    structure = pruning.prunable_channels(wide, ModelCall((images[:2],), {}), plan())
    places = structure.kept_indices(~np.isin(np.arange(structure.num_units), structure.units["first.1.weight", 0][16:]))
    narrow = pruning.pruned_copy(wide, places)
    fresh = torch.randn(50, 1, 8, 8)
    before = (narrow(fresh) - wide(fresh)).square().mean()
    refitting.refit(narrow, wide, places, [ModelCall((part,), {}) for part in images.split(100)])
    assert (narrow(fresh) - wide(fresh)).square().mean() < before / 200


def scaled_net():
    treadle.seed(0)
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 12), nn.BatchNorm1d(12), nn.Tanh(), nn.BatchNorm1d(12))
    nn.init.normal_(model[2].weight)
    nn.init.normal_(model[4].weight)
    return model


def sparse_run(run_dir="run", **options):
    model = scaled_net()
    callbacks = [Sparsity(0.1), Freeze("2"), _FreezeStatistics()]  # so that a split batch gives the whole update
    optimizer = lambda network: torch.optim.SGD(network.parameters(), 0.1)  # noqa: E731
    trainer = treadle.Trainer(
        model, optimizer, loss=cross_entropy, callbacks=callbacks, run_dir=run_dir, device="cpu", **options
    )
    history = trainer.fit(DataLoader(stripes(), 24), epochs=2)
    return [history]


@pytest.mark.slow
@pytest.mark.parametrize("how", ["plain", "micro-batches", "fp16", "ddp", "fsdp"])
def test_sparsity_is_the_gradient_of_the_summed_scales_on_its_schedule(how):
    options = {"micro-batches": {"micro_batch": 5}, "fp16": {"precision": "fp16"}, "fsdp": {"parallel": "fsdp"}}
    if how in ("ddp", "fsdp"):
        history = processes.results_on(3, sparse_run, **options.get(how, {}))[0][0]
    else:
        history = sparse_run(**options.get(how, {}))[0]
    oracle = scaled_net().eval()
    oracle[2].requires_grad_(False)
    optimizer = torch.optim.SGD(oracle.parameters(), 0.1)
    for step, (images, labels) in enumerate([*DataLoader(stripes(), 24)] * 2):
        loss = cross_entropy(oracle(images), labels) + (0.1 if step < 4 else 0.01) * oracle[4].weight.abs().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    loaded = treadle.load("run", scaled_net())
    slack = 2e-3 if how == "fp16" else 1e-5
    torch.testing.assert_close(loaded.state_dict(), oracle.state_dict(), atol=slack, rtol=0)
    sizes = torch.cat([loaded[2].weight, loaded[4].weight]).abs().detach().numpy()
    assert history[-1]["gamma/mean"] == pytest.approx(sizes.mean())
    assert history[-1]["gamma/cut/30%"] == pytest.approx(np.quantile(sizes, 0.3))
    events = EventAccumulator("run/tensorboard/train", {"histograms": 0}).Reload()
    assert [event.step for event in events.Scalars("gamma/mean")] == [4, 8]
    logged = events.Histograms("gamma/layer/4")[-1].histogram_value
    assert logged.bucket == np.histogram(sizes[12:].astype(float), 40, (0, float(sizes[12:].max())))[0].tolist()


def test_sparsity_needs_batchnorm():
    model = nn.Linear(2, 2)
    trainer = treadle.Trainer(model, torch.optim.SGD(model.parameters()), loss=cross_entropy, callbacks=[Sparsity()])
    with pytest.raises(SettingError, match="the model has none"):
        trainer.fit(DataLoader(stripes(), 8), epochs=1)


class Awkward(UserNet):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.twins = nn.Sequential(*(nn.Conv2d(32, 32, 1) for _ in range(2)))
        self.twins[1].weight = self.twins[0].weight

    def forward(self, images):
        maps = self.first(images.div_(2) if self.how == "in place" else images)
        maps = self.twins(maps) if self.how == "tied" else maps
        maps = checkpoint(self.second, maps, use_reentrant=False) if self.how == "recomputed" else self.second(maps)
        self.kept = maps
        return self.last(maps.flatten(1).squeeze()).softmax(1).log()


@pytest.mark.slow
@pytest.mark.parametrize("how", ["in place", "tied", "recomputed"])
def test_awkward_models_keep_their_score(how):
    slimmed(trained(lambda: Awkward(how)), flops=0.6)
    summary = json.loads(Path("run/slim.json").read_text())
    assert summary["after"]["loss"] < summary["before"]["loss"] + 0.15


def test_an_objective_that_reads_inner_features_and_a_misspelt_option_are_refused_at_once():
    def objective(model, batch):
        return cross_entropy(model(batch[0]), batch[1]) + (model.first(batch[0]).mean((2, 3)) @ torch.ones(32)).mean()

    with pytest.raises(SettingError, match="its objective seems to rely on a fixed number"):
        slimmed(UserNet(), loss=None, objective=objective)
    with pytest.raises(SettingError, match="Did you mean 'metrics'"):
        slimmed(UserNet(), metric={})
    assert not Path("run").exists()


def test_a_stream_without_a_length_will_do():
    class Batches:
        def __iter__(self):
            return iter(DataLoader(stripes(), 16))

    optimizer = lambda network: torch.optim.Adam(network.parameters())  # noqa: E731
    narrow = treadle.slim(
        UserNet(), optimizer, Batches(), Batches(), loss=cross_entropy, flops=0.5, epochs=1, run_dir="run"
    )
    assert narrow.first[0].out_channels * narrow.second[0].out_channels < 32 * 32


def test_flops_of_fused_layers_count_in_the_budget_and_in_the_table():
    model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 8), nn.LSTM(8, 16, batch_first=True)).eval()
    call = ModelCall((torch.ones(2, 1, 4),), {})
    linear = 2 * 64 * (4 + 8)
    recurrent = 2 * 4 * 16 * (8 + 16)
    assert comparison.costs([model], call, 2)[0]["flops"] == linear + recurrent
    prunable = pruning.prunable_channels(model, call, plan(share=0.9)).cost("flops", np.array([32]))
    assert prunable == pytest.approx((linear / 2 + recurrent) / (linear + recurrent))


def test_a_stream_with_state_is_where_it_was_when_the_fine_tuning_begins():
    class Counted(list):
        read = 0

        def __iter__(self):
            self.read += 1
            return super().__iter__()

        def state_dict(self):
            return self.read

        def load_state_dict(self, state):
            self.read = state

    stream = Counted(DataLoader(stripes(32), 16))
    optimizer = lambda network: torch.optim.Adam(network.parameters())  # noqa: E731
    treadle.slim(UserNet(), optimizer, stream, stream[:1], loss=cross_entropy, flops=0.5, epochs=1, run_dir="run")
    assert stream.read == 1
