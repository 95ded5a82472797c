"""The steps of `Segment` that differ when its labels are shapes: learning from them, splitting, and sampling."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from treadle.errors import DataError
from treadle.recipes.outputs import brief_list, evenly_spaced_indices
from treadle.vision.decoding import map_catching_data_errors, upright_size

from . import drawn_splits, sparse_samples
from .dataset import PairReader
from .drawn_classes import name_drawn_classes
from .map_listing import refuse_mask_as_image
from .masks import IGNORED
from .pair import Pair
from .survey import thickness_and_labelled_share

if TYPE_CHECKING:
    from .recipe import Segment

_MAX_MASKS_TO_MEASURE = 200
_MAX_SPARSE_SHARE = 0.5
_MIN_SAMPLE_THICKNESS = 16
_MAX_SCALE = 4
_MAX_ENLARGED_PIXELS = 64_000_000


def learn(recipe: "Segment", listed: Sequence[Pair], train: Sequence[Pair]) -> float:
    """Note the classes and whether the labels are sparse. Return how many pixels thick the classes are."""
    assert listed[0].drawn
    refuse_mask_as_image(listed[0])
    facts = recipe.facts
    facts.update(name_drawn_classes(listed, recipe.settings, recipe.say))
    for finding in listed[0].drawn.source.findings:
        recipe.add_finding(finding)
    files = PairReader(recipe.cache, facts, recipe.settings)
    measured = [train[index] for index in evenly_spaced_indices(len(train), _MAX_MASKS_TO_MEASURE)]
    masks = (map_catching_data_errors(files.classes, [pair])[0] for pair in measured)  # one at a time, for memory
    thickness, share = thickness_and_labelled_share(mask for mask in masks if isinstance(mask, np.ndarray))
    is_partial = facts["outside"] == IGNORED
    facts["is_sparse"] = is_partial and share < _MAX_SPARSE_SHARE
    if is_partial:
        recipe.add_finding(f"The polygons cover {share:.1%} of the pixels, and only those are trained on and scored.")
    return thickness


def least_scale(thickness: float, num_pixels: int) -> int:
    """Return how far to enlarge images of up to `num_pixels` with sparse labels, or 0 if those are thick enough.

    Of a sample that is a few pixels across, a network would learn the surroundings, and not the ground itself.
    """
    scale = min(round(_MIN_SAMPLE_THICKNESS / thickness), _MAX_SCALE, math.isqrt(_MAX_ENLARGED_PIXELS // num_pixels))
    return scale if scale > 1 else 0


def split_lone_image(recipe: "Segment", lone: Pair, shares: Mapping[str, float]) -> list[Pair]:
    """Split the only training image: by its shapes if they are sparse, and otherwise into strips."""
    facts = recipe.facts
    size = upright_size(lone.image)
    if lone.drawn is None:
        if "strips" not in facts:
            raise DataError(f"The run was trained on polygons of {lone.image}, and cannot tell them in {lone.mask}.")
        strips = facts["strips"].items()
        return [
            replace(lone, split=split, columns=(left / size[0], right / size[0])) for split, (left, right) in strips
        ]
    has_own_splits = lone.drawn.splits and facts["outside"] == IGNORED
    if "strips" in facts or not (facts["is_sparse"] or has_own_splits or "polygon_splits" in facts):
        return drawn_splits.split_between_polygons(lone, size[0], shares, facts, recipe.say)
    settings = recipe.settings
    seed = settings.seed if settings.split_seed is None else settings.split_seed
    is_first_time = "polygon_splits" not in facts
    fold = drawn_splits.Fold(settings.fold or 1, settings.folds) if settings.folds else None
    pairs = drawn_splits.split_by_polygon(lone, size, shares, seed, facts, fold)
    if is_first_time and len(pairs) > 1:
        counts = ", ".join(f"{pair.drawn.label_counts.total():,} {pair.split}" for pair in pairs if pair.drawn)
        recipe.say(f"There is one image to train on, so its polygons are split: {counts}.")
    return pairs


def samples_of(recipe: "Segment", pairs: Sequence[Pair], files: PairReader, *, is_training: bool) -> Sequence[Pair]:
    """Return what is worth training on or scoring in a split. The training split must come first."""
    facts = recipe.facts
    if is_training and not recipe.settings.shared_groups:
        names = {pair.name for pair in pairs if pair.drawn and (pair.drawn.shared_ground or pair.drawn.shared_shapes)}
        facts["trained_neighbours"] = sorted(names.union(facts.get("trained_neighbours", ())))
    samples = without_trained_ground(recipe, pairs)
    if facts.get("is_sparse") and is_training:
        samples = sparse_samples.aimed_at_labels(samples, files, recipe.settings.image_size)
    elif facts.get("is_sparse"):
        samples = sparse_samples.windows_to_score(samples, files)
    if all(files.classes(pair).min() == IGNORED for pair in samples):
        raise DataError(
            f"The {pairs[0].split or 'scored'} split ({brief_list([pair.name for pair in pairs])}) has no labelled "
            "pixel, apart from any that training has too. Label more of it, or merge the images into one."
        )
    return samples


def without_trained_ground(recipe: "Segment", pairs: Sequence[Pair]) -> Sequence[Pair]:
    """Return the pairs, with what the held-out ones share with training images as unlabelled."""
    trained_names = set(recipe.facts.get("trained_neighbours", ()))
    if not trained_names:
        return pairs
    is_sparse = recipe.facts.get("is_sparse", False)
    return [drawn_splits.without_trained_ground(pair, trained_names, is_sparse=is_sparse) for pair in pairs]
