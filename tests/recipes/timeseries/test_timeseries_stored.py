"""What a stored timeseries run says of the data that it scores, and what a run of format 1 knows."""

import json
import shutil
from pathlib import Path

import pytest
from support import paths
from support.series import read
from support.subjects import table, visits

from treadle._builtin_recipes.timeseries.recipe import Timeseries
from treadle._builtin_recipes.timeseries.settings import TimeseriesSettings
from treadle._recipes.core.job import Job
from treadle._run.metadata import read_metadata

HEADER = "id,day,pulse,sugar,sex,label,late"


def with_leak(rows, strength):
    """Return the rows with a pulse that tells nothing, and a last column that tells the label by `strength`."""
    return [[*row[:2], row[2] % 3, *row[3:], round(row[2] % 1 + strength * row[5], 2)] for row in rows]


def findings(recipe, data):
    """What `evaluate` shows beside the score."""
    job = Job(Timeseries, recipe.settings, {**recipe.facts, "findings": recipe._findings}, print)
    job.read_to_score(str(data), None)
    return job.facts.get("findings", [])


def test_findings_are_those_of_the_data_that_is_scored():
    rows = with_leak(visits(61), 5)
    unlabelled = [[*row[:5], "" if row[0] == 60 else row[5], row[6]] for row in rows]
    recipe = read(table(unlabelled, HEADER), inputs="+late")[0]
    no_label, leak = recipe._findings
    assert "1 subject(s) have no label" in no_label
    assert "late all but gives the label" in leak

    assert findings(recipe, "data") == [no_label, leak]
    assert findings(recipe, table(rows, HEADER, "labelled.csv")) == [leak]
    assert findings(recipe, table(with_leak(visits(60, 100), 0), HEADER, "fair.csv")) == []
    assert findings(recipe, table(with_leak(visits(60, 100), 5), HEADER, "leaky.csv")) == [leak]
    [lacking] = findings(recipe, table([row[:-1] for row in with_leak(visits(60, 100), 0)], path="without.csv"))
    assert "count as missing: late" in lacking


@pytest.fixture
def format_1():
    """The recipe of the stored run, which is copied into the working folder with its data."""
    shutil.copytree(paths.STORED / "format-1/timeseries", ".", dirs_exist_ok=True)
    info = read_metadata(Path("run"))["info"]
    return Timeseries(TimeseriesSettings(**info["settings"]), info["facts"], print)


def test_a_run_of_format_1_has_every_fact_of_a_new_run(format_1):
    facts = read(inputs="+pulse")[0].facts
    assert format_1.facts.keys() == facts.keys()
    for key in ("rules", "columns", "manifest", "coverage"):
        assert format_1.facts[key].keys() == facts[key].keys()


def test_a_run_from_the_weights_of_format_1_holds_out_no_subject_that_they_were_trained_on(format_1):
    recipe, datasets, _ = read(init_from="run", seed=5, inputs="+pulse")
    assert recipe.facts["held_out"] == format_1.facts["held_out"]
    assert len(recipe.read_to_score(Path("data"), None).dataset) == len(datasets["test"])


def test_a_run_of_format_1_reads_sessions_as_it_was_trained_to(format_1):
    rows = [[*row[:2], row[2] + session, *row[3:], session] for row in visits(9, 100) for session in (1, 2)]
    assert len(format_1.unlabelled([table(rows, "id,day,pulse,sugar,sex,label,session", "new.csv")])) == 9


def test_a_run_of_format_1_exports_no_names(format_1):
    format_1.facts["variables"]["sex"]["name"] = "surname"
    assert json.dumps(format_1.export_spec().preprocessing).count("withheld") == 2
