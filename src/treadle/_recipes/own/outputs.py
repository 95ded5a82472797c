"""The files that `treadle predict` writes for a user's recipe."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

import treadle
from treadle._recipes.destinations import file_in
from treadle._recipes.job import MakeLoader
from treadle._recipes.own.job import OwnJob
from treadle._run.files import write_file
from treadle._run.text import csv_lines
from treadle.errors import SettingError


def predict(job: OwnJob, trainer: treadle.Trainer, loader: MakeLoader, inputs: Sequence[str], out: Path) -> None:
    table = file_in(out, "predictions.csv", {".csv": b"sample,output_0"})
    dataset, forward = job.unlabelled(inputs)
    outputs = trainer.predict(loader(dataset), forward)
    if not isinstance(outputs, Tensor):
        raise SettingError(f"predict writes a row for each sample, so {job.name} must give one tensor.")
    if trainer.is_main:
        rows = [(dataset.sample_name(index), *own.flatten().tolist()) for index, own in enumerate(outputs)]
        header = "sample", *(f"output_{number}" for number in range(outputs[0].numel()))
        write_file(table, csv_lines([header, *rows]), durable=True)
        job.say(f"{len(rows):,} prediction(s) in {table}")
