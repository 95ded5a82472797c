"""The helper modules of `treadle.recipes` and `treadle.vision`, as a user's recipe meets them."""

import inspect
import pkgutil
from importlib import import_module
from pathlib import Path

import pytest
from PIL import Image
from support.paths import REPOSITORY

from treadle import recipes, vision
from treadle._recipes.core.job import Job
from treadle._recipes.core.recipe import USER_RECIPES
from treadle.errors import DataError, SettingError
from treadle.recipes.tables import HEADINGS, Table, read_text, table_format

HELPERS = {
    name: getattr(import_module(module.name), name)
    for package in (recipes, vision)
    for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    for name in import_module(module.name).__all__
}
COLUMNS = {"file": HEADINGS["image"], "split": HEADINGS["split"], "group": ["patient"]}


def test_the_manual_lists_every_helper():
    page = (REPOSITORY / "docs/recipe-parts.md").read_text("utf-8")
    assert [name for name in HELPERS if f"`{name}`" not in page] == []


def test_every_function_describes_its_arguments():
    undescribed = [
        f"{name}({argument})"
        for name, function in HELPERS.items()
        if inspect.isfunction(function)
        for argument in inspect.signature(function).parameters
        if f"{argument}: " not in (function.__doc__ or "").partition("Args:")[2]
    ]
    assert undescribed == []


@pytest.mark.parametrize(("basic", "groups"), [(False, ["ann", "ann", None]), (True, ["ann", "Ann", "unknown"])])
def test_a_table_has_the_rows_below_its_header_with_their_splits_and_groups(basic, groups):
    header = "File,Set,Patient\n"
    Path("a.csv").write_text(f"A title\n{header}a,training,ann\n{header}b,train,Ann\nc,dev,unknown\n")
    table = Table.read(Path("a.csv"), basic=basic).find_header(COLUMNS, "file")
    assert table.columns == {"file": 0, "split": 1, "group": 2}
    assert [row.line for row in table.rows] == [3, 5, 6]
    assert [table.split_columns().split_of(row) for row in table.rows] == ["train", "train", "val"]
    assert table.groups(table.group_column()) == groups


def test_a_table_refuses_a_long_row_and_finds_no_header_without_the_needed_columns():
    Path("a.csv").write_text("file,size\na,1,5\n")
    whole = Table.read(Path("a.csv"))
    assert whole.find_header(COLUMNS, "file", "split") is None
    with pytest.raises(DataError, match="line 2: it has 3 cells"):
        whole.find_header(COLUMNS, "file")


def test_a_name_tells_the_format_of_a_table():
    formats = {"a.TSV": "text", "a.csv.gz": "gzip", "a.xlsx": "workbook", "~$a.xlsx": None, "a.gz": None}
    assert {name: table_format(Path(name)) for name in formats} == formats


class Writer(recipes.PredictionWriter):
    def rows(self, part, predictions):
        return {}

    def summary(self):
        return ""


def test_a_writer_takes_out_for_its_main_file_only_with_suffixes():
    assert Writer(None, Path("out"), [".json", ".csv"]).files == ["predictions.json"]
    assert Writer(None, Path("out/a.csv"), [".json", ".csv"]).files == ["a.csv"]
    with pytest.raises(SettingError, match="must be a folder"):
        Writer(None, Path("out/a.csv"))


def test_a_writer_claims_no_folder_with_files_of_the_user():
    writer = Writer(None, Path("out"))
    writer.write(Path("out/mine/a.png"), Image.new("RGB", (2, 2)))
    assert Path("out/mine/a.png").read_bytes().startswith(b"\x89PNG")
    with pytest.raises(SettingError, match="did not predict"):
        writer.claim_folder("mine")
    writer.claim_folder("masks")
    writer.finish(Path("staged"), None)
    assert [path.as_posix() for path in Path("staged/masks").iterdir()] == [f"staged/{name}" for name in writer.files]


def test_any_recipe_reads_text_in_the_encoding_of_its_run():
    class Words(recipes.Recipe, recipes.CustomSplits):
        def read(self, data):
            return {"train": read_text(data)}

        model = scoring = read_to_score = check = None

    Path("words.txt").write_text("кошка", "cp1251")
    try:
        assert Job(Words, recipes.Settings(encoding="cp1251"), None, print).read("words.txt") == {"train": "кошка"}
    finally:
        USER_RECIPES.clear()
