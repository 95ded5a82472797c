"""Config objects as `settings=` and `info=`, and as variables that an objective or a callback uses."""

import dataclasses
from argparse import Namespace
from enum import Enum
from pathlib import Path
from types import SimpleNamespace

import pydantic
import pytest
from omegaconf import OmegaConf
from support import tiny
from torch.nn.functional import cross_entropy

from treadle._migration.checkpoint import ResumingFit, _migrate_signature
from treadle.errors import SettingError


class Norm(Enum):
    BATCH = 1
    LAYER = 2


@dataclasses.dataclass
class Loss:
    weight: float
    norm: Norm


@dataclasses.dataclass
class Job:
    loss: Loss
    root: Path = Path("data")
    sizes: tuple[int, ...] = (1, 2)


class LossModel(pydantic.BaseModel):
    weight: float
    norm: Norm


class JobModel(pydantic.BaseModel):
    loss: LossModel
    root: Path = Path("data")
    sizes: tuple[int, ...] = (1, 2)


def namespace(weight, norm=Norm.BATCH):
    return Namespace(loss=SimpleNamespace(weight=weight, norm=norm), root=Path("data"), sizes=[1, 2])


def dataclass(weight, norm=Norm.BATCH):
    return Job(Loss(weight, norm))


def pydantic_model(weight, norm=Norm.BATCH):
    return JobModel(loss=LossModel(weight=weight, norm=norm))


def structured(weight, norm=Norm.BATCH):
    return OmegaConf.structured(dataclass(weight, norm))


def interpolated(weight, norm=Norm.BATCH):
    job = {"loss": {"weight": "${base}", "norm": norm}, "root": Path("data"), "sizes": [1, "${two}"]}
    return OmegaConf.create({"job": job, "base": weight, "two": 2, "unset": "???"}).job


every_kind = pytest.mark.parametrize("make", [namespace, dataclass, pydantic_model, structured, interpolated])


def fit(epochs=1, **options):
    run = tiny.trainer(**options)
    run.fit(tiny.loader(), epochs=epochs)
    return run


@every_kind
def test_a_config_is_recorded_in_plain_values_and_compared_by_entry(make):
    fit(settings=make(0.5), info=make(0.5))
    expected = {"loss": {"weight": 0.5, "norm": "BATCH"}, "root": "data", "sizes": [1, 2]}
    assert tiny.record()["info"] == expected
    assert expected.items() <= tiny.record()["settings"].items()
    with pytest.raises(SettingError, match=r"loss weight 0\.5, not 0\.7; loss norm BATCH, not LAYER"):
        fit(2, settings=make(0.7, Norm.LAYER))
    assert fit(2, settings=namespace(0.5), info=make(0.7)).epoch == 2


def test_configs_within_a_dict_are_opened_too():
    fit(settings={"job": interpolated(0.5), "args": Namespace(norm=Norm.LAYER)})
    settings = tiny.record()["settings"]
    assert (settings["job"]["loss"]["weight"], settings["args"]) == (0.5, {"norm": "LAYER"})


def test_a_secret_in_a_config_reaches_no_file(monkeypatch):
    monkeypatch.setenv("TRACKER_KEY", "hunter2")
    config = OmegaConf.create({"wandb": {"api_key": "${oc.env:TRACKER_KEY}"}, "pad_token": "<pad>", "later": "???"})
    fit(settings=config, info=Namespace(hub_token="hunter2"))
    settings = tiny.record()["settings"]
    assert (settings["wandb"], settings["pad_token"], settings["later"]) == ({"api_key": "(hidden)"}, "<pad>", "???")
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_what_is_no_config_is_refused():
    circle = {}
    circle["again"] = circle
    for settings, message in [
        (Job, "not the class Job"),
        ([1], "not a list"),
        (circle, "holds itself"),
        (OmegaConf.create({"loss": {"weight": "${typo}"}}), r"loss\.weight cannot be resolved: .*typo"),
    ]:
        with pytest.raises(SettingError, match=message):
            tiny.trainer(settings=settings)


def test_an_enum_in_the_settings_of_a_format_1_run_is_known_by_its_name():
    signature = {"fixed": {}, "changeable": {"": {"norm": repr(Norm.BATCH), "more": [repr(Norm.LAYER), "<pad>", 3]}}}
    _migrate_signature(signature, ResumingFit(str, (), ()))
    assert signature["changeable"][""] == {"norm": "BATCH", "more": ["LAYER", "<pad>", 3]}


def weighted(config):
    def objective(model, batch):
        sign = 1 if config.loss.norm.name == "BATCH" else -1
        return sign * config.loss.weight * cross_entropy(model(batch[0]), batch[1])

    return objective


@every_kind
def test_a_value_that_the_objective_reads_is_compared_without_settings(make):
    fit(objective=weighted(make(0.5)))
    with pytest.raises(SettingError, match=r"loss setting weight 0\.5, not 0\.7"):
        fit(2, objective=weighted(make(0.7)))
    with pytest.raises(SettingError, match="loss setting norm BATCH, not LAYER"):
        fit(2, objective=weighted(make(0.5, Norm.LAYER)))
    unread_entry_differs = make(0.5)
    unread_entry_differs.sizes = [3]
    assert fit(2, objective=weighted(unread_entry_differs)).epoch == 2


def test_an_entry_of_a_dict_is_compared_unless_the_objective_writes_it():
    totals = {"calls": 0}

    def reading(config):
        def objective(model, batch):
            totals["calls"] += 1
            return config["loss"]["weight"] * cross_entropy(model(batch[0]), batch[1]) / totals["calls"]

        return objective

    fit(objective=reading({"loss": {"weight": 0.5}, "epochs": 1}))
    with pytest.raises(SettingError, match=r"with loss setting weight 0\.5, not 0\.7\. "):
        fit(2, objective=reading({"loss": {"weight": 0.7}, "epochs": 2}))
    assert fit(2, objective=reading({"loss": {"weight": 0.5}, "epochs": 2})).epoch == 2


def test_a_field_of_a_librarys_dataclass_is_compared():
    def reading(args):
        return lambda model, batch: args.weight * cross_entropy(model(batch[0]), batch[1])

    installed = dataclasses.make_dataclass("Arguments", ["weight"])
    installed.__module__ = "pytest"
    fit(objective=reading(installed(0.5)))
    with pytest.raises(SettingError, match=r"loss setting weight 0\.5, not 0\.7"):
        fit(2, objective=reading(installed(0.7)))


class Anneal:
    def __init__(self, config):
        self.config = config

    def on_step(self, trainer):
        self.config.base *= 0.9
        self.config.seen.append(trainer.step)


def test_what_a_run_changes_in_an_omegaconf_config_is_restored():
    def annealed(folder, *callbacks):
        loss = {"weight": "${base}", "norm": Norm.BATCH}
        config = OmegaConf.create({"base": 1.0, "loss": loss, "seen": []}, flags={"struct": True})
        options = {"objective": weighted(config), "callbacks": [Anneal(config), *callbacks], "checkpoint_every": 1}
        return fit(2, run_dir=folder, **options).model, config

    with pytest.raises(tiny.Crashed):
        annealed("broken", tiny.At(4))
    model, config = annealed("broken", tiny.At())
    assert tiny.same(model, annealed("whole")[0])
    assert config.seen == [1, 2, 3, 4, 5, 6]
    assert config.loss.weight == pytest.approx(0.9**6)
