"""Workbooks and compressed tables give the plain file's series."""

import gzip
from pathlib import Path

import openpyxl
from support.series import series
from support.subjects import table, visits


def test_a_workbook_and_compressed_files_per_subject():
    rows = visits(24)
    clean = series(table(rows))
    Path("packed").mkdir()
    for subject in range(24):
        path = table([row[1:5] for row in rows if row[0] == subject], "day,pulse,sugar,sex", "plain.csv")
        Path(f"packed/{subject}.csv.gz").write_bytes(gzip.compress(path.read_bytes()))
    workbook = openpyxl.Workbook()
    for row in [["id", "label"], *([subject, subject % 2] for subject in range(24))]:
        workbook.active.append(row)
    workbook.save("packed/labels.xlsx")
    assert series("packed") == clean
