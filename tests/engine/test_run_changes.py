"""Whatever a run changes in the model, the objective or the optimizer is state, and resumes exactly."""

import copy
import enum
import itertools
import random
from functools import cache
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import schedulefree
import torch
from support import processes, tiny
from support.stateful_models import Remembering, quantization_aware_model
from support.tiny import At, Crashed
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils import prune

import treadle
from treadle import callbacks
from treadle.errors import SettingError

SCENARIOS = {}
STRENGTH = 0.0


def scenario(function):
    """Register a scenario: a function that returns new arguments for the Trainer."""
    SCENARIOS[function.__name__] = function
    return function


def adam(parameters):
    return torch.optim.Adam(parameters, 0.05)


class OnStart(callbacks.Callback):
    def __init__(self, action):
        self._action = action

    def on_start(self, trainer):
        self._action(trainer)


@scenario
def thawed_layer():
    model = tiny.network()
    model[0].requires_grad_(False)
    return {"model": model, "callbacks": [At(2, lambda run: model[0].requires_grad_(True))]}


@scenario
def frozen_at_every_start_and_thawed_later():
    model = tiny.network()
    freeze = OnStart(lambda run: (model[0].requires_grad_(False), model[1].eval()))
    return {"model": model, "callbacks": [freeze, At(2, lambda run: model.requires_grad_(True).train())]}


@scenario
def batchnorm_frozen_after_a_validation():
    return {"model": tiny.network(), "callbacks": [At(3, lambda run: run.model[1].eval(), "on_eval")]}


@scenario
def annealed_dropout_and_smoothing():
    model = tiny.network()
    loss = nn.CrossEntropyLoss()
    change = At(2, lambda run: (setattr(model[3], "p", 0.1), setattr(loss, "label_smoothing", 0.2)))
    return {"model": model, "loss": loss, "callbacks": [change]}


@scenario
def added_group():
    model = tiny.network()
    add = At(2, lambda run: run.optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01}))
    return {"model": model, "optimizer": adam(model[4].parameters()), "callbacks": [add], "ema": 0.9}


@scenario
def group_added_at_every_start():
    model = tiny.network()
    add = OnStart(lambda run: run.optimizer.add_param_group({"params": model[0].parameters()}))
    return {"model": model, "optimizer": adam(model[4].parameters()), "callbacks": [add]}


@scenario
def group_that_grows():
    model = tiny.network()
    add = At(2, lambda run: run.optimizer.param_groups[0]["params"].extend(model[0].parameters()))
    return {"model": model, "optimizer": adam(model[4].parameters()), "callbacks": [add]}


@scenario
def added_layer_outside_the_model():
    model = tiny.network()
    head = nn.Sequential(nn.BatchNorm1d(3), nn.Linear(3, 3))
    return {
        "model": model,
        "objective": lambda model, batch: cross_entropy(head(model(batch[0])), batch[1]),
        "callbacks": [At(2, lambda run: run.optimizer.add_param_group({"params": head.parameters()}))],
        "ema": 0.9,
    }


@scenario
def quantization_aware():
    return {"model": quantization_aware_model(), "ema": 0.9}


@scenario
def model_that_remembers():
    treadle.seed(0)
    return {"model": Remembering(), "ema": 0.9}


@scenario
def teacher_counter_and_generators_in_a_closure():
    model = tiny.network()
    calls = 0
    teacher = copy.deepcopy(model).eval().requires_grad_(False)
    options = SimpleNamespace(weight=1.0)
    generators = {"numpy": np.random.default_rng(0), "legacy": np.random.RandomState(0), "python": random.Random(0)}

    def objective(model, batch):
        nonlocal calls
        calls += 1
        noise = sum(generator.random() for generator in generators.values())
        output = model(batch[0])
        return cross_entropy(output, batch[1]) + options.weight * noise / calls * mse_loss(output, teacher(batch[0]))

    class Follow(callbacks.Callback):
        def on_step(self, trainer):
            options.weight *= 0.9
            for theirs, ours in zip(teacher.parameters(), model.parameters(), strict=True):
                theirs.data = 0.9 * theirs.data + 0.1 * ours.data

    return {"model": model, "objective": objective, "callbacks": [Follow()]}


@scenario
def global_variable():
    globals()["STRENGTH"] = 0.0

    def objective(model, batch):
        return cross_entropy(model(batch[0]), batch[1]) + STRENGTH * model.weight.square().sum()

    return {"objective": objective, "callbacks": [At(2, lambda run: globals().update(STRENGTH=0.5))]}


