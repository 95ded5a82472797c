"""The files that `treadle predict` writes for `segment`."""

from collections.abc import Sequence
from pathlib import Path

import treadle
from treadle._recipes.job import MakeLoader
from treadle._recipes.segment import prediction
from treadle._recipes.segment.job import Segment
from treadle._run.files import replacing
from treadle._run.text import csv_lines


def predict(job: Segment, trainer: treadle.Trainer, loader: MakeLoader, inputs: Sequence[str], out: Path) -> None:
    images, classes = job.unlabelled(inputs)[0], job.facts["classes"]
    prediction.claim(out)
    writer = prediction.Writer(images, job.facts, [*job.colours().values()], job.settings, out)
    shares = trainer.predict(loader(images), writer).round(decimals=6).tolist()
    if trainer.is_main:
        rows = [(str(sample.image), *own) for sample, own in zip(images.samples, shares, strict=True)]
        with replacing(out / "shares.csv") as file:
            file.write(csv_lines([("file", *classes), *rows]))
    job.say(f"{len(images):,} mask(s) in {out / 'masks'}, with pictures in {out / 'overlays'}")
