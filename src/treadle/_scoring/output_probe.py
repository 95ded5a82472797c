"""Running a batch of another size, to learn which lengths of an output follow the number of samples."""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from treadle import _nest, _seeding
from treadle._data.batch import MicroBatch
from treadle._data.feeds import Feed, feed_for
from treadle._data.map_style import MapStyleFeed
from treadle._distributed.world import World
from treadle._step.model_calls import keeping_attributes
from treadle._step.strategy import Strategy


def probe_output(
    strategy: Strategy, run: Callable[[Any, int], Any], part: MicroBatch | None, feed: Feed | None = None
) -> tuple[Any, int] | None:
    """What `run(batch, samples)` gives for a batch whose size is not that of `part`, and that size.

    It gives None if there is no such batch, or the model cannot take it. The model and the random generators are left
    as they were. Every process must call it, and all get the same answer.
    """
    objective = strategy.objective
    found = None
    with (
        _seeding.preserved(objective.device),
        strategy.scoring(),
        objective.evaluating(),
        objective.leaving_no_trace(),
        keeping_attributes(objective),
        torch.compiler.set_stance("force_eager"),
        suppress(Exception),  # the caller then decides by the batches that it has, or refuses
    ):
        other = None if part is None else _of_another_size(part, feed)
        if other is not None:
            batch = _nest.to_device(_nest.map_tensors(Tensor.clone, other.data), objective.device)
            found = _nest.map_tensors(Tensor.cpu, run(batch, other.samples)), other.samples
    return next(filter(None, strategy.world.gather(found)), None)


def _of_another_size(part: MicroBatch, feed: Feed | None) -> MicroBatch:
    """Collated anew where that is possible, since the batch's own shapes may leave the same doubt."""
    size = part.samples - 1 if part.samples > 2 else part.samples + 1  # not one, which a model may squeeze away
    if isinstance(feed, MapStyleFeed) and feed.loader.batch_sampler is not None:
        dataset: Any = feed.loader.dataset
        with suppress(Exception):  # a data set may have other keys, or need a worker
            indices = [index % len(dataset) for index in range(size)]
            loader = DataLoader(Subset(dataset, indices), size, collate_fn=feed.loader.collate_fn)
            with closing(feed_for(loader, 0, World(), torch.device("cpu"), training=False)) as probe_feed:
                other = probe_feed.first(None)
            if other is not None and other.samples not in (0, part.samples):
                return other
    return MicroBatch(_nest.take(part.data, [row % part.samples for row in range(size)], part.samples), 0, size)
