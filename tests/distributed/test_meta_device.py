"""Models that are built on the meta device, and get their weights from the Trainer."""

import pytest
import torch
from safetensors.torch import save_model
from support import tiny
from support.processes import results_on
from support.sharded import Network, loader, whole_weights
from torch import nn

import treadle
from treadle._step import meta_init
from treadle.errors import SettingError, TreadleWarning


@pytest.fixture(autouse=True)
def one_layer_at_a_time(monkeypatch):
    monkeypatch.setattr(meta_init, "_GROUP_ELEMENTS", 1)


def on_meta(build, *args, **kwargs):
    with torch.device("meta"):
        return build(*args, **kwargs)


def built(build, **options):
    return tiny.trainer(on_meta(build), **{"seed": 0, "init": "reset_parameters"} | options).model


def zoo():
    layers = [nn.TransformerEncoderLayer(64, 2, 64), nn.Conv2d(16, 32, 3), nn.BatchNorm2d(9), nn.LSTM(32, 32)]
    return nn.Sequential(*layers, nn.Embedding(100, 16, padding_idx=0), nn.Linear(64, 64), nn.Linear(64, 64))


def test_reset_parameters_gives_weights_distributed_as_a_constructors():
    treadle.seed(0)
    expected = zoo().state_dict()
    model = built(zoo)
    for name, tensor in model.state_dict().items():
        assert (tensor == 0).sum() == (expected[name] == 0).sum(), name
        assert tensor.float().square().mean() == pytest.approx(expected[name].float().square().mean(), rel=0.5), name
    assert not torch.equal(model[-1].weight, model[-2].weight)
    assert model[3](torch.ones(2, 1, 32))[0].isfinite().all()


def test_the_seed_alone_decides_the_weights():
    first = built(Network)
    torch.rand(1)
    rng_state = torch.get_rng_state()
    assert tiny.same(built(Network), first)
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert not torch.equal(built(Network, seed=1).gain.weight, first.gain.weight)


def test_ties_and_an_optimizer_that_was_made_earlier_hold():
    model = on_meta(Network)
    optimizer = tiny.sgd(model)
    trainer = tiny.trainer(model, optimizer, init="reset_parameters")
    before = tiny.weights(model)
    trainer.fit(loader(), steps=1)
    assert model.head.weight is model.embedding.weight
    assert torch.equal(model.positions, torch.linspace(0, 1, 8))
    assert not any(torch.equal(before[name], param) for name, param in model.named_parameters())


def test_layers_that_have_weights_keep_them():
    model = on_meta(nn.MultiheadAttention, 4, 1)
    model.out_proj = nn.Linear(4, 4)
    before = tiny.weights(model.out_proj)
    tiny.trainer(model, init=lambda model: [param.fill_(2) for param in model.parameters()])
    assert tiny.same(model.out_proj, before)
    assert model.in_proj_weight.eq(2).all()


def with_extra(kind):
    model = nn.Linear(4, 3)
    if kind == "parameter":
        model.extra = nn.Parameter(torch.ones(3))
    elif kind == "attribute":
        model.extra = torch.ones(3)
    else:
        model.register_buffer("extra", torch.ones(3, dtype=kind), persistent=False)
    return model


@pytest.mark.parametrize("kind", ["parameter", "attribute", torch.float32, torch.int64, torch.bool])
def test_what_nothing_initialises_is_refused(kind):
    for init in ("reset_parameters", lambda model: model.extra[:2].fill_(1)):
        with pytest.raises(SettingError, match="nothing gives values to all of extra"):
            built(lambda: with_extra(kind), init=init)
    assert built(lambda: with_extra(kind), init=lambda model: model.extra.fill_(1)).extra.tolist() == [1, 1, 1]


def test_pretrained_weights_win_and_what_they_lack_is_named():
    source = Network()
    source.gain = nn.Linear(8, 2)
    save_model(source, "pretrained.safetensors")
    with pytest.warns(TreadleWarning, match=r"no weights that fit gain\.weight, gain\.bias,"):
        model = built(Network, init=["pretrained.safetensors", lambda model: model.gain.bias.fill_(7)])
    assert tiny.same(model.blocks, source.blocks)
    assert torch.equal(model.head.weight, source.head.weight)
    assert model.gain.bias.tolist() == [7]
    with pytest.raises(SettingError, match="No weights in pretrained"):
        built(zoo, init="pretrained.safetensors")


def test_pretrained_weights_also_reach_what_was_built_with_values():
    source = nn.BatchNorm1d(3)
    source(torch.randn(4, 3))
    save_model(source, "pretrained.safetensors")
    model = nn.BatchNorm1d(3)
    model.weight, model.bias = (nn.Parameter(param.to("meta")) for param in model.parameters())
    tiny.trainer(model, init="pretrained.safetensors")
    assert tiny.same(model, source)


