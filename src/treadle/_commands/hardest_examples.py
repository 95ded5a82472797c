"""Keeping the picture, the truth and the prediction of a finished run's hardest samples, for its report."""

import base64
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

import treadle
from treadle import _nest, _seeding
from treadle._commands import calibrating
from treadle._commands.trainer_setup import make_loader
from treadle._distributed.devices import join_world
from treadle._recipes.core.explainer import Example, Predict, explainer_of
from treadle._recipes.core.job import Job
from treadle._recipes.core.mixins import Forward
from treadle._recipes.core.recipe import SizedDataset
from treadle._report.folder import RunFolder
from treadle._report.hardest_blocks import EXAMPLES_FILE, HardSample, StoredExample, StoredExamples, read_hardest
from treadle._run.files import to_json
from treadle._run.inventory import inventory_of
from treadle._vision.drawing import as_picture
from treadle._vision.picture_files import encode_picture
from treadle.errors import DataError

_NUM_PER_SPLIT = 8


def save_hardest_examples(
    job: Job, trainer: treadle.Trainer, datasets: Mapping[str, SizedDataset], folder: Path
) -> None:
    """Predict the hardest few of each split. The model should hold the last weights, by whose losses they were chosen.

    Every process must call this.
    """
    explainer = explainer_of(job.recipe)
    calibrating.tune(job, trainer, datasets["val"])  # an example may depend on a threshold
    hardest_by_split = join_world(trainer.device).on_main(partial(_hardest_in, folder))
    examples: dict[str, list[StoredExample]] = {}
    for split, dataset in datasets.items():
        predict = item_predictor(job, trainer, dataset)
        for sample in hardest_by_split.get(split, [])[:_NUM_PER_SPLIT]:
            if not _is_in(dataset, sample):
                continue
            with _seeding.preserving_rng():
                _seeding.reseed((job.settings.seed, "example", sample["index"]))  # a training sample is augmented
                try:
                    example = explainer.example(dataset, sample["index"], predict)
                except DataError:  # its file has gone since. That must not cost the run its scores.
                    continue
            if example:
                examples.setdefault(split, []).append(_to_store(sample, example, explainer.PICTURE_SIDE))
    if examples and trainer.is_main:
        colours = {name: [int(level) for level in colour] for name, colour in explainer.legend_colours().items()}
        content: StoredExamples = {"examples": examples, "colours": colours, "side": explainer.PICTURE_SIDE}
        inventory_of(folder).write_detail(folder / EXAMPLES_FILE, to_json(content).encode())


def item_predictor(job: Job, trainer: treadle.Trainer, dataset: SizedDataset) -> Predict:
    """Return a function that predicts items which are in memory already, in batches like those of the data set."""
    loader = make_loader(job, dataset)

    def predict(items: Sequence[Any], forward: Forward) -> Any:
        def forward_by_index(model: nn.Module, indices: Tensor) -> Any:
            batch = loader.collate_fn([items[index] for index in indices.tolist()])
            return forward(model, _nest.to_device(batch, indices.device))

        # At each pass the Trainer searches all that a loader holds for changes. Indices make that quick.
        return trainer.predict(DataLoader(cast(Dataset, range(len(items))), loader.batch_size or 1), forward_by_index)

    return predict


def _hardest_in(folder: Path) -> dict[str, list[HardSample]]:
    return read_hardest(RunFolder(folder))


def _is_in(dataset: Any, sample: HardSample) -> bool:
    """Return whether the sample is still at its index. A resume may have skipped files."""
    index = sample.get("index", len(dataset))
    if index >= len(dataset):
        return False
    return not hasattr(dataset, "sample_name") or dataset.sample_name(index) == sample["name"]


def _to_store(sample: HardSample, example: Example, side: int) -> StoredExample:
    return {
        "name": sample["name"],
        "loss": sample["loss"],
        "truth": example.truth,
        "prediction": example.prediction,
        "pictures": {caption: _as_base64_jpeg(picture, side) for caption, picture in example.pictures.items()},
    }


def _as_base64_jpeg(image: np.ndarray, side: int) -> str:
    return base64.b64encode(encode_picture(Image.fromarray(as_picture(image, side)))).decode()
