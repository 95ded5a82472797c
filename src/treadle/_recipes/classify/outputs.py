"""The files that `treadle predict` writes for `classify`."""

from collections.abc import Sequence
from pathlib import Path

import treadle
from treadle._recipes.classify.job import Classify
from treadle._recipes.destinations import file_in
from treadle._recipes.job import MakeLoader
from treadle._run.files import write_file
from treadle._run.text import csv_lines
from treadle._vision.sheet import contact_sheet, save_picture

_SHOWN, _PICTURED = 10, 48


def predict(job: Classify, trainer: treadle.Trainer, loader: MakeLoader, inputs: Sequence[str], out: Path) -> None:
    table = file_in(out, "predictions.csv", {".csv": b"file,label,p_"})
    sheet, classes = table.with_name(f"{table.stem}-sheet.jpg"), job.facts["classes"]
    images, forward = job.unlabelled(inputs, sheet)
    probabilities = trainer.predict(loader(images), forward)
    if not trainer.is_main:
        return
    rows = [
        (sample.name, classes[int(row.argmax())], *(round(p, 6) for p in row.tolist()))
        for sample, row in zip(images.samples, probabilities, strict=True)
    ]
    header = ("file", "label", *(f"p_{name}" for name in classes))
    write_file(table, csv_lines([header, *rows]), durable=True)
    pictured = range(len(rows))[:: -(-len(rows) // _PICTURED)]
    captions = [f"{max(rows[index][2:]):.0%} {rows[index][1]}" for index in pictured]
    save_picture(contact_sheet([images.image(index) for index in pictured], captions), sheet)
    for name, label, *shares in rows[:_SHOWN]:
        job.say(f"{name}  {label}  {max(shares):.1%}")
    job.say(f"{len(rows):,} prediction(s) in {table}, with pictures in {sheet}")
