"""The files that `treadle predict` writes for `handpose`."""

from collections.abc import Sequence
from pathlib import Path

import treadle
from treadle._recipes.destinations import require_folder
from treadle._recipes.handpose import pictures
from treadle._recipes.handpose.job import Handpose, joints_of
from treadle._recipes.job import MakeLoader
from treadle._recipes.pictures import spread
from treadle._run.files import write_file
from treadle._run.text import csv_lines
from treadle._vision.sheet import contact_sheet, save_picture, tail


def predict(job: Handpose, trainer: treadle.Trainer, loader: MakeLoader, inputs: Sequence[str], out: Path) -> None:
    require_folder(out)
    names, sheet = job.facts["joints"], out / "predicted.jpg"
    crops = job.unlabelled(inputs, sheet)[0]
    frames, joints = crops.samples, trainer.predict(loader(crops), joints_of).double().round(decimals=3)
    if not trainer.is_main:
        return
    lines = (" ".join(map(str, own.flatten().tolist())) + "\n" for own in joints[..., :3])
    write_file(out / "predicted.txt", "".join(lines).encode())
    rows = ([frame.name, *own.flatten().tolist()] for frame, own in zip(frames, joints[..., :6], strict=True))
    write_file(
        out / "predicted.csv",
        csv_lines([["predicted_for", *(f"{n}_{axis}" for n in names for axis in "uvdxyz")], *rows]),
    )
    shown = spread(len(frames), 24)
    cells = job.posed(job.dataset([frames[n] for n in shown], augment=False), joints[shown][..., 6:])
    save_picture(
        contact_sheet(cells, [tail(frames[n].name, 26) for n in shown], side=pictures.SIDE, key=job.colours()),
        sheet,
    )
    job.say(f"{len(frames):,} prediction(s) in {out / 'predicted.txt'} and .csv, with pictures in {sheet}")
