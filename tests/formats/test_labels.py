"""Labels, ids and text files mean the same however they are spelt and saved."""

import errno
import json
import os
import unicodedata
from fractions import Fraction
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.photos import QUICK, class_folders, photo

from treadle import _recipes
from treadle._builtin_recipes.classify.listing import list_samples
from treadle._builtin_recipes.reid.listing import list_sightings
from treadle._formats import tables
from treadle._formats.labels import is_missing, is_unknown_identity, label_key, unify_spellings
from treadle._migration.settings import format_1_values
from treadle._run.outputs import PREDICTIONS_MARKER, file_hash, write_record
from treadle.errors import DataError, SettingError, TreadleWarning


@pytest.mark.parametrize(
    "spellings",
    [
        ["Bella", "BELLA", "bella", " Bella\u00a0", "Bel\u200bla", "\ufeffBella", "\uff22ella"],
        ["sea urchin", "sea  urchin", "sea\u00a0urchin", "sea\u3000urchin", "sea\turchin", "sea_urchin"],
        ["café", "cafe\u0301", "CAFÉ"],
        ["Grévy's - old", "Grévy\u2019s \u2013 old"],
        ["0", "0.0", "0,0", "-0.0", "00", "0.000000000000000000e+00"],
        ["7", "007", "+7", "7.00", "7E+00"],
        ["100000", "1e+05"],
        ["0.5", "0,5"],
        ["می\u200cرود", "میرود"],
    ],
)
def test_spellings_of_one_name_become_the_commonest(spellings):
    texts = [spellings[0], *spellings]
    assert unify_spellings(texts) == unify_spellings(reversed(texts)) == dict.fromkeys(spellings, spellings[0])


@pytest.mark.parametrize(
    "names",
    [
        ["9007199254740992", "9007199254740993", "1" * 40, "1" * 39 + "2"],
        ["1", "10", "1,000", "1E3", "10E2", "1000", "-1", "1.5", "1²", "12"],
        ["cote", "côte", "côté", "a", "a_", "+", "-"],
    ],
)
def test_different_names_stay_apart(names):
    assert unify_spellings(names) == {name: name for name in names}


NUMBERS = st.from_regex(r"-?[01]{1,25}(\.[01]{1,3})?", fullmatch=True) | st.from_regex(
    r"[01]\.[01]{1,2}", fullmatch=True
)


@given(NUMBERS, NUMBERS)
def test_numbers_share_a_key_only_if_they_are_equal(first, second):
    assert (label_key(first) == label_key(second)) == (Fraction(first) == Fraction(second))


@pytest.mark.parametrize("pair", [["a", "A"], ["Aa", "AA"], ["1.1", "1.10"], ["1", "1.000"]])
def test_the_user_decides_what_may_be_one_name_or_two(pair):
    with pytest.raises(DataError, match=r"spelling=merge .* spelling=exact"):
        unify_spellings(pair)
    assert len({*unify_spellings(pair, spelling="merge").values()}) == 1
    assert unify_spellings(pair, spelling="exact") == {text: text for text in pair}


@pytest.mark.parametrize("rounded", ["1.23457E+17", "1,23457E+17", "1.2345678901234568e+17", "1E+15"])
def test_an_id_that_has_lost_digits_is_refused(rounded):
    with pytest.raises(DataError, match="lost its last digits"):
        unify_spellings([rounded])


def test_what_names_nothing():
    assert all(map(is_missing, ["", "\u00a0", "NA", " nan", "<NA>", "#N/A"]))
    assert not any(map(is_missing, ["None", "Na", "Nan", "0", "-", "unknown"]))
    assert all(map(is_unknown_identity, ["NA", "UNKNOWN", "Unidentified male", "?", "??", "-", "n.a.", "no_id"]))
    assert not any(map(is_unknown_identity, ["unknown 3", "Nan", "Noi", "0", "★"]))


