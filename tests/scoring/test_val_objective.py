"""Validation by a function of its own, and metrics that are off for training."""

import pytest
import torch
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier
from support import tiny

import treadle
from treadle import metrics
from treadle.errors import SettingError


def nearest_neighbour_accuracy(embeddings, labels):
    distances = torch.cdist(embeddings, embeddings).fill_diagonal_(torch.inf)
    return (labels[distances.argmin(1)] == labels).double().mean()


def embed(model, batch):
    return treadle.Result(output=model(batch[0]), target=batch[1])


def test_a_probe_with_no_loss_scores_as_scikit_learn_does():
    probe = {"knn": metrics.Collected(nearest_neighbour_accuracy, higher_is_better=True)}
    trainer = tiny.trainer(val_objective=embed, metrics=probe, train_metrics=False, monitor="val/knn")
    row = trainer.fit(tiny.loader(), tiny.loader(30), epochs=1)[-1]
    inputs, labels = tiny.points(30).tensors
    expected = cross_val_score(KNeighborsClassifier(1), trainer.model(inputs).detach(), labels, cv=LeaveOneOut()).mean()
    assert row["val/knn"] == pytest.approx(expected)
    assert row.keys() == {"epoch", "step", "lr", "train/loss", "train/samples", "val/knn", "val/samples"}
    assert trainer.evaluate(tiny.loader(30)) == {"knn": row["val/knn"], "samples": 30}


def test_a_dict_is_scores_averaged_over_the_samples_and_is_never_summed():
    def validate(model, batch):
        return {"loss": batch[0].square().mean(), "label": batch[1].double().mean().item()}

    row = tiny.trainer(val_objective=validate).fit(tiny.loader(), tiny.loader(10), epochs=1)[-1]
    inputs, labels = tiny.points(10).tensors
    assert row["val/loss"] == pytest.approx(inputs.square().mean().item())
    assert row["val/label"] == pytest.approx(labels.double().mean().item())


def test_it_validates_a_run_that_has_its_own_update():
    def update(model, batch, optimizer):
        loss = model(batch[0]).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    trainer = tiny.trainer(
        update=update,
        val_objective=lambda model, batch: {"size": model(batch[0]).abs().mean()},
        monitor={"val/size": "min"},
    )
    assert (
        trainer.fit(tiny.loader(), tiny.loader(), epochs=1)[-1]["val/size"]
        == tiny.record()["best"]["val/size"]["value"]
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"val_objective": embed}, "gives no loss"),
        ({"train_metrics": False, "monitor": "train/accuracy"}, "no value called 'train/accuracy'"),
    ],
)
def test_monitoring_what_will_not_exist_is_refused_before_training(options, message):
    trainer = tiny.trainer(metrics={"accuracy": metrics.Accuracy()}, **options)
    with pytest.raises(SettingError, match=message):
        trainer.fit(tiny.loader(), tiny.loader(), epochs=1)
    assert trainer.step == 0


def test_a_resume_with_another_validation_is_refused():
    tiny.trainer().fit(tiny.loader(), tiny.loader(), epochs=1)
    with pytest.raises(SettingError, match="val_objective none"):
        tiny.trainer(val_objective=lambda model, batch: batch[0].sum()).fit(tiny.loader(), tiny.loader(), epochs=2)