@pytest.mark.slow
def test_a_hugging_face_model_is_initialised_by_its_own_function():
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2
    )
    with pytest.raises(SettingError, match="nothing gives values"):
        built(lambda: transformers.LlamaForCausalLM(config), init="reset_parameters")
    model = built(lambda: transformers.LlamaForCausalLM(config), init=lambda model: model.initialize_weights())
    assert torch.equal(model.model.rotary_emb.inv_freq, transformers.LlamaForCausalLM(config).model.rotary_emb.inv_freq)
    assert model.lm_head.weight.std().item() == pytest.approx(config.initializer_range, rel=0.1)


class ZeroHead(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 4), nn.Linear(4, 3))
        self[1].weight.data.zero_()


def tied():
    model = nn.Sequential(nn.Embedding(3, 4), nn.Linear(4, 3))
    model[0].weight = model[1].weight
    return model


@pytest.mark.parametrize("build", [tiny.linear, ZeroHead, tied])
def test_a_model_needs_init_unless_weights_cover_it(build):
    model = on_meta(build)
    with pytest.raises(SettingError, match=r'meta device.*weight.*init=function.*init="reset_parameters"'):
        tiny.trainer(model)
    source = build()
    save_model(source, "pretrained.safetensors")
    assert tiny.same(tiny.trainer(model, init="pretrained.safetensors").model, source)


def test_a_function_runs_after_reset_parameters():
    model = built(ZeroHead, init=lambda model: nn.init.zeros_(model[1].weight))
    assert not model[1].weight.any()
    assert tiny.same(model[0], built(ZeroHead)[0])


def test_a_buffer_that_the_weights_lack_needs_init_too():
    source = Network()
    tiny.trainer(source, run_dir="parent").fit(loader(), steps=1)
    model = on_meta(Network)
    with pytest.raises(SettingError, match=r"no weights were given that fit positions\."):
        treadle.load("parent", model)
    with pytest.raises(SettingError, match=r"no weights were given that fit positions\."):
        tiny.trainer(model, init="parent")
    tiny.trainer(model, init=["parent", "reset_parameters"])
    assert tiny.same(model, source)
    assert torch.equal(model.positions, source.positions)


@pytest.mark.parametrize("init", ["reset_parameter", "reset_parameters"])
def test_a_refused_model_stays_on_the_meta_device(init):
    model = on_meta(with_extra, "parameter")
    params = list(model.parameters())
    with pytest.raises(treadle.TreadleError, match="reset_parameter"):
        tiny.trainer(model, init=init)
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert all(param.is_meta for param in params)


class ResetsItsHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = tied()
        self.reset_parameters()

    def reset_parameters(self):
        nn.init.constant_(self.layers[1].weight, 3)


def test_a_parent_resets_a_tied_weight_under_any_of_its_names():
    assert built(ResetsItsHead).layers[0].weight.eq(3).all()


def test_a_function_that_marks_what_it_has_done_reaches_every_layer():
    def init_once(model):
        if not getattr(model, "is_initialised", False):
            for param in model.parameters():
                param.fill_(2)
        model.is_initialised = True

    model = built(Network, init=init_once)
    assert all(param.eq(2).all() for param in model.parameters())
    assert model.is_initialised


def test_mistakes_get_a_clear_error():
    with pytest.raises(SettingError, match="this one has its weights"):
        tiny.trainer(init=lambda model: None)
    with pytest.raises(SettingError, match="init= is a function"):
        built(Network, init=3)
    with pytest.raises(SettingError, match="the same random numbers"):
        built(Network, init=lambda model: torch.manual_seed(0))
    model = on_meta(Network)
    with pytest.raises(SettingError, match="as a function of the model"):
        tiny.trainer(model, torch.optim.Adagrad(model.parameters()), init="reset_parameters")
    with pytest.raises(NotImplementedError, match="read no other's"):
        built(Network, init=lambda model: model.blocks[1].norm.bias.copy_(model.blocks[0].norm.bias))


def _initial_weights(parallel):
    meta_init._GROUP_ELEMENTS = 1
    most_real = [0]

    def init(model):
        most_real.append(sum(not param.is_meta for param in model.parameters()))
        nn.init.orthogonal_(model.blocks[0].linear.weight)

    initialised = whole_weights(built(Network, parallel=parallel, init=init))
    with pytest.raises(SettingError, match="no weights were given that fit positions"):
        built(Network, parallel=parallel, init="pretrained.safetensors")
    pretrained = built(Network, parallel=parallel, init=["pretrained.safetensors", "reset_parameters"])
    return initialised, max(most_real), whole_weights(pretrained)


@pytest.mark.slow
@pytest.mark.parametrize(("count", "parallel"), [(3, "fsdp"), (2, "ddp")])
def test_the_weights_are_the_same_on_any_number_of_ranks(count, parallel):
    source = Network()
    save_model(source, "pretrained.safetensors")
    expected, _, _ = _initial_weights(parallel)
    for initialised, most_real, pretrained in results_on(count, _initial_weights, parallel):
        assert tiny.same(initialised, expected)
        assert most_real == 2  # one layer's weight and bias
        assert tiny.same(pretrained, source)
