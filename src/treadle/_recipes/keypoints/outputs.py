"""The files that `treadle predict` writes for `keypoints`."""

from collections.abc import Sequence
from pathlib import Path

import treadle
from treadle._recipes.destinations import file_in
from treadle._recipes.job import MakeLoader
from treadle._recipes.keypoints import pictures, prediction
from treadle._recipes.keypoints.job import Keypoints
from treadle._recipes.pictures import spread
from treadle._run.files import write_file
from treadle._vision.sheet import contact_sheet, save_picture, tail

_IN_A_SHEET = 24


def predict(job: Keypoints, trainer: treadle.Trainer, loader: MakeLoader, inputs: Sequence[str], out: Path) -> None:
    usual = "predictions.csv" if job.facts["format"] == "deeplabcut" else "predictions.json"
    path, names = file_in(out, usual, prediction.BEGINNINGS), job.facts["joints"]
    sheet = path.with_name(f"{path.stem}-sheet.jpg")
    crops, forward = job.unlabelled(inputs, sheet)
    figures, found = crops.samples, trainer.predict(loader(crops), forward).double().numpy().round(4)
    if not trainer.is_main:
        return
    if path.suffix.lower() == ".csv":
        content = prediction.as_deeplabcut_table(figures, found, names)
    else:
        content = prediction.as_coco_results(figures, found)
    write_file(path, content, durable=True)
    shown = spread(len(figures), _IN_A_SHEET)
    cells = [pictures.predicted(crops[index], found[index], job.facts) for index in shown]
    save_picture(contact_sheet(cells, [tail(figures[n].name, 26) for n in shown], side=256, key=job.colours()), sheet)
    job.say(f"{len(figures):,} prediction(s) in {path}, with pictures in {sheet}")