@scenario
def scheduler_within_an_update():
    model = tiny.linear()
    optimizer = adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))

    def update(model, batch, optimizer):
        loss = cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()
        scheduler.step()
        return loss

    return {"model": model, "optimizer": optimizer, "update": update, "loss": cross_entropy}


class Slowing(torch.optim.SGD):
    """It counts its steps in an attribute, which no `state_dict` holds."""

    steps = 0

    def step(self):
        self.steps += 1
        for parameter in self.param_groups[0]["params"]:
            parameter.grad /= self.steps
        super().step()


@scenario
def optimizer_with_an_attribute():
    return {"optimizer": lambda model: Slowing(model.parameters(), 0.1)}


@scenario
def schedule_free():
    return {"optimizer": lambda model: schedulefree.AdamWScheduleFree(model.parameters(), 0.05), "ema": 0.9}


@scenario
def wider_parameter():
    model = nn.Sequential(tiny.linear(), nn.Linear(3, 3, bias=False))

    def widen(trainer):
        model[1].weight.data = model[1].weight.data.repeat(2, 1)
        model[1].weight.grad = None
        del trainer.optimizer.state[model[1].weight]

    return {"model": model, "callbacks": [At(2, widen)], "ema": 0.9}


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


@scenario
def settings_in_a_class_a_module_an_enum_and_another_object():
    class Config:
        strength = 0.0

    module = ModuleType("users_config")
    module.gain = 1.0
    presets = [SimpleNamespace(weight=1.0), SimpleNamespace(weight=0.1)]
    chosen = {"phase": Phase.WARM, "preset": presets[0]}
    calls = itertools.count(1)

    def objective(model, batch):
        output = model(batch[0]) * module.gain * chosen["phase"].value
        return chosen["preset"].weight * cross_entropy(output, batch[1]) + Config.strength * output.mean() / next(calls)

    def change(trainer):
        Config.strength = 0.5
        module.gain = 2.0
        chosen.update(phase=Phase.MAIN, preset=presets[1])

    return {"objective": objective, "callbacks": [At(2, change), At(6, lambda run: chosen.update(preset=presets[0]))]}


@scenario
def what_only_callbacks_schedules_and_hooks_reach():
    model = tiny.linear()
    optimizer = adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
    of_schedule = {"factor": 1.0}
    of_hook = {"gain": 1.0}
    model.register_forward_hook(lambda layer, inputs, output: output * of_hook["gain"])

    class Averaging(callbacks.Callback):
        def __init__(self):
            self.average = torch.optim.swa_utils.AveragedModel(tiny.linear())

        def on_eval(self, trainer, scores):
            scheduler.step()
            self.average.update_parameters(model)
            model.weight.data.copy_(self.average.module.weight)

    change = At(2, lambda run: (of_schedule.update(factor=0.5), of_hook.update(gain=2.0)))
    schedule = lambda step: of_schedule["factor"]  # noqa: E731
    return {"model": model, "optimizer": optimizer, "schedule": schedule, "callbacks": [Averaging(), change]}


class Caching(nn.Linear):
    def __init__(self):
        super().__init__(4, 3)
        self.size = 0
        self.mixing = None
        self.view = self.weight.detach()

    def forward(self, x):
        if self.size != len(x):
            self.size = len(x)
            self.mixing = torch.eye(len(x)).to_sparse()
        return super().forward(self.mixing @ x) + self.view.mean()


@scenario
def cache_that_no_checkpoint_holds_and_a_view_of_a_weight():
    treadle.seed(0)
    return {"model": Caching(), "ema": 0.9}


@scenario
def libraries_own_switches_and_hooks():
    import timm.data
    import timm.optim
    from transformers import BertConfig, BertModel

    treadle.seed(0)
    config = BertConfig(vocab_size=4, hidden_size=4, num_hidden_layers=1, num_attention_heads=1, intermediate_size=4)
    teacher = BertModel(config).eval()
    mixup = timm.data.Mixup(0.8, num_classes=3)

    def objective(model, batch):
        inputs, labels = mixup(batch[0].clone(), batch[1])
        with torch.no_grad():
            states = teacher(inputs_embeds=inputs[:, None], output_hidden_states=True).hidden_states
        return cross_entropy(model(inputs + states[1][:, 0]), labels)

    return {
        "objective": objective,
        "optimizer": lambda model: timm.optim.create_optimizer_v2(model, "lookahead_adamw", 0.05),
        "callbacks": [At(2, lambda run: setattr(mixup, "mixup_enabled", False))],
    }


