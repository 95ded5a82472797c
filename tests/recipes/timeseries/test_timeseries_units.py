"""Units, times and typed columns give the clean file's series, or a refusal that names the cause."""

from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.series import read, series
from support.subjects import table, visits

from treadle._builtin_recipes.timeseries.reading import read_records
from treadle._builtin_recipes.timeseries.settings import TimeseriesSettings
from treadle.errors import DataError, SettingError

ROWS = visits(24)
HEADER = ["id", "day", "pulse", "sugar", "sex", "label"]
COLUMNS = {name: [None if row[index] == "" else row[index] for row in ROWS] for index, name in enumerate(HEADER)}


def records(**settings):
    return read_records([Path("data")], TimeseriesSettings(**settings), {}, print, print)


def with_pulses(form, header="id,day,pulse,sugar,sex,label"):
    """`form` gets a row's number and its pulse."""
    return table([[*row[:2], form(number, row[2]), *row[3:]] for number, row in enumerate(ROWS)], header)


@pytest.mark.parametrize("form", ["{} kg", "{}kg", "{}\u00a0Kg", "{} mg/dL", "{} °C", "{}%", "${}", "{} mm Hg"])
def test_numbers_with_a_unit_are_numbers(form):
    assert series(with_pulses(lambda _, pulse: form.format(pulse))) == series(table(ROWS))


def test_a_decimal_comma_before_a_unit():
    path = with_pulses(lambda _, pulse: f"{pulse} kg")
    path.write_text(path.read_text().replace(",", ";").replace(".", ","))
    assert series() == series(table(ROWS))


@pytest.mark.parametrize(
    ("unit", "other", "convert"),
    [
        ("kg", "lbs", lambda kg: kg / 0.45359237),
        ("°C", "°F", lambda celsius: celsius * 1.8 + 32),
        ("mg/dL", "g/L", lambda value: value / 100),
    ],
)
def test_mixed_units_are_converted_in_the_cell_or_from_a_column(unit, other, convert):
    def written(number, pulse, gap):
        return f"{pulse}{gap}{unit}" if number % 3 else f"{convert(pulse):.6f}{gap}{other}"

    with_pulses(lambda number, pulse: written(number, pulse, " "))
    assert records().variables["pulse"].values == pytest.approx(COLUMNS["pulse"])
    rows = [[*row[:2], "pulse", written(number, row[2], ","), row[-1]] for number, row in enumerate(ROWS)]
    table(rows, "id,day,variable,value,unit,label")
    assert records().variables["pulse"].values == pytest.approx(COLUMNS["pulse"])


@pytest.mark.parametrize(
    ("usual", "odd", "message", "answer", "value"),
    [
        ("{} kg", "80", "has no unit, where others are in kg", {"units": {"pulse": "kg"}}, 80),
        ("{} mg/dL", "5 mmol/L", "cannot be converted to mg/dl", {"units": {"pulse": "any"}}, 5),
        ("{}", "<40", "beyond_limit=", {"beyond_limit": "half"}, 20),
        ("{}", ">200", "beyond_limit=", {"beyond_limit": "limit"}, 200),
    ],
)
def test_a_doubtful_quantity_is_refused_and_the_advice_works(usual, odd, message, answer, value):
    with_pulses(lambda number, pulse: usual.format(pulse) if number else odd)
    with pytest.raises(DataError, match=f"line 2, column pulse: .*{message}"):
        read()
    assert records(**answer).variables["pulse"].values[0] == value


def test_codes_stay_categories_and_two_numbers_in_a_cell_are_refused():
    with_pulses(lambda number, _: ["1a", "1B", "2a", "2A ", "1b"][number % 5])
    assert [level.lower() for level in read()[0].facts["variables"]["pulse"]["levels"]] == ["1a", "1b", "2a"]
    with_pulses(lambda _, pulse: f"{pulse + 40:.0f}/{pulse:.0f}")
    with pytest.raises(DataError, match="is not one number"):
        read()


