"""Splitting shapes, so that none is both trained on and scored."""

import hashlib
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from treadle.errors import DataError
from treadle.vision.annotations import Shape

from .drawn_masks import burn
from .facts import SegmentFacts
from .pair import Pair

_NO_SHAPE = -1
_MAX_WIDENING = 0.5
"""A strip may grow by this share of its width, if its edge then cuts fewer shapes."""

_Splits = dict[Shape, str]


class Fold(NamedTuple):
    """The fold of a cross-validation that is held out as the test split."""

    number: int
    num_folds: int


def split_by_polygon(
    lone: Pair, size: tuple[int, int], shares: Mapping[str, float], seed: int, facts: SegmentFacts, fold: Fold | None
) -> list[Pair]:
    """Return the image once for each split, with only that split's shapes. A new run notes them in `facts`."""
    mask = lone.drawn
    assert mask
    stored = facts.get("polygon_splits")
    if stored and stored["digest"] != mask.digest:
        splits = _as_before(mask.shapes, stored["bounds"], tests_new_ground=fold is None)
    else:
        splits = _hold_out_polygons(lone, size, shares, seed, fold)
    if not stored:
        bounds = defaultdict(list)
        for shape, split in splits.items():
            bounds[split].append(_rounded_bounds(shape))
        facts["polygon_splits"] = {"digest": mask.digest, "bounds": dict(bounds)}
    return [
        replace(lone, split=split, drawn=mask.without({shape for shape in mask.shapes if splits.get(shape) != split}))
        for split in sorted(set(splits.values()))
    ]


def split_between_polygons(
    lone: Pair, width: int, shares: Mapping[str, float], facts: SegmentFacts, say: Callable[[str], None]
) -> list[Pair]:
    """Return strips of the image. A shape that an edge cuts is labelled only in the strip that has its centre."""
    mask = lone.drawn
    assert mask
    if mask.splits:
        raise DataError(
            f"The polygons on {lone.image} have splits of their own, but what lies between them has none. Pass "
            "outside=unlabelled if they are samples, or named_splits=false to hold out a strip of the image."
        )
    shapes = [shape for shape in mask.shapes if shape.label is not None]
    spans = np.array([shape.bounds()[::2] for shape in shapes]).reshape(-1, 2).clip(0, width)
    centres = spans.mean(1).clip(max=width - 0.5)
    if "strips" not in facts:
        facts["strips"] = {}
        right = width
        for split, share in shares.items():
            left = _strip_edge(spans[centres < right], right, share)
            facts["strips"][split] = [left, right]
            right = left
            say(f"There is one image to train on, so a strip on its right is held out as {split}.")
        facts["strips"]["train"] = [0, right]
    strips = []
    for split, (left, right) in facts["strips"].items():
        elsewhere = {shape for shape, centre in zip(shapes, centres, strict=True) if not left <= centre < right}
        strips.append(replace(lone, split=split, columns=(left / width, right / width), drawn=mask.without(elsewhere)))
    return strips


def without_trained_ground(pair: Pair, trained_names: Collection[str], *, is_sparse: bool) -> Pair:
    """Return a held-out image with what training images also show as unlabelled: their ground, and sparse shapes."""
    mask = pair.drawn
    if mask is None or pair.name in trained_names:
        return pair
    ground = [outline for name, outline in mask.shared_ground.items() if name in trained_names]
    shapes = {shape for shape, names in mask.shared_shapes.items() if any(name in trained_names for name in names)}
    kept = mask.without(shapes if is_sparse else ())
    return replace(pair, drawn=replace(kept, shapes=[*kept.shapes, *ground]))


def _hold_out_polygons(
    lone: Pair, size: tuple[int, int], shares: Mapping[str, float], seed: int, fold: Fold | None
) -> _Splits:
    """Hold out any fold. Of the rest, hold out a share of each class's shapes: at least one, but never its largest."""
    mask = lone.drawn
    assert mask
    splits = {shape: mask.splits.get(shape, "train") for shape in mask.shapes if shape.label is not None}
    if fold:
        if "test" in splits.values():
            raise DataError(
                f"{lone.mask} has test polygons of its own, which folds cannot keep aside on one image. Pass "
                "named_splits=false to deal them to the folds too, or leave folds out."
            )
        splits = dict.fromkeys(splits, "train")
    shares = {split: share for split, share in shares.items() if split not in splits.values()}
    by_label = defaultdict(list)
    for region in _regions(lone, size):
        if all(splits[shape] == "train" for shape in region):
            by_label[region[0].label].append(region)
    for regions in by_label.values():
        regions.sort(key=lambda region: hashlib.sha256(ascii((seed, _rounded_bounds(region[0]))).encode()).digest())
    if fold:
        splits |= dict.fromkeys(_shapes_in_fold(list(chain(*by_label.values())), fold, lone), "test")
    for of_label in by_label.values():
        regions = [region for region in of_label if splits[region[0]] == "train"]
        if not regions:
            continue
        largest = max(regions, key=lambda region: round(sum(shape.area() for shape in region), 2))
        others = [region for region in regions if region is not largest]
        for split, share in shares.items():
            for _ in range(min(max(1, round(share * len(regions))), len(others))):
                splits |= dict.fromkeys(others.pop(), split)
    if missing := [split for split in shares if split not in splits.values()]:
        raise DataError(
            f"{lone.mask} has too few separate polygons on {lone.image} to hold any out as {missing[0]}. "
            f"Draw at least {len(shares) + (3 if fold else 1)} of each class, apart from each other."
        )
    return splits