def prune_first_layer(trainer):
    prune.l1_unstructured(trainer.model[0], "weight", 0.5)


def add_layer(trainer):
    trainer.model.append(nn.Linear(3, 3))
    trainer.optimizer.add_param_group({"params": trainer.model[-1].parameters()})


def changing_code(change, *, rebuilds=True):
    again = OnStart(lambda run: change(run) if run.step >= 2 and rebuilds else None)
    return {"model": tiny.network(), "callbacks": [At(2, change), again]}


SCENARIOS["pruned"] = lambda: changing_code(prune_first_layer)
SCENARIOS["grown"] = lambda: changing_code(add_layer)


def trainer_of(arguments, folder, crash=None):
    hooks = [*arguments.get("callbacks", ()), At(crash, hook="on_gradients")]
    return tiny.trainer(**{"run_dir": folder, "checkpoint_every": 1, **arguments, "callbacks": hooks})


def fit(trainer, epochs=3, **options):
    return trainer.fit(tiny.loader(), tiny.loader(), epochs=epochs, **options)


@cache
def unbroken(name):
    """The files and the last weights of a scenario's run."""
    trainer = trainer_of(SCENARIOS[name](), "unbroken")
    fit(trainer)
    return tiny.result("unbroken"), tiny.weights(trainer.model)


@pytest.mark.slow
@pytest.mark.parametrize("name", SCENARIOS)
def test_a_resume_gives_back_all_that_the_run_changed(name):
    files, weights = unbroken(name)
    for step in (0, 2, 4, 7):
        with pytest.raises(Crashed):
            fit(trainer_of(SCENARIOS[name](), "run", step))
    fit(trainer_of(SCENARIOS[name](), "run"))
    assert tiny.result("run") == files
    finished = trainer_of(SCENARIOS[name](), "run")
    fit(finished)
    assert tiny.same(finished.model, weights)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [name for name in SCENARIOS if "every_start" not in name and name not in ("pruned", "grown")]
)
def test_the_same_trainer_goes_back_past_a_change(name):
    files, _ = unbroken(name)
    trainer = trainer_of(SCENARIOS[name]() | {"checkpoint_every": 100}, "run", 4)
    with pytest.raises(Crashed):
        fit(trainer)
    trainer._state.callbacks.named[list(trainer._state.callbacks.named)[-1]]._step = None
    fit(trainer)
    assert tiny.result("run") == files


def _fit_on_ranks(name, folder, crash=None):
    fit(trainer_of(SCENARIOS[name](), folder, crash))


def _all_on_ranks(names):
    for name in names:
        _fit_on_ranks(name, f"{name}-whole")
        fit(trainer_of(SCENARIOS[name](), name), epochs=1)
        _fit_on_ranks(name, name)


@pytest.mark.slow
def test_changes_resume_on_several_processes():
    names = ["added_group", "teacher_counter_and_generators_in_a_closure", "grown", "schedule_free"]
    processes.results_on(2, _all_on_ranks, names)
    for name in names:
        assert tiny.logged(name) == tiny.logged(f"{name}-whole")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (prune_first_layer, "the parameter 0.weight is absent there"),
        (add_layer, "the layer 5 is a Linear there and absent here"),
        (lambda run: run.model.__setitem__(2, nn.Tanh()), "the layer 2 is a Tanh there and a ReLU here"),
        (lambda run: run.model[0].register_forward_hook(lambda *call: call[2] / 2), "model.0 got a hook"),
    ],
)
def test_changed_code_that_on_start_does_not_rebuild_is_refused_and_nothing_is_lost(change, words):
    fit(trainer_of(changing_code(change), "whole"))
    with pytest.raises(Crashed):
        fit(trainer_of(changing_code(change), "run", 4))
    with pytest.raises(SettingError, match=f"{words}.*on_start"):
        fit(trainer_of(changing_code(change, rebuilds=False), "run"))
    fit(trainer_of(changing_code(change), "run"))
    assert tiny.result("run") == tiny.result("whole")


def with_a_late_teacher(*, rebuilds):
    teacher = None

    def copy_the_model(trainer):
        nonlocal teacher
        teacher = copy.deepcopy(trainer.model).requires_grad_(False)

    def objective(model, batch):
        output = model(batch[0])
        return cross_entropy(output, batch[1]) + (mse_loss(output, teacher(batch[0])) if teacher else 0)

    again = OnStart(lambda run: copy_the_model(run) if run.step >= 2 and rebuilds else None)
    return {"objective": objective, "callbacks": [At(2, copy_the_model), again]}


