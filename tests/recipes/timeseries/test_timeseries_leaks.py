"""Nothing flatters a score of the timeseries recipe, and no identifier reaches its model."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.scenes import train
from support.series import read, series
from support.subjects import table, visits

from treadle._builtin_recipes.timeseries.recipe import Timeseries
from treadle.errors import DataError, SettingError

NOISE = "id,day,a,b,c,label"


def noise(count, copies=1, change=lambda rows, copy: rows, seed=0):
    """Random series with random labels. The id is the person's number times 10, plus that of the copy."""
    rng = np.random.default_rng(seed)
    all_rows = []
    for person in range(count):
        days = np.sort(rng.choice(40, 6, replace=False))
        rows = np.column_stack([days, rng.normal(50, 10, (6, 3)).round(2)])
        label = rng.integers(2)
        for copy in range(copies):
            all_rows += [[person * 10 + copy, *row, label] for row in change(rows, copy).round(3).tolist()]
    return all_rows


def names(subjects):
    return [subjects.sample_name(index) for index in range(len(subjects))]


def people(subjects):
    return {int(name) // 10 for name in names(subjects)}


def jittered(rows, copy):
    return rows + np.random.default_rng([copy, int(rows.sum())]).normal(0, 0.4, rows.shape) * [0, 1, 1, 1]


@pytest.mark.parametrize(
    "change",
    [
        pytest.param(lambda rows, copy: rows, id="exact"),
        pytest.param(lambda rows, copy: rows + np.array([7 * copy, 0, 0, 0]), id="shifted in time"),
        pytest.param(lambda rows, copy: rows.round(2 - copy), id="rounded"),
        pytest.param(lambda rows, copy: np.delete(rows, copy, 0), id="a row fewer"),
        pytest.param(jittered, id="jittered"),
    ],
)
def test_copies_stay_on_one_side_and_share_a_group(change):
    sets = read(table(noise(60, 3, change), NOISE))[1]
    assert sum(len(people(subjects)) for subjects in sets.values()) == 60
    test = sets["test"]
    assert len({test.sample_group(index) for index in range(len(test))}) == len(people(test))


def test_subjects_that_agree_by_chance_are_no_copies():
    rng = np.random.default_rng(0)
    scales = [[n, day, *rng.integers(1, 4, 3), n % 2] for n in range(500) for day in range(2)]
    single = [[n, 0, rng.integers(60, 90), "", "", n % 2] for n in range(500)]
    for rows in (noise(500), scales, single):
        recipe, sets, _ = read(table(rows, NOISE))
        assert len(recipe.facts["clusters"]) <= 5
        assert 100 <= len(sets["test"]) <= 104


@pytest.mark.slow
@pytest.mark.parametrize("copies", [1, 4])
def test_data_without_a_signal_scores_at_chance(run, copies):
    table(noise(160 // copies * 2, copies), NOISE)
    run(*train("timeseries", "epochs=8", "lr=0.02", "dropout=0", "batch_size=64", "test_share=0.4", "validate_every=8"))
    stored = json.loads(Path("run/scores.json").read_text())
    assert stored["scores"]["auroc_low"] < 0.5 < stored["scores"]["auroc_high"]
    assert 0.3 < stored["scores"]["auroc"] < 0.7


def test_in_a_given_split_the_training_copy_is_left_out_and_counted():
    rows = [[*row, "test" if row[0] % 10 else "train"] for row in noise(40, 2) if row[0] % 10 == 0 or row[0] < 80]
    recipe, sets, _ = read(table(rows, f"{NOISE},split"))
    assert (people(sets["test"]), people(sets["train"]) & people(sets["test"])) == (set(range(8)), set())
    assert any(text.startswith("8 train subjects are copies") for text in recipe._findings)


def test_the_stays_of_a_patient_stay_together_and_a_split_that_parts_them_is_refused():
    rows = [[row[0] // 30, *row] for row in noise(60)]
    sets = read(table(rows, "patient_id,stay_id,day,a,b,c,label"), subject="stay_id")[1]
    assert sum(len({int(name) // 30 for name in names(subjects)}) for subjects in sets.values()) == 20
    table([[*row, "train" if row[1] % 30 else "test"] for row in rows], "patient_id,stay_id,day,a,b,c,label,split")
    with pytest.raises(DataError, match="shared_groups=true"):
        read(subject="stay_id")
    assert len(read(subject="stay_id", shared_groups=True)[1]["test"]) == 20


@pytest.mark.parametrize("heading", ["animal_id", "Patient No", "mouse", "Donor", "MRN", "video_id"])
@pytest.mark.parametrize("by_file", [False, True])
def test_the_sessions_of_an_individual_stay_together_under_any_usual_heading(heading, by_file):
    rows = [[row[0], "" if n % 6 else f"M{row[0] // 30}", *row[1:]] for n, row in enumerate(noise(60))]
    if by_file:
        table({(row[0], row[-1]) for row in rows}, "id,label", "data/labels.csv")
        for first in range(0, len(rows), 6):
            table([row[1:-1] for row in rows[first : first + 6]], f"{heading},day,a,b,c", f"data/{rows[first][0]}.csv")
    else:
        table(rows, f"id,{heading},day,a,b,c,label")
    recipe, sets, _ = read()
    assert sum(len({int(name) // 30 for name in names(subjects)}) for subjects in sets.values()) == 20
    assert (sum(map(len, sets.values())), list(recipe.facts["variables"])) == (60, ["a", "b", "c"])


@pytest.mark.parametrize("heading", ["Patient No", "animal"])
def test_an_individual_is_the_subject_where_the_id_is_absent_or_numbers_the_rows(heading):
    clean = series(table(noise(30), NOISE))
    assert series(table(noise(30), f"{heading},day,a,b,c,label")) == clean
    table([[number, *row] for number, row in enumerate(noise(30))], f"ID,{heading},day,a,b,c,label")
    assert series() == clean
    assert len(read()[0].unlabelled([Path("data")])) == 30


@pytest.mark.parametrize(("group", "column"), [("auto", "site"), ("AUTO", "site"), ("none", None), (None, None)])
def test_group_finds_its_column_unless_it_is_none(group, column):
    recipe = read(table([[*row, f"s{row[0] // 30}"] for row in noise(60)], f"{NOISE},site"), group=group)[0]
    assert recipe.facts["group"] == column


def test_a_studys_arms_stay_a_variable():
    recipe = read(table([[*row, "ab"[row[0] // 10 % 2]] for row in noise(30)], f"{NOISE},group"))[0]
    assert (recipe.facts["group"], "group" in recipe.facts["variables"]) == (None, True)


def scored(recipe, data):
    """The names of the subjects that `evaluate` would score, and its findings."""
    messages = []
    subjects = Timeseries(recipe.settings, recipe.facts, messages.append).read_to_score(str(data), None)[1]
    return names(subjects), "\n".join(messages)


def test_training_subjects_are_never_scored():
    rows = noise(60)
    recipe, sets, _ = read(table(rows, NOISE))
    rounded = [[*row[:2], *np.round(row[2:5], 1), row[5]] for row in rows]
    assert scored(recipe, table(rounded, NOISE, "rounded.csv"))[0] == names(sets["test"])
    renamed_scores, messages = scored(recipe, table([[f"P{row[0]}", *row[1:]] for row in rows], NOISE, "renamed.csv"))
    assert {name[1:] for name in renamed_scores} == {*names(sets["val"]), *names(sets["test"])}
    assert f"{len(sets['train'])} of the subjects to score were trained on" in messages
    assert len(scored(recipe, table(noise(60, seed=1), NOISE, "namesakes.csv"))[0]) == 60


def test_a_run_from_anothers_weights_keeps_its_splits(run):
    table(noise(40), NOISE)
    run(*train("timeseries", "epochs=1"))
    earlier = json.loads(Path("run/run.json").read_text())["info"]["facts"]["held_out"]
    held = read(table(noise(60), NOISE), init_from="run", seed=5)[0].facts["held_out"]
    assert {name: split for name, split in held.items() if int(name) < 400} == earlier


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (lambda row: ["home", "morgue"][row[5]], "all but gives the label"),
        (lambda row: row[0] if row[5] else "", "all but gives the label by whether it is there"),
        (lambda row: ["abc", "xyz"][row[5]][row[0] % 3] * 2 + "t", "all but gives the label"),
    ],
)
def test_text_or_presence_that_gives_the_label_is_refused(column, message):
    table([[*row, column(row)] for row in visits()], "id,day,pulse,sugar,sex,label,ward")
    with pytest.raises(DataError, match=f"ward {message}"):
        read()
    assert "ward" in read(inputs="ward,pulse")[0].facts["variables"]
    assert "ward" not in read(exclude="ward")[0].facts["variables"]


def test_a_last_value_that_tells_the_label_is_a_finding():
    rows = [[*row, 5 * row[5] if number % 6 == 5 else row[2] * 9] for number, row in enumerate(noise(60))]
    findings = read(table(rows, f"{NOISE},late"))[0]._findings
    assert any("late tells much of the label by itself: AUROC 1.00" in text for text in findings)


def test_a_number_that_gives_a_regressions_label_is_refused():
    table([[*row[:-1], np.exp(row[0] / 9), row[0]] for row in visits()], "id,day,pulse,sugar,sex,label,dose")
    with pytest.raises(DataError, match=r"dose all but gives the label: correlation 1\.00"):
        read()


@pytest.mark.parametrize(
    ("heading", "form"),
    [
        ("name", "Person x{}x"),
        ("who", "Person x{}x"),
        ("contact", "x{}x@example.org"),
        ("SSN", "77{:04}"),
        ("file", "8800{:04}"),
        ("ticket", "50{:03}7"),
        ("born", "19{:02}-01-05"),
    ],
)
def test_identifiers_are_no_inputs_and_no_metadata(heading, form):
    table([[*row, form.format(row[0])] for row in visits()], f"id,day,pulse,sugar,sex,label,{heading}")
    recipe = read()[0]
    assert list(recipe.facts["variables"]) == ["pulse", "sex", "sugar"]
    assert f"Not used, since they are identifiers, dates or free text: {heading}." in recipe._findings
    assert form.format(7) not in json.dumps(recipe.export_spec().preprocessing)


def test_names_cannot_be_made_inputs_and_rare_levels_are_not_kept():
    header = "id,day,pulse,sugar,sex,label,who"
    table([[*row, f"Person x{row[0]}x"] for row in visits()], header)
    with pytest.raises(SettingError, match="who tells who a subject is"):
        read(inputs="+who")
    table([[*row, "self" if row[0] > 5 else f"Person x{row[0]}x"] for row in visits()], header)
    assert read()[0].facts["variables"]["who"]["levels"] == ["self"]


def test_the_name_of_a_person_with_several_stays_is_no_input():
    recipe = read(table([[*row, f"Person x{row[0] // 60}x"] for row in noise(240)], f"{NOISE},who"))[0]
    assert list(recipe.facts["variables"]) == ["a", "b", "c"]


def test_data_that_lacks_most_variables_is_refused(run, refused):
    table(visits(40))
    run(*train("timeseries", "epochs=1"))
    table([row[:3] for row in visits(5, 100)], "id,day,pulse", "one.csv")
    assert "lacks 2 of the run's 3 variables: sex, sugar" in refused("predict", "run", "one.csv", "--out", "a.csv")
    assert "5 prediction(s)" in run("predict", "run", "one.csv", "sparse=true", "--out", "a.csv")
    table([row[:4] for row in visits(5, 100)], "id,day,pulse,sugar", "two.csv")
    assert "count as missing: sex" in run("predict", "run", "two.csv", "--out", "b.csv")


@pytest.mark.slow
def test_evaluate_leaves_out_the_subjects_that_the_run_in_init_from_was_trained_on(run):
    table(visits(40), path="first/visits.csv")
    table(visits(40, first=100), path="second/visits.csv")
    run(*train("timeseries", "inputs=+pulse", data="first", out="parent"))
    run(*train("timeseries", "inputs=+pulse", "init_from=parent", data="second"))
    held_out = json.loads(Path("parent/run.json").read_text())["info"]["facts"]["held_out"]
    assert json.loads(run("evaluate", "run", "first", "--json"))["samples"] == len(held_out) < 20
