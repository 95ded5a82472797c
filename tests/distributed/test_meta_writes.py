"""Initialisation that has no effect on the meta device is refused, also where it leaves no trace on the tensors."""

import copy
from types import SimpleNamespace

import pytest
import torch
from support import tiny
from torch import nn
from torch.nn.init import trunc_normal_

from treadle.errors import SettingError


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 3))


def built(change, **options):
    with torch.device("meta"):
        model = layers()
    change(model)
    return tiny.trainer(model, **options).model


def through_data(model):
    model[2].weight.data.zero_()


def through_an_alias(model):
    values = model[2].bias.data
    values += 1


def in_a_loop(model):
    for _, param in model.named_parameters():
        param.data *= 0.5


def clamp(tensor):
    tensor.data.clamp_(0, 1)


def through_a_helper(model):
    clamp(model[0].weight)


def truncated(model):
    trunc_normal_(model[0].weight, std=0.02)


def replaced(model):
    model[2].weight = nn.Parameter(torch.zeros(3, 4, device="meta"))


def replaced_by_a_written_tensor(model):
    values = torch.empty(3, 4, device="meta").normal_()
    model[2].weight = nn.Parameter(values)


def replaced_buffer(model):
    model[1].running_var = torch.full((4,), 2.0, device="meta")


REGISTRY = {"truncated": truncated}
CONFIG = SimpleNamespace(prepare=truncated)


@pytest.mark.parametrize(
    ("change", "sign"),
    [
        (through_data, r"through_data calls zero_ \(.*test_meta_writes.py, line \d+\)"),
        (through_an_alias, r"through \.data"),
        (in_a_loop, r"through \.data"),
        (through_a_helper, r"clamp reaches a tensor through \.data"),
        (truncated, "calls trunc_normal_"),
        (lambda model: REGISTRY["truncated"](model), "calls trunc_normal_"),
        (lambda model: CONFIG.prepare(model), "calls trunc_normal_"),
        (lambda model: [nn.init.orthogonal_(layer.weight) for layer in model[::2]], "calls orthogonal_"),
        (lambda model: model[1].running_var.fill_(2), "calls fill_"),
        (lambda model: model.append(copy.deepcopy(model[0])), "3.weight is a copy"),
        (replaced, "2.weight is a copy, or has replaced"),
        (replaced_by_a_written_tensor, "replaces a layer's weight"),
        (replaced_buffer, "1.running_var is a copy, or has replaced"),
    ],
)
def test_a_change_after_the_constructors_is_refused(change, sign):
    with pytest.raises(SettingError, match=sign):
        built(change)


def test_the_same_change_has_its_effect_as_init():
    assert not built(through_data, init=through_data)[2].weight.any()


class SetsUp(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.set_up()

    def set_up(self):
        self.weight.data.fill_(2)


class ResetsBySettingUp(SetsUp):
    def reset_parameters(self):
        super().reset_parameters()
        self.set_up()


class ResetsOtherwise(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        trunc_normal_(self.weight, std=0.001)

    def reset_parameters(self):
        trunc_normal_(self.weight, std=1)
        nn.init.zeros_(self.bias)


def built_from(layer_class):
    with torch.device("meta"):
        model = layer_class()
    return tiny.trainer(model).model


@pytest.mark.parametrize(("layer_class", "sign"), [(SetsUp, "set_up calls"), (ResetsOtherwise, "__init__ calls")])
def test_what_only_a_constructor_does_is_refused(layer_class, sign):
    with pytest.raises(SettingError, match=sign):
        built_from(layer_class)


def test_what_reset_parameters_repeats_is_kept():
    assert built_from(ResetsBySettingUp).weight.eq(2).all()


def test_a_change_to_the_layer_that_a_transformer_copies_is_refused():
    def stack():
        layer = nn.TransformerEncoderLayer(4, 2, 4, batch_first=True)
        nn.init.zeros_(layer.linear2.weight)
        return nn.TransformerEncoder(layer, 2)

    with pytest.raises(SettingError, match="stack calls zeros_"):
        built_from(stack)


@pytest.mark.parametrize("is_built_there", [True, False])
def test_a_scripts_own_statements_count_up_to_the_trainer(is_built_there):
    building = "with torch.device('meta'):\n    model = layers()\n"
    script = (building if is_built_there else "") + "tiny.trainer(model)\nmodel[2].weight.data.zero_()"
    variables = {"__name__": "__main__", "torch": torch, "tiny": tiny, "layers": layers}
    exec(building, variables)
    if is_built_there:
        exec(script, variables)
        assert not variables["model"][2].weight.any()
    else:
        with pytest.raises(SettingError, match="cannot see the code that built it"):
            exec(script, variables)


def test_other_uses_of_such_names_are_no_writes():
    def prepare(model, arguments=None):
        arguments = arguments or SimpleNamespace(data=torch.ones(4, 4))
        inputs = arguments.data.clone()
        inputs.div_(2)
        torch.utils.data.DataLoader(inputs)
        model.to(torch.bfloat16)
        model[0].weight.requires_grad_(False)
        with torch.device("meta"):
            model.append(nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 4, batch_first=True), 2))

    assert built(prepare)[1].running_var.eq(1).all()