def test_a_teacher_that_was_made_during_the_run_is_refused_or_rebuilt_with_its_weights():
    fit(trainer_of(with_a_late_teacher(rebuilds=True), "whole"))
    with pytest.raises(Crashed):
        fit(trainer_of(with_a_late_teacher(rebuilds=True), "run", 4))
    with pytest.raises(SettingError, match=r"teacher became a Linear.*on_start"):
        fit(trainer_of(with_a_late_teacher(rebuilds=False), "run"))
    fit(trainer_of(with_a_late_teacher(rebuilds=True), "run"))
    assert tiny.logged("run") == tiny.logged("whole")


@pytest.mark.parametrize("words", ["became the function .*lambda", "lost a hook"])
def test_a_swapped_lambda_and_a_removed_hook_are_refused(words):
    def make(crash=None):
        model = tiny.linear()
        parts = SimpleNamespace(loss=lambda output, target: cross_entropy(output, target))
        hook = model.register_forward_hook(lambda *call: call[2] / 2)

        def change(trainer):
            if "hook" in words:
                hook.remove()
            else:
                parts.loss = lambda output, target: output.mean()

        objective = lambda model, batch: parts.loss(model(batch[0]), batch[1])  # noqa: E731
        return trainer_of({"model": model, "objective": objective, "callbacks": [At(2, change)]}, "run", crash)

    with pytest.raises(Crashed):
        fit(make(4))
    with pytest.raises(SettingError, match=words):
        fit(make())


def test_an_iterator_that_the_objective_draws_from_starts_again_only_if_the_user_accepts_that():
    def make(crash=None):
        unlabelled = itertools.cycle(torch.arange(5.0))
        return trainer_of({"objective": lambda model, batch: model(batch[0]).mean() * next(unlabelled)}, "run", crash)

    in_stages = make(7)
    fit(in_stages, 1)
    with pytest.raises(Crashed):
        fit(in_stages)
    with pytest.raises(SettingError, match=r"iterator objective\.unlabelled.*accept_changes=True"):
        fit(make())
    assert len(fit(make(), accept_changes=True)) == 3


def test_a_resume_keeps_new_values_of_the_settings_that_stand_beside_a_counter():
    def train(out, epochs):
        config = {"epoch": 0, "paths": {"out": out}}
        trainer = tiny.trainer(objective=lambda model, batch: model(batch[0]).mean() * len(config))
        for _ in trainer.fit_epochs(tiny.loader(), epochs=epochs):
            config["epoch"] += 1
        return config

    train("first", 2)
    assert train("second", 3) == {"epoch": 3, "paths": {"out": "second"}}


def test_a_linear_probe_keeps_its_frozen_backbone_in_evaluation_mode():
    model = tiny.network().eval()
    model[:2].requires_grad_(False)
    model[4].train()
    fit(tiny.trainer(model))
    assert model[1].num_batches_tracked == 0


def test_a_list_that_the_objective_only_appends_to_is_left_alone():
    def make(crash=None):
        sizes = []
        calls = [0]

        def objective(model, batch):
            sizes.append(len(batch[0]))
            calls[0] += 1
            return cross_entropy(model(batch[0]), batch[1])

        return trainer_of({"objective": objective}, "run", crash), sizes, calls

    with pytest.raises(Crashed):
        make(4)[0].fit(tiny.loader(), epochs=2)
    trainer, sizes, calls = make()
    trainer.fit(tiny.loader(), epochs=2)
    assert (sizes, calls) == ([4, 4], [2])


@pytest.mark.slow
def test_a_script_in_stages_keeps_its_edits_and_resumes_in_any_stage():
    def script(folder, crash=None):
        model = tiny.network()
        anneal = [At(step, lambda run: setattr(model[3], "p", model[3].p / 2)) for step in (2, 5)]
        trainer = trainer_of(
            {"model": model, "optimizer": adam(model[4].parameters()), "callbacks": anneal}, folder, crash
        )
        fit(trainer, 1)
        trainer.load("best")
        model[3].p = 0.8
        trainer.optimizer.add_param_group({"params": model[0].parameters(), "lr": 0.01})
        fit(trainer, 3)
        return model[3].p, trainer.optimizer.state[model[0].weight]["step"]

    assert script("whole") == (0.4, 6)
    for step in (1, 3, 4, 7):
        with pytest.raises(Crashed):
            script("run", step)
    assert script("run") == (0.4, 6)
    assert tiny.result("run") == tiny.result("whole")


