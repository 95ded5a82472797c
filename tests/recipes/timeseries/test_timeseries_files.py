"""Tables as people save them give the clean file's series."""

import re
import unicodedata
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch
from pyarrow import parquet
from support.paths import EXAMPLES, SHARED_DATA
from support.scenes import needs_shared
from support.series import read, series
from support.subjects import table, visits

from treadle._commands import config
from treadle.errors import DataError, SettingError


def dated(form):
    return [[subject, (date(2024, 1, 20) + timedelta(day)).strftime(form), *rest] for subject, day, *rest in visits(24)]


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: re.sub(r"\b1(\d\d\d)\.", r"1 \1.", text).replace(",", "\t"),
        lambda text: re.sub(r"\b1(\d\d\d\.\d+)", r'"1,\1"', text),
        lambda text: re.sub(r"\b1(\d\d\d),", r"1.\1,", text.replace(",", ";").replace(".", ",")),
        lambda text: "\ufeff" + text.upper(),
        lambda text: "Clinic export\nmade on,Monday\n,,,,,\n" + text.replace("\n", "\n\n,,,,,\n"),
        lambda text: text.replace("\n", "\r\r\n"),
        lambda text: text.replace(",,", ",NA,", 3).replace(",,", ",None,", 3).replace(",,", ", #N/A ,"),
        lambda text: "," + "".join(f"{line}\n{n}," for n, line in enumerate(text.splitlines())).rpartition("\n")[0],
        lambda text: re.sub(r"(?m)^(\d+),(.*)$", r"\1.0,\2.0,", text),
        lambda text: "\n".join([text.splitlines()[0], *text.splitlines()[:0:-1], text.splitlines()[0]]),
    ],
)
def test_a_wide_table_in_any_dress(change):
    clean = series(path := table(visits(24)))
    path.write_bytes(change(path.read_text()).encode())
    assert series() == clean


@pytest.mark.slow
@pytest.mark.parametrize(
    "form",
    [
        *("%d.%m.%Y", "%m/%d/%Y", "%d/%m/%y 00:00", "%d %b %Y", "%Y/%m/%d", "%Y-%m-%dT02:00+02:00", "%d-%b-%y"),
        *("%d. %m. %Y", "%d %m %Y", "%a %d/%m/%Y", "%m/%d/%Y (%a)", "08:00 %d/%m/%Y", "%d.%m.%y", "%Y. %m. %d."),
    ],
)
def test_dates_in_any_spelling(form):
    clean = series(table(dated("%Y-%m-%d")))
    assert series(table(dated(form))) == clean
    assert all(parts[0][-1] == 0 for parts in clean.values())


@pytest.mark.parametrize(
    ("form", "order"),
    [("%y-%m-%d", "ymd"), ("%y/%m/%d", "ymd"), ("%y.%m.%d", "ymd"), ("%d-%m-%y", "dmy"), ("%y%m%d", "ymd")],
)
def test_a_short_year_that_may_be_first_or_last_is_asked_about(form, order):
    clean = series(table(dated("%Y-%m-%d")))
    table(dated(form), "id,date,pulse,sugar,sex,label")
    with pytest.raises(DataError, match=f"Give .*date_order={order}"):
        read()
    assert series(date_order=order) == clean


def test_weekdays_tell_the_order_and_two_orders_in_a_column_are_refused():
    def early(form):
        return [[n, date(2024, 2, day).strftime(form), n + day, 5, "f", n % 2] for n in range(9) for day in (1, 3, 9)]

    assert series(table(early("%a %m/%d/%Y"))) == series(table(early("%Y-%m-%d")))
    with pytest.raises(DataError, match="date_order=dmy or date_order=mdy"):
        read(table(early("08:00 %d/%m/%Y")))
    with pytest.raises(DataError, match="Write all dates in one order"):
        read(table([*dated("%a %d/%m/%Y"), [0, "Wed 01/31/2024", 70, 900, "f", 0]]))