def _shapes_in_fold(regions: Sequence[Sequence[Shape]], fold: Fold, lone: Pair) -> list[Shape]:
    """Deal the regions in turn. They come class by class, so each fold gets its share of every class."""
    if len(regions) < fold.num_folds:
        raise DataError(
            f"folds={fold.num_folds} needs as many separate polygons, and {lone.mask} has {len(regions):,} on "
            f"{lone.image}."
        )
    return list(chain(*regions[fold.number - 1 :: fold.num_folds]))


def _regions(lone: Pair, size: tuple[int, int]) -> list[list[Shape]]:
    """Return the sets of shapes of one class whose pixels touch. A shape without a pixel is in none."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    assert lone.drawn
    shapes = lone.drawn.shapes
    indices = [_NO_SHAPE if shape.label is None else index for index, shape in enumerate(shapes)]
    owners = burn(np.full(size[::-1], _NO_SHAPE, np.int32), shapes, indices, lone.mask)
    neighbours = [
        (owners[:, 1:], owners[:, :-1]),
        (owners[1:], owners[:-1]),
        (owners[1:, 1:], owners[:-1, :-1]),
        (owners[1:, :-1], owners[:-1, 1:]),
    ]
    links: set[tuple[int, int]] = set()
    for first, second in neighbours:
        is_border = (first != second) & (first != _NO_SHAPE) & (second != _NO_SHAPE)
        links.update(zip(first[is_border].tolist(), second[is_border].tolist(), strict=True))
    ends = np.array([link for link in links if shapes[link[0]].label == shapes[link[1]].label], int).reshape(-1, 2)
    graph = coo_array((np.ones(len(ends)), tuple(ends.T)), shape=(len(shapes), len(shapes)))
    _, region_of = connected_components(graph, directed=False)
    regions = defaultdict(list)
    for index in np.unique(owners[owners != _NO_SHAPE]).tolist():
        regions[region_of[index]].append(shapes[index])
    return list(regions.values())


def _as_before(
    shapes: Sequence[Shape], bounds: Mapping[str, Sequence[Sequence[int]]], *, tests_new_ground: bool
) -> _Splits:
    """Return the splits of shapes that have changed since the run began. One on new ground is in test, or in none."""
    split_at = {tuple(box): split for split in ("test", "val", "train") for box in bounds.get(split, ())}
    boxes = {split: np.array(bounds.get(split, ())).reshape(-1, 4) for split in ("train", "val", "test")}
    splits = {}
    for shape in shapes:
        box = _rounded_bounds(shape)
        touched = (
            split for split, old in boxes.items() if ((old[:, :2] < box[2:]) & (old[:, 2:] > box[:2])).all(1).any()
        )
        split = split_at.get(tuple(box)) or next(touched, "test" if tests_new_ground else None)
        if split and shape.label is not None:
            splits[shape] = split
    return splits


def _rounded_bounds(shape: Shape) -> list[int]:
    """Return the first column and row whose centres may be in a shape, and those after the last."""
    return [round(edge + 1e-4) for edge in shape.bounds()]


def _strip_edge(spans: np.ndarray, right: int, share: float) -> int:
    """Return the left edge of a strip that has its share of the columns and of the shapes, and cuts few of them."""
    left = round(right * (1 - share))
    if len(spans) > 1:
        centres = np.sort(spans.mean(1))
        left = min(left, int(centres[-min(max(1, round(share * len(spans))), len(spans) - 1)]))
    left = max(min(left, right - 1), 1)
    edges = np.arange(left, max(left - round((right - left) * _MAX_WIDENING), 1) - 1, -1)
    if len(spans) > 1:  # a shape must stay for training
        edges = edges[(edges > spans.mean(1).min()) | (edges == left)]
    num_cut = np.searchsorted(np.sort(spans[:, 0]), edges) - np.searchsorted(np.sort(spans[:, 1]), edges, "right")
    return int(edges[num_cut.argmin()])