NAMES = ["Käfer", "Big Max", "7"]
ROWS = [[f"img/{n}.png", NAMES[n % 3], str(n // 3 + 1), "test" if n > 8 else "train"] for n in range(12)]


def saved(rows, mark=",", end="\n", encoding="utf-8"):
    return "".join(mark.join(row) + end for row in rows).encode(encoding)


def respelt(rows, change):
    """The last rows come from somebody else."""
    return [*rows[:-3], *([row[0], *map(change, row[1:])] for row in rows[-3:])]


WAYS = {
    "byte-order mark": lambda rows: saved(rows, encoding="utf-8-sig"),
    "Unicode text": lambda rows: saved(rows, "\t", "\r\n", "utf-16"),
    "UTF-32": lambda rows: saved(rows, encoding="utf-32"),
    "European Excel": lambda rows: saved(rows, ";", "\r\n", "cp1252"),
    "old Mac line ends": lambda rows: saved(rows, end="\r"),
    "quoted": lambda rows: saved([[f'"{cell}"' for cell in row] for row in rows], ", "),
    "titled": lambda rows: b"Survey\n\n" + saved(rows) + b",,,\n",
    "columns reversed": lambda rows: saved([row[::-1] for row in rows]),
    "joined with headers": lambda rows: (
        saved(rows[:9], encoding="utf-8-sig") + saved([rows[0], *rows[9:]], encoding="utf-8-sig")
    ),
    "capitals": lambda rows: saved(respelt(rows, str.upper)),
    "decomposed": lambda rows: saved(respelt(rows, lambda cell: unicodedata.normalize("NFD", cell))),
    "odd spaces": lambda rows: saved(respelt(rows, lambda cell: cell.replace(" ", "\u00a0 ") + "\u200b")),
    "floats": lambda rows: saved(respelt(rows, lambda cell: cell + ".0" * cell.isdigit())),
    "all floats": lambda rows: saved([[cell + ",0" * cell.isdigit() for cell in row] for row in rows], ";"),
    "padded": lambda rows: saved(respelt(rows, lambda cell: cell.zfill(3))),
    "rows repeated": lambda rows: saved([*rows, *respelt(rows, str.upper)[-3:]]),
}


def classified(data, **settings):
    return [[s.name, s.label, s.group, s.split] for s in list_samples(Path(data), [], **settings)]


def identified(data, **settings):
    return [[s.name, s.group, s.camera, s.split] for s in list_sightings(Path(data), print, **settings)]


@pytest.fixture
def images():
    for number, row in enumerate(ROWS):
        photo(row[0], (90, 90, 90), number)


@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
@pytest.mark.parametrize("way", WAYS)
def test_each_way_of_saving_a_table_gives_the_clean_result(images, way):
    for read, header in [(classified, "path label patient split"), (identified, "path identity camera split")]:
        Path("a.csv").write_bytes(WAYS[way]([header.split(), *ROWS]))
        assert [row[:2] + row[3:] for row in read("a.csv")] == [row[:2] + row[3:] for row in ROWS]
        assert [int(row[2]) for row in read("a.csv")] == [int(row[2]) for row in ROWS]


@pytest.mark.parametrize(
    "change", [str.upper, lambda name: unicodedata.normalize("NFD", name).replace(" ", "_").zfill(3)]
)
def test_each_way_of_naming_folders_gives_the_clean_result(change):
    for name in NAMES:
        for path in (f"train/{name}/0.png", f"train/{name}/1.png", f"Test\u00a0/{change(name)}/0.png"):
            photo(f"data/{path}", (0, 0, 0))
    expected = sorted((name, split) for name in NAMES for split in ("train", "train", "test"))
    for read in (classified, identified):
        assert sorted((row[1], row[3]) for row in read("data")) == expected


def test_one_camera_spelt_two_ways_is_one():
    for path in ("Ann/cam1/0.png", "Ann/cam1/1.png", "Bo/CAM1/0.png"):
        photo(f"data/{path}", (0, 0, 0))
    assert {row[2] for row in identified("data")} == {"cam1"}


def test_unknown_is_no_identity_but_may_be_a_class():
    for name in ("Ann", "Bo", "Unknown", "unidentified"):
        photo(f"data/{name}/0.png", (0, 0, 0))
    assert [row[1] for row in identified("data")] == ["Ann", "Bo"]
    recipe = _recipes.recipe_class("reid")(_recipes.settings_of("reid")(), None, print)
    recipe.list_samples("data")
    assert recipe._findings[0].startswith("2 image(s) have no identity")
    assert len(classified("data")) == len(identified("data", spelling="exact")) == 4


@pytest.mark.parametrize("heading", ["Patient ID", "case", "animal_id", "SiteCode", "lesion_id", "video name"])
def test_the_usual_columns_are_groups(images, heading):
    Path("a.csv").write_bytes(saved([["path", "label", heading, "split"], *ROWS]))
    assert classified("a.csv") == ROWS
    assert {row[2] for row in classified("a.csv", group="none")} == {None}


@pytest.mark.parametrize(("count", "column"), [(2, 3), (6, 2)])
def test_a_studys_arms_do_not_hide_its_patients(images, count, column):
    rows = [[*row[:2], f"g{number % count}", f"p{number}"] for number, row in enumerate(ROWS)]
    Path("a.csv").write_bytes(saved([["path", "label", "Group", "patient"], *rows]))
    assert [row[2] for row in classified("a.csv")] == [row[column] for row in rows]


def test_the_user_names_the_column_of_groups(images):
    rows = [[*row, "?", f"L{number}", "ab"[number % 2]] for number, row in enumerate(ROWS)]
    header = ["path", "label", "subject", "split", "patient", "lesion", "Ward"]
    Path("a.csv").write_bytes(saved([header, *rows]))
    assert classified("a.csv") == ROWS
    assert [row[2] for row in classified("a.csv", group="ward")] == ["a", "b"] * 6
    with pytest.raises(SettingError, match=r"group=bed is no column .* Ward"):
        classified("a.csv", group="bed")
    class_folders("data", 1)
    with pytest.raises(SettingError, match="a folder per class"):
        classified("data", group="ward")


def test_a_run_knows_its_classes_in_another_spelling(run):
    files = class_folders("data", 4)
    run("train", "classify", "data", "--out", "run", *QUICK)
    scores = []
    for change in (str.lower, str.upper):
        for number, file in enumerate(files):
            photo(f"{change.__name__}/{change(file.parent.name)}/{number}.png", (20 * number, 99, 0), number)
        scores.append(json.loads(run("evaluate", "run", change.__name__, "--json"))["f1"])
    assert scores[0] == scores[1]


@pytest.mark.parametrize("recipe", ["classify", "reid"])
def test_the_former_settings_read_names_as_they_are_written(images, recipe):
    names = ["Bella", "BELLA", "unknown", "1.0"] * 3
    rows = [[row[0], name, str(number // 2)] for number, (row, name) in enumerate(zip(ROWS, names, strict=True))]
    Path("a.csv").write_bytes(saved([["path", "label", "lesion"], *rows]))
    settings_class = _recipes.settings_of(recipe)
    listed = _recipes.recipe_class(recipe)(settings_class(**format_1_values(recipe)), None, print).list_samples("a.csv")
    if recipe == "classify":
        assert [(sample.label, sample.group) for sample in listed] == [(name, None) for name in names]
    else:
        assert [sample.group for sample in listed] == ["Bella", "BELLA", "unknown", "1"] * 3


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("Windows-1251", ["кошка", "собака"]),
        ("cp1250", ["żółw", "kůň"]),
        ("mac_roman", ["Käfer", "été"]),
        ("latin1", ["Käfer", "été"]),
        ("gbk", ["猫", "狗"]),  # the first is also valid UTF-8
        ("shift_jis", ["ポメ", "表"]),  # a second byte may be | or a backslash
    ],
)
def test_a_named_encoding_gives_the_right_text_and_leaves_unicode_alone(encoding, names):
    rows = [[str(number), names[number % 2]] for number in range(4)]
    for saved_as in (encoding, "utf-16", "utf-8-sig"):
        Path("a.csv").write_bytes(saved(rows, encoding=saved_as))
        with tables.text_encoding(encoding):
            assert [row.cells for row in tables.read_rows(Path("a.csv"))] == rows
            assert tables.read_text(Path("a.csv")) == saved(rows).decode()


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ("a,кошка\nb,кошка\n".encode("cp1251"), "'êîøêà'"),
        ("a,Käfer\n".encode("cp1252") + "b,Käfer\n".encode(), "'Käfer', 'KÃ¤fer'"),
    ],
)
def test_an_encoding_that_was_assumed_is_named_once(content, shown):
    Path("a.csv").write_bytes(content)
    message = rf"a\.csv .*1252, which gives {shown}\. .*encoding=.*joined"
    with tables.text_encoding(None), pytest.warns(TreadleWarning, match=message) as seen:
        tables.read_rows(Path("a.csv"))
        tables.read_text(Path("a.csv"))
    assert len(seen) == 1


@pytest.mark.parametrize(
    ("content", "encoding", "message"),
    [
        ("a\nsûr\n".encode("cp1252"), "utf-8", "not text in utf-8. .*encoding="),
        ("a\nçà\n".encode("mac_roman"), None, "not text in utf-8 or cp1252. .*encoding="),
        ("a,b\n".encode("utf-16")[:-1], None, "damaged UTF-16"),
        ("a,b\n".encode("utf-16-le"), None, "damaged UTF-16"),
    ],
)
def test_text_that_does_not_fit_its_encoding_is_refused(content, encoding, message):
    Path("a.csv").write_bytes(content)
    with tables.text_encoding(encoding), pytest.raises(DataError, match=message):
        tables.read_rows(Path("a.csv"))


def test_the_command_takes_an_encoding_and_refuses_an_unknown_one(images, run, refused):
    rows = [[row[0], ["кошка", "собака"][number % 2]] for number, row in enumerate(ROWS)]
    Path("a.csv").write_bytes(saved(rows, encoding="cp1251"))
    assert "(кошка, собака)" in run("check", "classify", "a.csv", *QUICK, "encoding=cp1251")
    for name in ("russian", "hex"):
        assert f"encoding={name} is unknown" in refused("check", "classify", "a.csv", *QUICK, f"encoding={name}")


@pytest.mark.parametrize("read", [classified, identified])
@pytest.mark.parametrize(("call", "denied"), [("iterdir", "data/red"), ("stat", "data/red/0.jpg"), ("stat", "data")])
def test_a_folder_that_may_not_be_read_is_named(monkeypatch, read, call, denied):
    class_folders("data", 1)
    usual = getattr(Path, call)

    def guarded(path, **options):  # permissions would not stop root
        if path == Path(denied):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), denied)
        return usual(path, **options)

    monkeypatch.setattr(Path, call, guarded)
    with pytest.raises(DataError, match=f"Cannot read {denied}: Permission denied"):
        read("data")


def test_outputs_inside_the_data_are_never_data(run):
    class_folders("data", 4)
    before = classified("data"), identified("data")
    run("train", "classify", "data", "--out", "run", *QUICK)
    assert list(Path("run").rglob("*.png")) or list(Path("run").rglob("*.jpg"))
    Path("run").rename("data/run")
    photo("data/red/masks/0.png", (0, 0, 0)).with_name(PREDICTIONS_MARKER).touch()
    write_record(Path("data/red/.predictions.treadle"), [("masks/0.png", file_hash(Path("data/red"), "masks/0.png"))])
    assert (classified("data"), identified("data")) == before