@pytest.mark.parametrize("clock", ["1899-12-31 {}:30:00", "1899-12-31T{}:30:00Z", "2025-06-01 {}:30", "{date} {}:30"])
def test_a_time_of_day_on_a_placeholder_date_is_joined_with_the_date(clock):
    header = "id,date,time,pulse,sugar,sex,label"

    def rows(form):
        return [[*row[:2], form.format(10 + n % 9, date=row[1]), *row[2:]] for n, row in enumerate(dated("%Y-%m-%d"))]

    assert series(table(rows(clock), header)) == series(table(rows("{}:30"), header))


def test_numbers_under_the_heading_date_are_dates():
    clean = series(table(dated("%Y-%m-%d")))
    header = "id,date,pulse,sugar,sex,label"
    assert series(table(dated("%Y%m%d"), header)) == series(table(dated("%d%m%Y"), header)) == clean
    assert series(table([[subject, 45311 + day, *rest] for subject, day, *rest in visits(24)], header)) == clean


def test_long_tables_files_per_subject_and_parquet_give_the_same():
    rows = visits(24)
    labels = [[subject, subject % 2, 99] for subject in range(24)]
    clean = series(table(rows))
    names = ["pulse", "sugar", "sex"]
    long = [
        [subject, day, name, value]
        for subject, day, *values, _ in rows
        for name, value in zip(names, values, strict=True)
    ]
    table(long, "Patient ID,Time,Variable,Value", "long/rows.csv")
    for folder in ("long", "each"):
        table(labels, "RecordID,Outcome,Bill", f"{folder}/labels.txt")
    for subject in range(24):
        subject_rows = [[f"{day:02d}:00", name, value] for other, day, name, value in long if other == subject]
        table([["00:00", "RecordID", subject], *subject_rows], "Time,Parameter,Value", f"each/set/{subject}.txt")
    columns = zip(["id", "day", *names, "label"], zip(*rows, strict=True), strict=True)
    parquet.write_table(
        pa.table({name: [None if v == "" else v for v in column] for name, column in columns}), "a.parquet"
    )
    assert series("long") == series("each") == series("a.parquet") == clean
    assert "Not used, unless inputs names them: Bill" in read("long")[2]
    assert list(read("long", inputs=["bill", "pulse"])[0].facts["variables"]) == ["bill", "pulse"]


@pytest.mark.parametrize(
    ("rows", "message", "answer"),
    [
        (
            [[n, 1, '"1,234"', 5, "f", n % 2] for n in range(9)],
            r"line 2, column pulse: '1,234' has a decimal",
            {"decimal": "comma"},
        ),
        (
            [[n, "01/02/2024", 1, 5, "f", n % 2] for n in range(9)],
            r"line 2, column day: .* date_order=dmy",
            {"date_order": "dmy"},
        ),
        (
            [[n, 1, "<5" if n == 3 else n, 5, "f", n % 2] for n in range(9)],
            r"line 5, column pulse: '<5' is no number",
            {"missing": "<5"},
        ),
        ([[n, "soon" if n == 3 else 1, 1, 5, "f", n % 2] for n in range(9)], r"line 5, column day: 'soon'", None),
        (
            [[1, 1, 1, 5, "f", 0], [1, 2, 1, 5, "f", 1]],
            r"line 3: this subject's label is '1', but '0' in .*line 2",
            None,
        ),
        ([[1, 1, 1, 5, 5, "f", 0]], r"line 2: it has 7 cells, and the header 6", None),
        ([["", 1, 1, 5, "f", 0]], r"line 2: the row names no subject", None),
        ([], "holds no rows with a subject and a time", None),
    ],
)
def test_what_is_ambiguous_or_broken_is_named_and_the_advice_works(rows, message, answer):
    table(rows)
    with pytest.raises(DataError, match=message):
        read()
    assert answer is None or len(series(**answer)) == 9


def test_a_date_beside_a_time_of_day_and_a_row_key_beside_the_subject():
    clean = series(table(dated("%Y-%m-%d 08:30")))
    rows = [[number, subject, day, "08:30", *rest] for number, (subject, day, *rest) in enumerate(dated("%Y-%m-%d"))]
    assert series(table(rows, "id,user_id,date,time,pulse,sugar,sex,label")) == clean


