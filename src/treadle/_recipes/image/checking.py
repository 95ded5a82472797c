"""`treadle check` for an image recipe, and contact sheets of samples as the model sees them."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from PIL.Image import Image
from torch import Tensor

import treadle
from treadle._recipes.image.inspection import BAD_FILES_REMEDY
from treadle._recipes.image.samples import Sample, SampleDataset
from treadle._recipes.image.splits import ImageSplitter
from treadle._vision.parallel import map_catching_data_errors
from treadle._vision.sheet import contact_sheet, shortened_name
from treadle.errors import DataError

if TYPE_CHECKING:
    from treadle._recipes.image.recipe import AnyImageRecipe

T = TypeVar("T", bound=Sample)

_SAMPLES_IN_CHECK = 24
_MAX_SAMPLES_OF_BATCH = 128


def check_images(splitter: ImageSplitter[T], out: Path | None) -> None:
    """Read and split the data as training would, list every problem, and draw some training samples to `out`."""
    recipe = splitter.recipe
    splitter.inspector.max_lines = None
    listed = splitter.list_for_training()
    problems = splitter.find_unusable(listed)
    splitter.inspector.report_unusable(problems)
    splits = splitter.new_splits(listed, allow_one_picture=True)
    train = splitter.datasets(splits)["train"]
    one_per_image = {sample.source: sample for samples in splits.values() for sample in samples}
    sizes = map_catching_data_errors(recipe.image_size_of, one_per_image.values())
    recipe.say(_sizes_in_words([size for size in sizes if isinstance(size, tuple)]))
    recipe.say(f"\n{recipe.balance_table(splits)}\n")
    recipe.model()  # refuses one that cannot be built

    treadle.seed(recipe.settings.seed)
    shown = np.linspace(0, len(train) - 1, _SAMPLES_IN_CHECK).round().astype(int).tolist()
    sheet = _sheet(recipe, [train.samples[index] for index in shown], [train[index] for index in shown])
    out = recipe.save_check_picture(sheet, Path(splitter.data), out)
    recipe.say(f"Training samples, as the model will see them: {out}")

    if problems and not recipe.settings.skip_bad:
        raise DataError(f"{len(problems)} problem(s) would stop training. {BAD_FILES_REMEDY}")
    if "val" in splits:
        recipe.say("Nothing would stop training.")
    else:
        recipe.say("The data is sound, but it holds only one picture. Training needs more.")


def batch_sheet(recipe: AnyImageRecipe[T], dataset: SampleDataset[T], indices: Sequence[int], batch: Any) -> Image:
    """Draw the first samples of a batch, with their labels."""
    samples = [dataset.samples[index] for index in indices[:_MAX_SAMPLES_OF_BATCH]]
    return _sheet(recipe, samples, [_item_of(batch, row) for row in range(len(samples))])


def _sheet(recipe: AnyImageRecipe[T], samples: Sequence[T], items: Sequence[object]) -> Image:
    pictures = []
    captions = []
    for sample, item in zip(samples, items, strict=True):
        picture, caption = recipe.draw_sample(sample, item)
        pictures.append(picture)
        captions.append(caption or shortened_name(sample.name, 30))
    return contact_sheet(pictures, captions, side=256, key=recipe.legend_colours())


def _item_of(batch: Any, row: int) -> object:
    """Undo the collation of tensors, `PerSample` lists, tuples and named tuples for one sample."""
    if isinstance(batch, (Tensor, treadle.PerSample)):
        return batch[row]
    make_tuple = getattr(batch, "_make", tuple)
    return make_tuple(_item_of(field, row) for field in batch)


def _sizes_in_words(sizes: Sequence[tuple[int, int]]) -> str:
    by_area = [f"{width} x {height}" for width, height in sorted(sizes, key=math.prod)]
    if len(set(sizes)) == 1:
        return f"Every image is {by_area[0]}."
    typical = " x ".join(str(statistics.median_low(sides)) for sides in zip(*sizes, strict=True))
    return f"Images are from {by_area[0]} to {by_area[-1]}, and typically {typical}."
