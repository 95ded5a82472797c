"""A hospital's export gives the series of one flat table, by its keys and its dictionary of codes."""

import csv
import gzip
import shutil
from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import openpyxl
import pytest
from support.scenes import train
from support.series import read, series
from support.subjects import table

from treadle._builtin_recipes.timeseries.recipe import Timeseries
from treadle._commands.config import for_training
from treadle.errors import DataError, SettingError

NAMES = {220045: "Heart Rate", 220179: "Pressure"}
EVENTS = "stay_id,hour,itemid,value"
STAYS = "stay_id,subject_id,died"
PATIENTS = "subject_id,gender,age"


def measurements(num_stays=40):
    """A row for each value, with all that is known of its stay. Stays and patients both count from 1."""
    rng = np.random.default_rng(0)
    rows = []
    for stay in range(1, num_stays + 1):
        patient = stay * 7 % 20 + 1
        admitted = datetime(2150, 1, 1) + timedelta(days=30 * stay)
        died = int(stay % 3 == 0)
        facts = {"stay_id": stay, "hadm_id": 100 - stay, "subject_id": patient, "died": died, "intime": admitted}
        facts |= {"gender": "FM"[patient % 2], "age": 30 + 2 * patient, "smoker": patient % 3, "ward_id": stay % 8}
        facts |= {"los": 2 + stay % 5, "last_careunit": "ab"[stay % 2], "n_procedures": stay % 4, "dod": ""}
        for hour in sorted(rng.choice(20, 3, replace=False).tolist()):
            for code, name in NAMES.items():
                value = round(rng.normal(80, 10), 1)
                time = admitted + timedelta(hours=hour)
                rows.append(facts | {"hour": hour, "charttime": time, "itemid": code, "label": name, "value": value})
    return rows


def write(folder="data", rows=None, **headers):
    """Write the distinct rows of each table. `new=old` in a header renames a column."""
    for name, header in headers.items():
        columns = [(column.split("=")[0], column.split("=")[-1]) for column in header.split(",")]
        cells = dict.fromkeys(tuple(row[source] for _, source in columns) for row in rows or measurements())
        table(cells, ",".join(heading for heading, _ in columns), f"{folder}/{name}.csv")


def flat_series(**settings):
    write("flat", events="stay_id,hour,variable=label,value", labels="stay_id,patient_id=subject_id,died")
    write("flat", static="stay_id,gender,age")
    return series("flat", **settings)


def variables(**settings):
    return sorted(encoding["name"] for encoding in read(**settings)[0].facts["variables"].values())


def reread(recipe, *inputs, **settings):
    """Return each subject's inputs as a stored run reads them, and what it says."""
    messages = []
    stored = Timeseries(recipe.settings.model_copy(update=settings), recipe.facts, messages.append)
    dataset = stored.unlabelled(list(map(Path, inputs)))
    items = {dataset.sample_name(index): repr(dataset[index][:-1]) for index in range(len(dataset))}
    return items, "\n".join(messages)


def append(path, line):
    with Path(path).open("a") as file:
        file.write(line + "\n")


