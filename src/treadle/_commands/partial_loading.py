"""A few batches that stand for a whole split. The first ones would not: most sets are sorted by class."""

import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, TypeVar

from treadle._recipes.core.recipe import Recipe, SizedDataset

T = TypeVar("T")


def with_few_batches(recipe: Recipe, dataset: SizedDataset, options: dict[str, Any], count: int) -> dict[str, Any]:
    """Return the `options` of a DataLoader that scores, cut down to `count` batches. They are always the same ones."""
    if options.get("batch_sampler") is not None:
        return options | {"batch_sampler": _spread(list(options["batch_sampler"]), count)}
    sampler = options.get("sampler")
    indices = list(range(len(dataset)) if sampler is None else sampler)
    num_samples = count * (options.get("batch_size") or 1)
    if num_samples >= len(indices):
        return options
    # A recipe that needs several groups in a split compares samples with each other, as retrieval does.
    min_groups = getattr(recipe, "MIN_GROUPS", 1)
    if min_groups > 1:
        return options | {"sampler": _whole_groups(dataset, indices, num_samples, min_groups)}
    return options | {"sampler": _spread(indices, num_samples)}


def _spread(items: Sequence[T], count: int) -> list[T]:
    """Return one item from each of `count` equal stretches. It is a random one, since an order may be periodic."""
    count = min(count, len(items))
    rng = random.Random(0)
    bounds = [number * len(items) // count for number in range(count + 1)]
    return [items[start + int(rng.random() * (stop - start))] for start, stop in pairwise(bounds)]


def _whole_groups(dataset: Any, indices: Sequence[int], num_samples: int, min_groups: int) -> list[int]:
    """Return up to `num_samples` indices, from as many groups as would fill them."""
    members = defaultdict(list)
    for index in indices:
        members[dataset.sample_group(index)].append(index)
    num_groups = max(min_groups, num_samples * len(members) // len(indices))
    chosen = [index for group in _spread(list(members.values()), num_groups) for index in group]
    return _spread(chosen, num_samples)
