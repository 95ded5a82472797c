"""The timeseries recipe: its networks and its command."""

import csv
import json
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import accuracy_score, average_precision_score, mean_squared_error, roc_auc_score
from support.scenes import train
from support.subjects import table, visits

from treadle._builtin_recipes.timeseries.dataset import collate
from treadle._builtin_recipes.timeseries.recipe import Timeseries
from treadle._builtin_recipes.timeseries.settings import TimeseriesSettings
from treadle._builtin_recipes.timeseries.simta import decayed_mean

MODELS = [["model=attention"], ["model=simta", "modalities={heart: [pulse]}"]]


def predictions(path):
    return list(csv.DictReader(Path(path).read_text().splitlines()))


@pytest.mark.parametrize("rate", [0.0, 0.03, 1.0, 50.0])
def test_the_running_mean_is_simtas_softmax_over_all_earlier_steps(rate):
    torch.manual_seed(0)
    vectors = torch.randn(2, 150, 3).double()
    times = torch.rand(2, 150).double().cumsum(1)
    is_step = torch.rand(2, 150) < 0.8
    rate = torch.tensor(rate, dtype=torch.float64, requires_grad=True)
    is_allowed = (torch.ones(150, 150).tril() > 0) & is_step[:, None]
    logits = (-rate * (times[:, :, None] - times[:, None])).masked_fill(~is_allowed, -1e99)
    expected = (logits.softmax(2) @ vectors)[is_step]
    actual = decayed_mean(vectors, times, is_step, rate)[is_step]
    assert torch.allclose(actual, expected, atol=1e-9)
    assert torch.allclose(*(torch.autograd.grad(output.square().sum(), rate)[0] for output in (actual, expected)))


@pytest.mark.parametrize("model", ["attention", "simta"])
def test_padding_and_company_change_no_answer(model):
    recipe = Timeseries(TimeseriesSettings(model=model, cutoff=9), None, print)
    subjects = recipe.read(Path(table(visits())))["train"]
    network = recipe.model().eval()
    series = [subjects[index] for index in range(len(subjects))]
    together = network(*collate(series)[:3])
    assert {len(sample.ages) for sample in series} >= {0, 1, 3}
    assert torch.allclose(torch.cat([network(*collate([sample])[:3]) for sample in series]), together, atol=1e-5)
    together.sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
def test_it_learns_and_scores_another_set_as_scikit_learn_does(run, refused, model):
    table(visits(100))
    rows = [
        [subject - 500, day, pulse + 6 * (subject % 5 == 0), *rest] for subject, day, pulse, *rest in visits(40, 500)
    ]
    table(rows, path="other/b.csv")
    out = run(*train("timeseries", "epochs=15", "lr=0.01", "validate_every=5", *model))
    scores = json.loads(run("evaluate", "run", "other", "--json"))
    table([row[:-1] for row in rows], "ID,Day,Pulse,Sugar,Sex", "new.csv")
    run("predict", "run", "new.csv", "--out", "new")
    predicted = predictions("new/predictions.csv")
    truth = [int(row["predicted_for"]) % 2 for row in predicted]
    shares = [float(row["p_1"]) for row in predicted]
    assert (scores["samples"], scores["auroc"] > 0.9, "boosted trees" in out) == (40, True, True)
    assert scores["auroc"] == pytest.approx(roc_auc_score(truth, shares))
    assert scores["auprc"] == pytest.approx(average_precision_score(truth, shares))
    assert scores["accuracy"] == accuracy_score(truth, [int(row["predicted"]) for row in predicted])
    evaluation = run("evaluate", "run", "--json")
    table(visits(101))
    assert (json.loads(evaluation)["samples"], run("evaluate", "run", "--json")) == (20, evaluation)
    assert "would overwrite" in refused("predict", "run", "new.csv", "--out", "other/b.csv")


@pytest.mark.slow
def test_regression_on_two_labels_with_gaps(run):
    rows = visits(100)
    last = {subject: pulse for subject, _, pulse, *_ in rows}
    table([row[:-1] for row in rows], "id,day,pulse,sugar,sex")
    table(
        [[subject, pulse * 10, -pulse if subject % 3 else ""] for subject, pulse in last.items()],
        "id,a,b",
        "data/y.csv",
    )
    run(*train("timeseries", "label=a,b", "epochs=20", "lr=0.01", "dropout=0", "validate_every=10"))
    scores, known = (
        json.loads(text) for text in (run("evaluate", "run", "--json"), Path("run/scores.json").read_text())
    )
    run("predict", "run", "data")
    held = json.loads(Path("run/run.json").read_text())["info"]["facts"]["held_out"]
    predicted = [
        row for row in predictions("run/predictions/predictions.csv") if held.get(row["predicted_for"]) == "test"
    ]
    expected = mean_squared_error(
        [last[int(row["predicted_for"])] * 10 for row in predicted], [float(row["a"]) for row in predicted]
    )
    assert scores["mse/a"] == pytest.approx(expected, rel=1e-4)
    assert scores["mse"] < 0.2 * known["trivial"]["mse"]


@pytest.mark.slow
def test_waves_learn_a_label_that_follows_the_clock(run):
    table([[subject, subject / 40, 70 + subject % 7, "", "f", np.sin(subject / 4)] for subject in range(400)])
    run(*train("timeseries", "waves=40", "epochs=6", "lr=0.01", "dropout=0", "validate_every=6"))
    scores = json.loads(Path("run/scores.json").read_text())
    assert scores["scores"]["mse"] < 0.2 * scores["trivial"]["mse"]


@pytest.mark.slow
def test_a_table_of_labels_stays_with_its_data_and_its_columns_never_become_inputs(run, refused):
    rows = [row[:-1] for row in visits()]
    table(rows, "id,day,pulse,sugar,sex")
    table([[subject, subject % 2, subject % 2 * 999] for subject in range(60)], "id,label,pulse", "labels.csv")
    run(*train("timeseries", "labels=labels.csv"))
    stored = json.loads(Path("run/scores.json").read_text())["scores"]
    numbers = {name: value for name, value in stored.items() if not isinstance(value, list)}
    assert json.loads(run("evaluate", "run", "--json")) == numbers
    table(visits(9, 100), path="other/a.csv")
    assert json.loads(run("evaluate", "run", "other", "--json"))["samples"] == 9
    assert "9 prediction(s)" in run("predict", "run", "other")
    table([*rows, *([subject, 99, 70, "", ""] for subject in range(60))], "id,day,pulse,sugar,sex")
    assert json.loads(run("evaluate", "run", "--json"))["samples"] == 12
    assert "was started with data set" in refused("resume", "run", "epochs=3", "extend=keep")
    table(visits(), "id,day,pulse,salt,sex,label", "other/a.csv")
    assert "has the variables" in refused(*train("timeseries", "init_from=run", data="other", out="next"))


@pytest.mark.slow
def test_three_classes_with_hostile_names(run):
    names = np.array(["<b>$\\x$", "=1+1", "_c"])
    table([[*row[:-1], names[row[0] % 3]] for row in visits()])
    run("check", "timeseries", "data")
    run(*train("timeseries"))
    run("predict", "run", "data", "--out", "a.csv")
    assert "auroc/=1+1" in json.loads(run("evaluate", "run", "--json"))
    assert {row["predicted"] for row in predictions("a.csv")} <= {"<b>$\\x$", "'=1+1", "_c"}