LAYOUTS = {
    "by stay": {"events": EVENTS, "stays": STAYS, "patients": PATIENTS},
    "every key everywhere": {"events": f"subject_id,hadm_id,{EVENTS}", "stays": f"hadm_id,{STAYS}", "people": PATIENTS},
    "over admissions": {
        "events": EVENTS,
        "icustays": "stay_id,hadm_id,los",
        "admissions": "hadm_id,subject_id,died",
        "patients": f"{PATIENTS},dod",
    },
    "labels apart": {
        "events": EVENTS,
        "stays": "stay_id,subject_id,los,last_careunit,n_procedures",
        "labels": "id=stay_id,died",
        "patients": PATIENTS,
    },
    "id as primary key": {
        "events": EVENTS,
        "stays": "id=stay_id,patient_id=subject_id,died",
        "patients": "id=subject_id,gender,age",
    },
    "id as subject": {
        "events": "id=stay_id,patient=subject_id,hour,itemid,value",
        "labels": "id=stay_id,died",
        "people": "patient=subject_id,gender,age",
    },
    "by admission": {
        "events": "hadm_id=stay_id,hour,code=itemid,value",
        "admissions": "hadm_id=stay_id,subject_id,died",
        "patients": PATIENTS,
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_an_export_gives_the_flat_tables_series_and_no_patient_is_in_two_splits(layout):
    write(**LAYOUTS[layout], d_items="code=itemid,label" if layout == "by admission" else "itemid,label")
    joined = series()
    assert joined == flat_series()
    patients = {str(row["stay_id"]): row["subject_id"] for row in measurements()}
    assert len({(split, patients[stay]) for split, stay in joined}) == 20


def test_compressed_tables_and_the_sheets_of_one_workbook():
    write(**LAYOUTS["by stay"], d_items="itemid,label")
    Path("packed").mkdir()
    workbook = openpyxl.Workbook()
    workbook.active.title = "README"
    workbook.active.append(["subject_id", "is the patient"])
    for path in Path("data").iterdir():
        Path(f"packed/{path.name}.gz").write_bytes(gzip.compress(path.read_bytes()))
        sheet = workbook.create_sheet(path.stem)
        for row in csv.reader(path.read_text().splitlines()):
            sheet.append([float(cell) if cell[0].isdigit() else cell for cell in row])
    workbook.save("export.xlsx")
    assert series("packed") == series("export.xlsx") == series()


def test_a_file_for_each_stay():
    rows = [row | {"died": int(row["subject_id"] % 3 == 0)} for row in measurements()]
    for stay in range(1, 41):
        write(rows=[row for row in rows if row["stay_id"] == stay], **{str(stay): "hour,variable=label,value"})
    write(rows=rows, stays=STAYS, patients=PATIENTS)
    assert len(series()) == 40
    assert variables() == ["Heart Rate", "Pressure", "age", "gender"]


def test_what_is_written_after_a_stay_is_an_input_only_if_named():
    write(**LAYOUTS["labels apart"] | {"patients": f"{PATIENTS},smoker"}, diagnoses="subject_id,stay_id,icd=itemid")
    assert variables() == ["220045", "220179", "age", "gender", "smoker"]
    write(patients=f"{PATIENTS},smoker,expire_flag=smoker")
    assert variables() == ["220045", "220179", "age", "gender"]
    assert variables(inputs="+smoker,+los") == ["220045", "220179", "age", "gender", "los", "smoker"]


def test_a_table_of_stays_with_a_date_gives_no_observations():
    write(events="stay_id,charttime,itemid,value", stays="stay_id,subject_id,date=intime,los", labels="stay_id,died")
    assert variables() == ["220045", "220179"]


def test_a_patients_results_reach_each_stay_only_up_to_its_cutoff():
    write(labs="subject_id,charttime,itemid,value", stays=f"{STAYS},intime")
    with pytest.raises(SettingError, match=r"would get those of later ones.*start=COLUMN cutoff=24h"):
        read()
    write(transfers="subject_id,intime=charttime", patients="subject_id,died=smoker,n_procedures=smoker")
    recipe = read(start="intime", cutoff="24h")[0]
    assert list(recipe.facts["variables"]) == ["220045", "220179"]
    records = recipe._read_records(["data"])
    pulse = records.variables["220045"]
    rows = [row for row in measurements() if row["itemid"] == 220045 and row["subject_id"] == 8]
    for stay, known_stays in (("1", [1]), ("21", [1, 21])):
        values = pulse.values[pulse.subjects == records.subjects.index(stay)]
        assert sorted(values) == pytest.approx(sorted(row["value"] for row in rows if row["stay_id"] in known_stays))


def test_a_patients_label_holds_for_each_stay_or_for_all_of_them_together():
    rows = [row | {"died": int(row["subject_id"] % 3 == 0)} for row in measurements()]
    write(
        rows=rows, events="stay_id,charttime,itemid,value", stays="stay_id,subject_id,age", patients="subject_id,died"
    )
    assert len(series()) == len(series(subject="subject_id+stay_id")) == 40
    assert len(series(subject="subject_id")) == 20


def test_keys_under_unknown_headings_keep_their_subjects_together():
    write(
        events="Fall=stay_id,hour,itemid,value", faelle="Fall=stay_id,Akte=subject_id,died", akten="Akte=subject_id,age"
    )
    assert "give join='Akte'" in read(subject="Fall")[2]
    recipe = read(subject="Fall", join="Akte")[0]
    assert (recipe.facts["group"], "age" in recipe.facts["variables"]) == ("Akte", True)
    write(faelle="Fall=stay_id,Akte=subject_id,ward_id,died", wards="ward_id,beds=ward_id")
    with pytest.raises(SettingError, match=r"by Akte and by ward_id.*group="):
        read(subject="Fall", join="Akte")


def test_two_keys_that_could_join_a_table_need_the_setting():
    write(events=EVENTS, stays=f"{STAYS},ward_id,unit_no=ward_id", wards="ward_id,unit_no=ward_id,beds=ward_id")
    with pytest.raises(SettingError, match=r"by ward_id or by unit_no.*join="):
        read()
    assert "beds" in variables(join="unit_no")
    with pytest.raises(SettingError, match="join names 'unit', which is not a column of two tables"):
        read(join="unit")


@pytest.mark.parametrize(
    "tables",
    [
        {"events": EVENTS, "labels": "stay_id,died", "patients": PATIENTS},
        {"events": EVENTS, "patients": "patient_id=subject_id,died=smoker"},
        {"events": "patient_id=subject_id,charttime,itemid,value", "labels": "stay_id,died"},
    ],
)
def test_stays_and_patients_are_never_matched_by_equal_numbers(tables):
    write(**tables)
    with pytest.raises(DataError, match="no table has both"):
        read()


def test_faults_in_the_keys_are_named():
    write(**LAYOUTS["labels apart"])
    append("data/labels.csv", "41,1")
    assert "1 subject(s) have no row in patients.csv under their subject_id: 41" in read()[2]
    append("data/stays.csv", "1,9,2,a,0")
    with pytest.raises(DataError, match=r"The stay_id 1 has the subject_id 8 in data.stays.csv, but 9"):
        read()
    write(stays="stay_id,subject_id=hadm_id")
    with pytest.raises(DataError, match=r"No subject_id of data.patients.csv, such as '8', is in data.stays.csv"):
        read()


def test_results_outside_any_stay_are_left_out():
    write(**LAYOUTS["every key everywhere"])
    expected = series()
    append("data/events.csv", "8,,,3,220045,999")
    assert series() == expected
    assert "1 row(s) have no stay_id" in read()[2]


def test_codes_with_one_name_stay_apart_and_those_without_keep_their_code():
    write(**LAYOUTS["by stay"])
    table([['"220,045"', "Glucose"], ["220179.0", "glucose"], [7, "Unused"]], "itemid,label", "data/d_items.csv")
    assert variables() == ["Glucose (220045)", "age", "gender", "glucose (220179)"]
    assert variables(merge_codes="Glucose") == ["Glucose", "age", "gender"]
    with pytest.raises(SettingError, match="merge_codes names 'Glukose'"):
        read(merge_codes="Glukose")
    table([[220045, "Glucose"], [220179, ""]], "itemid,label", "data/d_items.csv")
    assert variables() == ["220179", "Glucose", "age", "gender"]
    assert "1 code(s) have no name" in read()[2]
    assert variables(exclude="Glucose") == variables(exclude="220045") == ["220179", "age", "gender"]


def test_dictionaries_that_disagree_are_refused_until_one_is_named():
    write(**LAYOUTS["by stay"], d_items="itemid,label")
    table([[220045, "Sodium", "Blood"]], "itemid,label,fluid", "data/d_labitems.csv")
    with pytest.raises(DataError, match=r"220045 is 'Sodium', but 'Heart Rate'.*dictionary=FILE"):
        read()
    shutil.move("data/d_items.csv", "items.csv")
    assert variables(dictionary="items.csv") == ["Heart Rate", "Pressure", "age", "gender"]


@pytest.mark.parametrize("given", ["items.csv", "[items.csv]"])
def test_a_dictionary_in_a_file_of_settings_is_found_beside_that_file(given):
    Path("study").mkdir()
    Path("study/items.csv").touch()
    Path("study/job.yaml").write_text(f"recipe: timeseries\ndictionary: {given}\n")
    assert for_training("study/job.yaml", "data", {}).settings.dictionary == ("study/items.csv",)


def test_a_table_that_explains_names_renames_nothing():
    write(events="stay_id,hour,variable=label,value", stays=STAYS, about="variable=label,description=itemid")
    assert variables() == ["Heart Rate", "Pressure"]


def test_new_data_needs_no_labels_and_no_dictionary_and_may_have_other_codes():
    write(**LAYOUTS["every key everywhere"], d_items="itemid,label")
    recipe = read()[0]
    expected = reread(recipe, "data")[0]
    assert len(expected) == 40
    write("new", events=f"subject_id,{EVENTS}", patients=PATIENTS)
    assert reread(recipe, "new")[0] == expected
    swapped = [row | {"itemid": 220045 + 220179 - row["itemid"]} for row in measurements()]
    write("new", swapped, events=f"subject_id,{EVENTS}", d_items="itemid,label")
    items, messages = reread(recipe, "new")
    assert items == expected
    assert "2 code(s) another name than in training" in messages


def test_a_new_code_does_not_join_a_known_one_of_its_name():
    write(**LAYOUTS["by stay"], d_items="itemid,label")
    recipe = read()[0]
    expected = reread(recipe, "data")[0]
    append("data/d_items.csv", "5,Pressure")
    append("data/events.csv", "1,3,5,999")
    assert reread(recipe, "data")[0] == expected


@pytest.mark.slow
def test_the_command_trains_on_an_export_and_predicts_a_new_stay(run):
    write(**LAYOUTS["over admissions"], d_items="itemid,label")
    run(*train("timeseries", "epochs=1"))
    run("predict", "run", "data", "--out", "all.csv")
    rows = [row for row in measurements() if row["stay_id"] == 7]
    write("new", rows, events=EVENTS, stays="stay_id,subject_id", patients=PATIENTS)
    run("predict", "run", "new", "--out", "new.csv")
    (new,) = csv.DictReader(Path("new.csv").read_text().splitlines())
    old = list(csv.DictReader(Path("all.csv").read_text().splitlines()))[6]
    assert (new["predicted_for"], float(new["p_1"])) == ("7", pytest.approx(float(old["p_1"]), abs=1e-6))
