"""Callbacks: early stopping, layer freezing, the order of the hooks, and what is refused."""

import math
from pathlib import Path

import pytest
import torch
from support import tiny
from support.tiny import At

from treadle import Result, callbacks, metrics
from treadle.errors import SettingError


def epochs_run(values, *stoppers, **options):
    return len(
        tiny.scripted(values, callbacks=stoppers, run_dir=None).fit(
            tiny.loader(4), tiny.loader(), epochs=len(values), **options
        )
    )


def test_early_stopping_counts_validations_and_wants_more_than_min_delta():
    stopper = callbacks.EarlyStop("val/score", 2)
    assert epochs_run([5, 4, 6, 6, math.nan, 9], stopper) == 5
    assert epochs_run([1, 2, 3, 4], stopper) == 4
    assert epochs_run([1, 2, 1, 1, 1, 1, 1, 1], stopper, validate_every="2epochs") == 6
    assert epochs_run([1, 1.1, 1.2, 9], callbacks.EarlyStop("val/score", 2, min_delta=0.5)) == 3


@pytest.mark.parametrize(("values", "epochs"), [([0, 0.4, 1, 1], 2), ([0, 0.5, 0, 0], 4), ([1, math.nan, 1], 2)])
def test_a_limit_is_judged_once_at_its_epoch(values, epochs):
    assert epochs_run(values, callbacks.StopIfWorse("val/score", than=0.5, epoch=2)) == epochs


def test_early_stopping_shows_the_best_value_as_it_was_measured():
    stopper = callbacks.EarlyStop()
    history = tiny.trainer(callbacks=[stopper]).fit(tiny.loader(), tiny.loader(), epochs=2)
    assert -stopper.best == min(row["val/loss"] for row in history)  # as stored runs have it


@pytest.mark.parametrize(
    ("class_name", "name"),
    [("Freeze", "epochs"), ("Freeze", "steps"), ("KeepWeights", "every"), ("KeepWeights", "last"), ("Profile", "skip")],
)
@pytest.mark.parametrize("count", [1.5, -1])
def test_a_count_that_would_never_come_is_refused(class_name, name, count):
    with pytest.raises(SettingError, match=f"{name}={count} must be a whole number"):
        getattr(callbacks, class_name)(**{name: count})


def test_each_monitored_value_has_its_own_best_and_undefined_is_never_it():
    run = tiny.scripted([math.nan, 3, 3, math.nan], monitor=["val/score", "val/loss"])
    seen = [tiny.weights(run.model) for _ in run.fit_epochs(tiny.loader(), tiny.loader(), epochs=4)]
    for label, epoch in [("best", 3), ("best:val/score", 3), ("best:val/loss", 4)]:  # of a tie, the lower loss
        run.load(label)
        assert tiny.same(run.model, seen[epoch - 1])


def test_every_nth_epoch_and_the_last_ones_are_kept():
    run = tiny.trainer(callbacks=[callbacks.KeepWeights(every=3, last=2)])
    rows = run.fit_epochs(tiny.loader(), tiny.loader(), epochs=8, validate_every=2)
    seen = {row["epoch"]: tiny.weights(run.model) for row in rows}
    for epoch in range(1, 9):
        if epoch in (3, 6, 7, 8):
            run.load(f"epoch-{epoch}")
            assert tiny.same(run.model, seen[epoch])
        else:
            with pytest.raises(SettingError, match="has no weights called"):
                run.load(f"epoch-{epoch}")


def moved_each_epoch(*freezes):
    run = tiny.trainer(tiny.network(), lambda model: torch.optim.AdamW(model.parameters()), callbacks=freezes)
    before = tiny.weights(run.model)
    moved = []
    for _ in run.fit_epochs(tiny.loader(), tiny.loader(), epochs=3):
        moved.append(
            {name[0] for name, value in run.model.state_dict().items() if not torch.equal(value, before[name])}
        )
        before = tiny.weights(run.model)
        run.model.eval()
    assert all(parameter.requires_grad for parameter in run.model.parameters())
    return ["".join(sorted(names)) for names in moved]


@pytest.mark.parametrize(
    ("freezes", "moved"),
    [
        ([callbacks.Freeze("0", "1", epochs=1)], ["4", "014", "014"]),
        ([callbacks.Freeze(batchnorm_only=True, steps=6)], ["04", "04", "014"]),
        (
            [callbacks.Freeze("[01]", epochs=2), callbacks.Freeze("1", epochs=1), callbacks.Freeze("0.*")],
            ["4", "4", "14"],
        ),
    ],
)
def test_frozen_parts_stay_still_until_their_time(freezes, moved):
    assert moved_each_epoch(*freezes) == moved