def test_a_day_is_joined_with_its_time_of_day():
    def rows(form):
        return [[*row[:2], form.format(10 + n % 9), *row[2:]] for n, row in enumerate(visits(24))]

    hours = [[subject, day * 24 + int(hour), *rest] for subject, day, hour, *rest in rows("{}")]
    clean = series(table(hours, "id,hour,pulse,sugar,sex,label"))
    for heading, form in (("time", "{}:00"), ("time", "1899-12-31 {}:00:00"), ("hour", "{}")):
        assert series(table(rows(form), f"id,day,{heading},pulse,sugar,sex,label")) == clean
    with pytest.raises(DataError, match=r"time starts anew with each day.* time="):
        read(table(rows("{}00"), "id,day,time,pulse,sugar,sex,label"))
    table([[row[0], row[1] // 24, f"{row[1]}:00", *row[2:]] for row in hours], "id,day,time,pulse,sugar,sex,label")
    assert series(exclude="day") == clean


def test_a_temperature_is_not_the_time():
    clean = series(table(visits(24), "id,day,temperature,sugar,sex,label"))
    assert series(table(visits(24), "id,day,T,sugar,sex,label")) == clean
    table(visits(24), "id,day,t,sugar,sex,label")
    with pytest.raises(DataError, match=r"has both t and day.* time="):
        read()
    assert series(time="day") == clean


def long_table(names):
    rows = [[*row[:2], name, row[2 + n], row[-1]] for row in visits(24) for n, name in enumerate(names)]
    return table(rows, "id,day,variable,value,label")


@pytest.mark.parametrize("names", [("PM1.0", "PM10"), ("CO", "Co"), ("T-1", "T1")])
def test_columns_with_similar_names_are_two_variables(names):
    clean = series(table([[*row[:4], row[-1]] for row in visits(24)], "id,day,a,b,label"))
    recipe = read(table([[*row[:4], row[-1]] for row in visits(24)], f"id,day,{names[0]},{names[1]},label"))[0]
    assert series() == clean
    assert [entry["name"] for entry in read(exclude=names[0])[0].facts["variables"].values()] == [names[1]]
    swapped = table([[*row[:2], row[3], row[2]] for row in visits(24)], f"id,day,{names[1]},{names[0]}", "new.csv")
    assert recipe.unlabelled([swapped]).fingerprint == recipe.unlabelled([Path("data")]).fingerprint


def test_similar_names_in_a_long_table_or_in_two_files():
    clean = series(long_table(["a", "b"]))
    assert series(long_table(["PM1.0", "PM10"])) == clean
    for column, name in ((2, "PM1.0"), (3, "PM10")):
        table([[*row[:2], row[column], row[-1]] for row in visits(24)], f"id,day,{name},label", f"two/{column}.csv")
    assert series("two") == clean
    with pytest.raises(DataError, match="'CO' and 'Co' may be one or two"):
        read(long_table(["CO", "Co"]))
    assert series(spelling="exact") == clean
    assert list(read(spelling="merge")[0].facts["variables"]) == ["co"]


def test_tables_are_joined_on_the_key_that_they_share():
    clean = series(table(visits(24)))
    table([[23 - row[0], *row[:-1]] for row in visits(24)], "subject_id,stay_id,day,pulse,sugar,sex")
    table(
        [[subject, subject % 2, "2030-01-01", subject] for subject in [0, *range(24)]],
        "stay_id,label,date,bill",
        "data/y.csv",
    )
    assert series() == clean


def test_a_table_whose_times_are_unknown_cannot_slip_past_the_cutoff():
    table(visits(24))
    table([[subject, day, day] for subject, day, *_ in visits(24)], "id,taken,crp", "data/blood_test.csv")
    with pytest.raises(DataError, match="several values of taken"):
        read(cutoff=30)
    recipe, sets, _ = read(cutoff=30, time="taken")
    assert (max(recipe.facts["variables"]["crp"]["line"][0]) <= 30, len(sets["test"])) == (True, 6)


@pytest.mark.parametrize(
    ("values", "outcome"),
    [
        (["None"] * 5 + [1, 2], None),
        (["ND"] * 5 + [1, 2], "'ND' is no number"),
        (['"1,5"', '"2,5"'], "'1,5' is no number"),
        ("+-", ["+", "-"]),
        (["++", "-"], ["++", "-"]),
    ],
)
def test_numbers_never_become_categories_in_silence(values, outcome):
    table([[*row[:3], values[n % len(values)], *row[4:]] for n, row in enumerate(visits(24))])
    if isinstance(outcome, str):
        with pytest.raises(DataError, match=outcome):
            read()
    else:
        assert read()[0].facts["variables"]["sugar"].get("levels") == outcome


@pytest.mark.parametrize(("usual", "odd", "decimal"), [("1,24", "1.468", "comma"), ("1.24 kg", "1,468 kg", "point")])
def test_a_mark_that_may_be_decimal_or_for_thousands_is_asked_about(usual, odd, decimal):
    table([[*row[:2], round(row[2]), f'"{usual if n else odd}"', *row[4:]] for n, row in enumerate(visits(24))])
    with pytest.raises(DataError, match=f"line 2, column sugar: .* give decimal={decimal}"):
        read()
    assert read(decimal=decimal)[0].facts["variables"]["sugar"]["line"][0][0] == pytest.approx(1.24)


@pytest.mark.parametrize("grades", [["-", "+"], ["+", "++", "-"], ["-", "1+", "2+"]])
def test_a_minus_among_plus_grades_is_a_class(grades):
    table([[*row[:-1], grades[row[0] % len(grades)]] for row in visits(24)])
    recipe, sets, _ = read()
    assert (sorted(recipe.facts["classes"]), sum(map(len, sets.values()))) == (sorted(grades), 24)
    assert len(grades) > 2 or recipe.facts["classes"] == ["-", "+"]
    negatives = table([[*row[:-1], "-"] for row in visits(9, 100)], path="other.csv")
    assert len(recipe.read_to_score(str(negatives), None)[1]) == 9


def test_labels_have_markers_a_horizon_and_a_rarer_class():
    table(
        [[*row[:-1], "died" if row[0] % 4 == 0 else "-9" if row[0] == 1 else "lived", 60] for row in visits(24)],
        "id,day,pulse,sugar,sex,label,end",
    )
    recipe, sets, _ = read(missing=-9, exclude="end")
    assert (recipe.facts["classes"], sum(map(len, sets.values()))) == (["lived", "died"], 23)
    sets = read(positive="died", event_time="end", horizon=60)[1]
    assert (sum(map(len, sets.values())), sum(dataset.targets.sum() for dataset in sets.values())) == (24, 6)


def test_labels_that_match_no_series_are_refused():
    table([[f"P{subject}", *rest] for subject, *rest, _ in visits(24)], "id,day,pulse,220045,sex")
    table([[subject, subject % 2] for subject in range(24)], "id,y", "data/y.csv")
    with pytest.raises(DataError, match="24 of 24 labelled subjects have no observations"):
        read()


def test_durations_as_pandas_writes_them_and_marks_between_semicolons():
    clean = series(table([[subject, day * 24 + 6, *rest] for subject, day, *rest in visits(24)]))
    assert series(table([[subject, f"{day} days 06:00:00", *rest] for subject, day, *rest in visits(24)])) == clean
    Path("data/visits.csv").write_text("id;day;steps;label\n1;1;985;0\n2;1;1.234;1")
    with pytest.raises(DataError, match=r"'1\.234' has a decimal mark or one for thousands"):
        read()


def test_misspelt_names_are_refused():
    table(visits(24))
    for setting, message in (("exclude", "Did you mean 'pulse'"), ("label", "No table has a column pules")):
        with pytest.raises(SettingError, match=message):
            read(**{setting: "pules"})


def test_nothing_after_the_cutoff_and_nothing_outside_training_shapes_a_series():
    recipe, sets, _ = read(table(visits(24)), cutoff=20)
    held = {name for split in ("val", "test") for name in map(sets[split].sample_name, range(len(sets[split])))}
    table(
        [
            [subject, day, pulse + 50 * (day > 20 or str(subject) in held), *rest]
            for subject, day, pulse, *rest in visits(24)
        ]
    )
    again, other_sets, _ = read(cutoff=20)
    assert again.facts["variables"] == recipe.facts["variables"]
    assert all(
        torch.equal(one.values.nan_to_num(), other.values.nan_to_num())
        for one, other in zip(sets["train"], other_sets["train"], strict=True)
    )


def test_repeats_are_averaged_markers_dropped_outliers_tamed_and_empty_subjects_kept():
    rows = [[subject, 1, subject, "", "f"] for subject in range(400)] + [
        [3, 1, 5, "", "f"],
        [5, 2, -9, "", "f"],
        [7, 2, 1e9, "", "f"],
    ]
    table(rows, "id,day,pulse,sugar,sex")
    table(
        [[subject, subject % 2, "train" if subject < 398 else "val"] for subject in range(401)],
        "id,y,split",
        "data/labels.csv",
    )
    _, sets, _ = read(missing=-9, normalise="standard", exclude=["sex"], test_share=0)
    pulses = [sets["train"][index].values[:, 0].tolist() for index in (3, 4, 5, 7)]
    assert (pulses[0], len(pulses[2]), pulses[3][1]) == (pytest.approx(pulses[1]), 1, 8)
    assert (sets["val"].sample_name(2), sets["val"][2].values.shape) == ("400", (0, 1))


def test_groups_stay_in_one_split():
    table([[*row, row[0] // 6] for row in visits()], "id,day,pulse,sugar,sex,label,ward")
    recipe, sets, _ = read(group="ward")
    wards = [{int(dataset.sample_name(index)) // 6 for index in range(len(dataset))} for dataset in sets.values()]
    assert (sum(map(len, wards)), "ward" in recipe.facts["variables"]) == (10, False)


def test_a_variable_that_gives_the_label_is_refused_unless_named_and_then_is_a_finding():
    rows = [[*row, row[5] + row[0] / 999, np.sin(row[0])] for row in visits()]
    table(rows, "id,day,pulse,sugar,sex,label,bill,Length of stay")
    with pytest.raises(DataError, match=r"bill all but gives the label: AUROC 1\.00.* inputs='\+bill'"):
        read(exclude="pulse")
    findings = "\n".join(read(exclude="pulse", inputs="+bill")[0]._findings)
    assert re.findall(r"may leak the label: (\w+)", findings) == ["bill", "Length"]


@pytest.mark.slow
@needs_shared
def test_pbc_has_its_fair_task_and_its_leaks(run):
    _, sets, _ = read(SHARED_DATA / "pbc", config.for_training(str(EXAMPLES / "pbc.yaml"), "pbc", {}).settings)
    assert (sum(map(len, sets.values())), sum(dataset.targets.sum() for dataset in sets.values())) == (187, 83)
    assert re.findall(r"may leak the label: (\w+ \w+)", run("check", "timeseries", SHARED_DATA / "pbc")) == [
        "futime is",
        "The time",
    ]


def test_a_subjects_file_from_a_mac_meets_its_label():
    for subject in range(12):
        rows = [row[1:3] for row in visits(1, subject)]
        table(rows, "day,pulse", unicodedata.normalize("NFD", f"data/série/Zoé {subject}.csv"))
    table([[f"Zoé {subject}", subject % 2] for subject in range(12)], "id,label", "data/labels.csv")
    assert sorted(name for _, name in series()) == sorted(f"Zoé {subject}" for subject in range(12))


def test_a_row_of_totals_is_no_subject():
    table([*visits(12), ["Total", "", 900, 9000, "", 6]])
    with pytest.raises(DataError, match=r"line \d+: this row sums up the others"):
        read()


@pytest.mark.parametrize("unit", ["s", "ns"])
def test_times_with_a_zone_are_read_as_instants(unit):
    rows = visits(12)
    columns = dict(zip(["id", "day", "pulse", "sugar", "sex", "label"], zip(*rows, strict=True), strict=True))
    first = {subject: day for subject, day, *_ in reversed(rows)}
    table([[subject, day - first[subject], *rest] for subject, day, *rest in rows])
    expected = series()
    seconds = pa.array([1_710_000_000 + 86_400 * day for day in columns["day"]], pa.timestamp("s", "Europe/Paris"))
    columns |= {"day": seconds.cast(pa.timestamp(unit, "Europe/Paris")), "sugar": list(map(str, columns["sugar"]))}
    parquet.write_table(pa.table(columns), "a.parquet")
    assert series("a.parquet") == expected
