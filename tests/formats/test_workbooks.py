"""A workbook or a packed table gives the rows that the same table gives as CSV, or is refused with the cause."""

import datetime
import gzip
import zipfile
from pathlib import Path

import openpyxl
import pytest

from treadle._formats import unpacking, workbooks
from treadle._formats.tables import read_rows
from treadle.errors import DataError

PATH = Path("t.xlsx")


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def edit_sheet(old, new):
    with zipfile.ZipFile(PATH) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    assert old in members["xl/worksheets/sheet1.xml"]
    with zipfile.ZipFile(PATH, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content.replace(old, new))


def test_cells_read_as_in_a_csv():
    day = datetime.date(2024, 2, 1)
    book = workbook(
        ["A title"],
        [],
        [" Käfer ", 7, 7.0, 0.1 + 0.2, -1.5, True, False, 123456789012345],
        [day, datetime.datetime(2024, 2, 1), datetime.time(9, 5), datetime.timedelta(hours=26), None, 7, "#N/A"],
    )
    book.active["F4"].number_format = "000"
    book.active["K9"].number_format = "0.0"
    book.save(PATH)
    Path("t.csv").write_text(
        "A title,,,,,,,\n,,,,,,,\nKäfer,7,7,0.3,-1.5,TRUE,FALSE,123456789012345\n"
        "2024-02-01,2024-02-01 00:00:00,09:05:00,26:00:00,,007,#N/A,\n",
        "utf-8",
    )
    assert read_rows(PATH) == read_rows(Path("t.csv"))


def test_empty_and_hidden_sheets_do_not_count_but_a_second_table_is_ambiguous():
    book = workbook()
    book.save(PATH)
    assert read_rows(PATH) == []
    book.create_sheet("labels").append(["a", "b"])
    book.create_sheet("choices").append(["cat"])
    book.save(PATH)
    with pytest.raises(DataError, match="2 sheets with data: labels, choices"):
        read_rows(PATH)
    book["choices"].sheet_state = "hidden"
    book.save(PATH)
    assert read_rows(PATH) == [(1, ["a", "b"])]


def test_a_formula_gives_its_stored_result_and_is_refused_without_one():
    workbook(["a", "=1+1"]).save(PATH)
    with pytest.raises(DataError, match="cell B1: the formula has no stored result"):
        read_rows(PATH)
    edit_sheet(b"<v />", b"<v>2</v>")
    assert read_rows(PATH) == [(1, ["a", "2"])]


def test_a_range_that_is_stated_too_small_cuts_nothing():
    workbook(["a", "b"], [1, 2]).save(PATH)
    edit_sheet(b'ref="A1:B2"', b'ref="A1:A1"')
    assert read_rows(PATH) == [(1, ["a", "b"]), (2, ["1", "2"])]


def test_damaged_and_old_workbooks_are_refused():
    workbook(["a", "b"]).save(PATH)
    edit_sheet(b"</sheetData>", b"")
    for content in (PATH.read_bytes(), PATH.read_bytes()[:900], b"a,b\n", b""):
        PATH.write_bytes(content)
        with pytest.raises(DataError, match=r"t\.xlsx cannot be read as an Excel workbook"):
            read_rows(PATH)
    with pytest.raises(DataError, match=r"format \.xls, which is not read\. Save it as \.xlsx"):
        read_rows(PATH.rename("t.xls"))
    with pytest.raises(DataError, match="No such file"):
        read_rows(PATH)


def test_a_packed_table_is_read_unless_it_is_damaged():
    path = Path("t.csv.gz")
    packed = gzip.compress("a;b\r\nKäfer;2\r\n".encode("utf-8-sig"))
    path.write_bytes(packed)
    assert read_rows(path) == [(1, ["a", "b"]), (2, ["Käfer", "2"])]
    for content in (packed[:-9], b"a,b\n", packed[:12] + b"\xff" * 20):
        path.write_bytes(content)
        with pytest.raises(DataError, match=r"Cannot unpack t\.csv\.gz"):
            read_rows(path)


def test_what_unpacks_to_too_much_is_refused(monkeypatch):
    monkeypatch.setattr(unpacking, "_ALWAYS_ALLOWED_BYTES", 1000)
    monkeypatch.setattr(unpacking, "_LARGEST_RATIO", 1)
    workbook(["a", "b"]).save(PATH)
    Path("t.csv.gz").write_bytes(gzip.compress(b"a,b\n" * 1000))
    for path in (PATH, Path("t.csv.gz")):
        with pytest.raises(DataError, match="would unpack to"):
            read_rows(path)


def test_a_small_file_cannot_stand_for_a_huge_sheet(monkeypatch):
    monkeypatch.setattr(workbooks, "_MAX_ROWS", 100)
    monkeypatch.setattr(workbooks, "_MAX_CELLS", 20_000)
    for old, new in ((b'<row r="3"', b'<row r="3000000000000"'), (b'r="A1"', b'r="XFD1"')):
        workbook(["a"], ["b"], ["c"]).save(PATH)
        edit_sheet(old, new)
        with pytest.raises(DataError, match=r"t\.xlsx has a sheet of over"):
            read_rows(PATH)
