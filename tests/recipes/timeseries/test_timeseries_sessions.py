"""Sessions and other parallel series are never averaged in silence, and true repeats are."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.scenes import train
from support.series import read, series
from support.subjects import table

from treadle._builtin_recipes.timeseries.recipe import Timeseries
from treadle.errors import DataError, SettingError


def sessions(times=lambda rng: range(5), num_subjects=24):
    """Rows of subject, session, time, value and label."""
    rng = np.random.default_rng(0)
    return [
        [subject, session, time, round(rng.normal(50, 10), 2), subject % 2]
        for subject in range(num_subjects)
        for session in (1, 2)
        for time in times(rng)
    ]


def irregular(rng):
    return rng.uniform(0, 60, 5).round(3)


@pytest.mark.parametrize("heading", ["session", "Visit No", "trial_id", "stay_id", "Sitzung", "eye", "patient"])
@pytest.mark.parametrize("is_long", [False, True])
def test_series_that_share_a_clock_are_refused_and_both_remedies_work(heading, is_long):
    if is_long:
        table([[*row[:3], "x", *row[3:]] for row in sessions()], f"subject,{heading},time,variable,value,label")
    else:
        table(sessions(), f"subject,{heading},time,value,label")
    with pytest.raises(DataError, match=rf"subject='subject\+{heading}'.* exclude='{heading}'"):
        read()
    assert len(series(subject=f"subject+{heading}")) == 48
    recipe, datasets, _ = read(exclude=heading)
    assert sum(map(len, datasets.values())) == 24
    assert f"series of each {heading} are merged" in recipe._findings[0]


def test_sessions_are_refused_without_equal_times_and_before_their_labels_disagree():
    table([[*row[:4], row[1] % 2] for row in sessions(irregular)], "id,session,time,value,label")
    with pytest.raises(DataError, match="time starts anew with each session"):
        read()


def test_one_readmission_among_many_subjects_is_refused():
    table([row for row in sessions(irregular) if row[1] == 1 or row[0] == 7], "id,stay,time,value,label")
    with pytest.raises(DataError, match="each stay"):
        read()


def test_two_columns_that_tell_series_apart_together():
    rows = [[row[0], side, *row[1:3], row[3] + len(side), row[4]] for row in sessions() for side in ("left", "right")]
    table(rows, "id,side,lead,time,value,label")
    with pytest.raises(DataError, match="each side"):
        read()
    with pytest.raises(DataError, match=r"subject='id\+side\+lead'"):
        read(subject="id+side")
    assert len(series(subject="id+side+lead")) == 96


@pytest.mark.parametrize(("path", "cause"), [("data/{}.csv", "several files"), ("data/leg={}/0.csv", "each leg")])
def test_sessions_in_files_or_folders_are_refused(path, cause):
    for session in (1, 2):
        table([[row[0], *row[2:]] for row in sessions() if row[1] == session], "id,time,x,label", path.format(session))
    with pytest.raises(DataError, match=cause):
        read()


def test_joined_subjects_are_read_as_ids_of_their_own_and_share_a_split_and_a_row_of_labels():
    rows = sessions(irregular)
    table([[f"{row[0]}/{row[1]}", row[0], *row[2:]] for row in rows], "id,owner,time,value,label", "clean.csv")
    table([row[:4] for row in rows], "id,session,time,value")
    table([[subject, subject % 2] for subject in range(24)], "id,label", "data/labels.csv")
    joined = series(subject="id+session")
    assert joined == series("clean.csv", group="owner")
    assert len({(split, name.split("/")[0]) for split, name in joined}) == 24
    table([[f"{subject:03d}", subject % 2] for subject in range(24)], "id,label", "data/labels.csv")
    assert {name for _, name in series(subject="id+session")} == {name for _, name in joined}
    with pytest.raises(SettingError, match="names sesion, which is no column"):
        read(subject="id+sesion")
    table([*(row[:4] for row in rows), [3, "", 1, 1]], "id,session,time,value")
    with pytest.raises(DataError, match="line 242: the row names no session"):
        read(subject="id+session")


def test_a_trained_run_refuses_sessions_in_other_data():
    recipe = read(table([[row[0], *row[2:]] for row in sessions() if row[1] == 1], "id,time,value,label"))[0]
    stored = Timeseries(recipe.settings, recipe.facts, print)
    table(sessions(num_subjects=1), "id,session,time,value,label", "new.csv")
    with pytest.raises(DataError, match="give each session its own id in id"):
        stored.unlabelled([Path("new.csv")])


def test_sessions_on_a_running_clock_are_one_series():
    rows = [[subject, session, time + 4 * session, *rest] for subject, session, time, *rest in sessions()]
    assert len(series(table(rows, "id,session,time,value,label"))) == 24


@pytest.mark.parametrize(
    ("heading", "cell"),
    [
        ("sample_id", lambda number, row: f"S{number}"),
        ("flag", lambda number, row: "high" if row[3] > 50 else "low"),
        ("nurse", lambda number, row: "abc"[int(row[3] * 100) % 3]),
        ("replicate", lambda number, row: row[1]),
    ],
)
def test_true_repeats_are_averaged(heading, cell):
    rows = sessions(num_subjects=60)
    clean = series(table([[row[0], row[2], "x", *row[3:]] for row in rows], "id,time,variable,value,label"))
    remarked = [[row[0], row[2], "x", *row[3:], cell(number, row)] for number, row in enumerate(rows)]
    assert series(table(remarked, f"id,time,variable,value,label,{heading}")) == clean


def test_occasional_repeats_may_be_numbered():
    rows = [row for row in sessions(num_subjects=100) if row[1] == 1 or row[2] == 3]
    assert len(series(table(rows, "id,draw,time,value,label"))) == 100


def test_coarse_measurements_that_are_repeated_are_no_sessions():
    rows = [[row[0], *row[2:4], int(row[3] * 100) % 2, int(row[3]) // 5, row[4]] for row in sessions(num_subjects=99)]
    assert len(series(table(rows, "id,time,a,b,c,label"))) == 99


def test_rows_that_fill_different_columns_or_repeat_their_values_are_one_series():
    rows = [[*row[:3], *((row[3], "") if row[1] == 1 else ("", row[3])), row[4]] for row in sessions()]
    assert len(series(table(rows, "id,device,time,a,b,label"))) == 24
    for export in ("a", "b"):
        table([[row[0], *row[2:]] for row in sessions() if row[1] == 1], "id,time,x,label", f"twice/{export}.csv")
    assert len(series("twice")) == 24


@pytest.mark.slow
def test_the_command_trains_scores_and_predicts_for_each_session(run, refused):
    table([[*row[:4], row[1] % 2] for row in sessions()], "id,session,time,value,label")
    assert "give subject='id+session'" in refused(*train("timeseries"))
    assert "Subjects with the same id stay in one split" in run(*train("timeseries", "subject=id+session"))
    stored = json.loads(Path("run/scores.json").read_text())["scores"]
    numbers = {name: value for name, value in stored.items() if not isinstance(value, list)}  # --json has no tables
    assert json.loads(run("evaluate", "run", "--json")) == numbers
    table([row[:4] for row in sessions(num_subjects=1)], "id,session,time,value", "new.csv")
    run("predict", "run", "new.csv", "--out", "out.csv")
    assert [line.split(",")[0] for line in Path("out.csv").read_text().splitlines()] == ["predicted_for", "0/1", "0/2"]