def test_a_resume_without_a_freeze_trains_what_it_held():
    fit(tiny.trainer(tiny.network(), callbacks=[callbacks.Freeze("0", "1")]), 1)
    trainer = tiny.trainer(tiny.network())
    fit(trainer, 2, accept_changes=True)
    assert trainer.model[1].num_batches_tracked == 3
    assert not torch.equal(trainer.model[0].weight, tiny.network()[0].weight)


def test_a_new_callbacks_on_start_wins_over_the_checkpoint():
    fit(trainer_of(batchnorm_frozen_after_a_validation(), "run"), 2)
    arguments = batchnorm_frozen_after_a_validation()
    arguments["callbacks"].append(OnStart(lambda run: run.model[1].train()))
    fit(trainer_of(arguments, "run"), 3)
    assert arguments["model"][1].num_batches_tracked == 6


def plain_loop(model, optimizer, epochs, after_epoch=lambda: None):
    for _ in range(epochs):
        for inputs, labels in tiny.loader():
            optimizer.zero_grad()
            cross_entropy(model(inputs), labels).backward()
            optimizer.step()
        after_epoch()


def test_layers_that_the_script_left_in_evaluation_mode_stay_so():
    model = tiny.network()
    oracle = tiny.network()
    for network in (model, oracle):
        network[1].eval()
        network[3].eval()
    trainer = tiny.trainer(model)
    for _ in trainer.fit_epochs(tiny.loader(), tiny.loader(), epochs=2):
        model.eval()
    plain_loop(oracle, tiny.sgd(oracle), 2)
    assert tiny.same(model, oracle)


def test_a_model_that_is_all_in_evaluation_mode_or_fresh_from_a_hub_is_trained():
    class Pretrained(nn.BatchNorm1d):
        from_pretrained = None

    for model in (tiny.network().eval(), nn.Sequential(tiny.linear(), Pretrained(3).eval())):
        tiny.trainer(model, run_dir=None).fit(tiny.loader(), epochs=1)
        assert model[1].num_batches_tracked == 3


def test_only_a_batchnorms_own_eval_outlasts_on_eval():
    for action, batches in ((lambda run: run.model[1].eval(), 3), (lambda run: run.model.eval(), 9)):
        trainer = tiny.trainer(tiny.network(), callbacks=[At(3, action, "on_eval")], run_dir=None)
        fit(trainer)
        assert trainer.model[1].num_batches_tracked == batches


def test_a_schedule_free_optimizer_is_scored_kept_and_left_as_in_a_plain_loop():
    oracle = tiny.linear()
    losses = []
    optimizer = schedulefree.AdamWScheduleFree(oracle.parameters(), 0.05)
    inputs, labels = tiny.points(12).tensors

    def validate():
        optimizer.eval()
        losses.append(cross_entropy(oracle(inputs), labels).item())
        optimizer.train()

    optimizer.train()
    plain_loop(oracle, optimizer, 3, validate)
    optimizer.eval()
    trainer = trainer_of(schedule_free(), "run")
    assert [row["val/loss"] for row in fit(trainer)] == pytest.approx(losses)
    torch.testing.assert_close(trainer.model.state_dict(), oracle.state_dict())
    for label in ("best", "last"):
        torch.testing.assert_close(treadle.load("run", tiny.linear(), weights=label).state_dict(), oracle.state_dict())


def test_a_rate_that_is_set_within_an_update_stays():
    arguments = scheduler_within_an_update()
    trainer_of(arguments, "run").fit(tiny.loader(), epochs=1)
    assert tiny.logged(key="lr") == pytest.approx([0.05, 0.05 / 2, 0.05 / 3])


def test_another_model_or_optimizer_cannot_be_assigned():
    trainer = tiny.trainer()
    with pytest.raises(SettingError, match="keeps its optimizer"):
        trainer.optimizer = tiny.sgd(trainer.model)
    with pytest.raises(SettingError, match="keeps its model"):
        trainer.model = tiny.linear()


def test_an_operation_without_an_exact_kernel_names_the_switch():
    def objective(model, batch):
        output = model(batch[0])
        return output.flatten().put(torch.tensor([0, 0]), torch.ones(2)).sum()

    with pytest.raises(SettingError, match=r"put_ has no deterministic kernel.*deterministic=False"):
        tiny.trainer(objective=objective).fit(tiny.loader(), epochs=1)
    assert tiny.trainer(objective=objective, deterministic=False).fit(tiny.loader(), epochs=1)
    assert not torch.are_deterministic_algorithms_enabled()