def test_other_data_is_brought_into_the_runs_units():
    recipe = read(with_pulses(lambda _, pulse: f"{pulse} kg"))[0]
    expected = recipe.unlabelled(["data"])
    rows = [[subject, day * 24, f"{pulse * 1000:.0f} g", *rest] for subject, day, pulse, *rest in ROWS]
    dataset = recipe.unlabelled([str(table(rows, "id,hour,pulse,sugar,sex,label", "new.csv"))])
    for index in range(24):
        for part, expected_part in zip(dataset[index], expected[index], strict=True):
            np.testing.assert_allclose(part, expected_part, atol=1e-4)


def admission(subject):
    """Some stays span the change to summer time."""
    return datetime(2024, 3, 29, 7, tzinfo=UTC) + timedelta(hours=int(subject) ** 2 * 5)


def stays(form, header="id,time,pulse,sugar,sex,label,admitted"):
    """The rows' times are hours since the admission."""
    rows = [
        [subject, form(admission(subject) + timedelta(hours=hours)), *rest, form(admission(subject))]
        for subject, hours, *rest in ROWS
    ]
    return table(rows, header)


def in_paris(moment):
    return moment.astimezone(ZoneInfo("Europe/Paris"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("form", "settings"),
    [
        (lambda moment: moment.isoformat(), {}),
        (lambda moment: int(moment.timestamp()), {}),
        (lambda moment: moment.timestamp(), {}),
        (lambda moment: int(moment.timestamp()) * 1000, {}),
        (lambda moment: int(moment.timestamp()) * 10**9, {}),
        (lambda moment: f"{moment:%Y%m%d%H%M}", {}),
        (lambda moment: f"{moment:%m/%d/%Y %I:%M %p}", {}),
        (lambda moment: in_paris(moment).isoformat(), {}),
        (lambda moment: f"{in_paris(moment):%d.%m.%Y %H:%M}", {"time_zone": "Europe/Paris"}),
    ],
)
def test_dates_and_unix_times_give_the_series_of_hours_since_the_start(form, settings):
    clean = series(table(ROWS, "id,hour,pulse,sugar,sex,label"), cutoff=24)
    actual = series(stays(form), cutoff="24h", start="admitted", **settings)
    assert actual.keys() == clean.keys()
    for name, parts in clean.items():
        for part, found_part in zip(parts, actual[name], strict=True):
            np.testing.assert_allclose(found_part, part, atol=2e-4)


def test_unix_times_without_a_start_count_from_the_first_row_as_dates_do():
    dates = series(stays(datetime.isoformat), exclude="admitted")
    assert series(stays(lambda moment: int(moment.timestamp())), exclude="admitted") == dates


@pytest.mark.parametrize("form", [datetime.isoformat, datetime.timestamp])
def test_a_cutoff_on_dates_needs_a_unit_and_a_start(form):
    stays(form)
    with pytest.raises(SettingError, match=r"cutoff=24 has no unit, and the times are dates\. Write cutoff=24h"):
        read(cutoff=24, start="admitted")
    with pytest.raises(SettingError, match="start=NAME; or give start=first"):
        read(cutoff="24h")
    assert records(cutoff="24h", start="first").cutoff == 1


def test_an_early_value_hides_no_stay():
    path = stays(datetime.isoformat)
    path.write_text(path.read_text() + "0,2023-01-01T00:00:00+00:00,,900,f,0,\n")
    recipe = read(cutoff="2d", start="admitted")[0]
    assert len(recipe.unlabelled(["data"])[0].ages) == 1 + COLUMNS["id"].count(0)


def test_a_cutoff_with_a_unit_needs_that_of_the_times():
    clean = series(table(ROWS), cutoff=21)
    assert series(cutoff="3w") == series(cutoff="504 hours") == clean
    table(ROWS, "id,time,pulse,sugar,sex,label")
    with pytest.raises(SettingError, match="time_unit=h"):
        read(cutoff="3w")
    assert series(cutoff="3w", time_unit="d") == clean


def test_numbers_that_lie_on_a_calendar_need_a_start_for_a_cutoff():
    table([[subject, day + 100 * subject, *rest] for subject, day, *rest in ROWS])
    with pytest.raises(SettingError, match=r"start=first .* start=zero"):
        read(cutoff=20)


def test_numbers_that_may_be_a_spreadsheets_dates_are_asked_about():
    table([[subject, 45_296.25 + day, *rest] for subject, day, *rest in ROWS], "id,time,pulse,sugar,sex,label")
    with pytest.raises(DataError, match="may be a spreadsheet's date"):
        read()
    assert records(time_unit="s").times == {"unit": "s", "kinds": ["numbers"]}


def test_a_horizon_and_a_dated_event():
    rows = [
        [subject, admission(subject) + timedelta(hours=hours), pulse, label, admission(subject), event]
        for subject, hours, pulse, *_, label in ROWS
        for event in [admission(subject) + timedelta(days=20 + subject)]
    ]
    table(rows, "id,time,pulse,label,admitted,end")
    sets = read(positive="1", event_time="end", horizon="30d", cutoff="24h", start="admitted")[1]
    targets = {
        int(dataset.sample_name(index)): dataset.targets[index]
        for dataset in sets.values()
        for index in range(len(dataset))
    }
    assert targets == {subject: subject % 2 and subject <= 10 for subject in range(24) if subject % 2 or subject >= 10}


@pytest.mark.parametrize(
    "columns",
    [
        {"pulse": pa.array(COLUMNS["pulse"], pa.float32()), "id": pa.array(COLUMNS["id"], pa.float64())},
        {"pulse": [Decimal(str(pulse)) for pulse in COLUMNS["pulse"]]},
        {"sex": pa.array(COLUMNS["sex"]).dictionary_encode(), "id": pa.array(COLUMNS["id"]).dictionary_encode()},
        {"day": [timedelta(days=day) for day in COLUMNS["day"]]},
        {"sugar": [np.nan if sugar is None else sugar for sugar in COLUMNS["sugar"]], "tags": [[1]] * len(ROWS)},
    ],
)
def test_parquet_columns_keep_their_types_whatever_the_decimal_mark(columns):
    parquet.write_table(pa.table(COLUMNS | columns), "a.parquet")
    assert series("a.parquet", decimal="comma") == series(table(ROWS))


@pytest.mark.parametrize("partitions", [["sex"], ["id"], ["label", "sex"]])
def test_partitions_are_columns(partitions):
    parquet.write_to_dataset(pa.table(COLUMNS), "parts", partition_cols=partitions)
    assert series("parts") == series(table(ROWS))


def test_a_partition_may_be_the_split():
    splits = ["test" if subject < 6 else "train" for subject in COLUMNS["id"]]
    parquet.write_to_dataset(pa.table(COLUMNS | {"split": splits}), "parts", partition_cols=["split"])
    assert {name for split, name in series("parts") if split == "test"} == set("012345")


def test_a_small_parquet_file_cannot_unpack_without_limit():
    notes = pa.DictionaryArray.from_arrays(np.zeros(30_000, np.int32), ["x" * 20_000])
    columns = {"id": np.zeros(30_000, int), "time": np.zeros(30_000), "note": notes}
    parquet.write_table(pa.table(columns), "a.parquet", compression="zstd")
    with pytest.raises(DataError, match="unpacks to more than the limit, which is 200 MB"):
        read("a.parquet")


def test_subjects_and_labels_in_any_spelling():
    table([[f"pt {row[0]}", *row[1:-1], ["No", "Yes"][row[-1]]] for row in ROWS])
    clean = series()
    table([[f"pt {row[0]}", *row[1:-1]] for row in ROWS], "id,day,pulse,sugar,sex")
    labels = [[f"PT\u00a0{n}", ["No", "Yes", "no ", "Yes", "No", "YES"][n % 6]] for n in range(24)]
    table(labels, "id,label", "data/y.csv")
    assert series() == clean


def test_ids_and_labels_that_are_numbers_in_any_spelling():
    clean = series(table(ROWS))
    table([[f"{row[0]:03}", *row[1:-1]] for row in ROWS], "id,day,pulse,sugar,sex")
    table([[subject, ["0", "1.0", "\uff10", "1"][subject % 4]] for subject in range(24)], "id,label", "data/y.csv")
    assert series() == clean