def test_hooks_come_in_order_and_may_ask_for_a_save_or_a_stop():
    class Spy(callbacks.Callback):
        pass

    calls = []
    for hook in ("on_start", "on_batch", "on_gradients", "on_step", "on_eval", "on_end"):
        setattr(Spy, hook, lambda self, trainer, *scores, hook=hook: calls.append(f"{hook[3:]} {trainer.step}"))
    asks = [At(1, lambda run: run.save()), At(2, lambda run: run.stop("enough"))]
    history = tiny.trainer(callbacks=[Spy(), *asks]).fit(tiny.loader(), tiny.loader(), epochs=2)
    assert ", ".join(calls) == "start 0, batch 0, gradients 0, step 1, batch 1, gradients 1, step 2, eval 2, end 2"
    assert (len(history), history[0]["train/samples"], tiny.record()["reason"]) == (1, 8, "enough")
    assert [path.name[-1] for path in tiny.checkpoints("run")] == ["1", "2"]


def with_terms(model, batch):
    output = model(batch[0])
    return Result({"size": output.square().mean()}, output, batch[1], logs={"spread": output.std()})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"monitor": "val/acuracy"}, "Did you mean 'val/accuracy'.*train/loss.*val/size, val/spread"),
        ({"callbacks": [callbacks.EarlyStop("val_loss")]}, "Did you mean 'val/loss'"),
        ({"monitor": "val/spread"}, "cannot tell whether a higher val/spread is better"),
        ({"callbacks": [callbacks.Freeze("wieght")]}, "no part called 'wieght'"),
        ({"callbacks": [type("Own", (callbacks.Callback,), {"on_epoch_end": print})()]}, "would never be called"),
        ({"callbacks": [print]}, "no callback"),
    ],
)
def test_a_misspelt_name_is_refused_before_the_first_step(options, message):
    with pytest.raises(SettingError, match=message):
        tiny.trainer(objective=with_terms, metrics={"accuracy": metrics.Accuracy()}, **options).fit(
            tiny.loader(), tiny.loader(), epochs=1
        )
    assert all(path.name == "step-0000000000" for path in tiny.checkpoints("run"))
    assert len(tiny.trainer(objective=with_terms).fit(tiny.loader(), tiny.loader(), epochs=1)) == 1


@pytest.mark.parametrize(("monitor", "pick"), [("val/size", min), ({"val/spread": "max"}, max)])
def test_terms_and_logs_can_be_monitored(monitor, pick):
    history = tiny.trainer(objective=with_terms, monitor=monitor).fit(tiny.loader(), tiny.loader(), epochs=3)
    ((name, best),) = tiny.record()["best"].items()
    assert best["value"] == pick(row[name] for row in history)


def test_pictures_are_cut_back_at_a_resume_and_a_wrong_one_is_refused():
    def fit(*steps, name="look", image=torch.zeros(4, 6, 3, dtype=torch.uint8), crash=None):  # noqa: B008
        hooks = [At(step, lambda trainer: trainer.add_picture(name, image)) for step in steps]
        tiny.trainer(callbacks=[*hooks, At(crash, lambda _: 1 / 0)], checkpoint_every=4).fit(tiny.loader(), epochs=3)

    with pytest.raises(SettingError, match=r"cannot be called '\.\./x'"):
        fit(1, 2, name="../x")
    with pytest.raises(SettingError, match=r"float32 of shape \(2, 4, 6\)"):
        fit(1, 2, image=torch.zeros(2, 4, 6))
    with pytest.raises(ZeroDivisionError):
        fit(4, 5, crash=6)
    fit(4, 8)
    assert sorted(path.stem[-1] for path in Path("run/pictures/look").iterdir()) == ["4", "8"]


@pytest.mark.slow
def test_mlflows_file_store_gets_a_score_beside_those_of_its_classes(monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow = pytest.importorskip("mlflow")
    store = Path("store").resolve().as_uri()
    options = {"metrics": {"f1": metrics.F1(["a/b", "..", "c"])}, "info": {"..x+": 1, "..x#": 2}}
    run = tiny.trainer(callbacks=[callbacks.MLflow(tracking_uri=store)], **options)
    (row,) = run.fit(tiny.loader(), epochs=1)
    client = mlflow.MlflowClient(store)
    (logged_run,) = client.search_runs([client.get_experiment_by_name("treadle").experiment_id])
    assert [logged_run.data.metrics[f"train/f1{suffix}"] for suffix in ("", ".a.b")] == [
        row["train/f1"],
        row["train/f1/a/b"],
    ]
