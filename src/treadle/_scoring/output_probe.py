"""Running a batch of another size, to learn which dimensions of an output are batch dimensions."""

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
from treadle._step.model_calls import restoring_attributes
from treadle._step.strategy import Strategy


def probe_output(
    strategy: Strategy, forward: Callable[[Any, int], Any], micro_batch: MicroBatch | None, feed: Feed | None = None
) -> tuple[Any, int] | None:
    """Return `forward(data, num_samples)` for a batch whose size is not that of `micro_batch`, and that size.

    It returns None if there is no such batch, or the model cannot take it. The model and the random generators are
    left as they were. Every process must call it, and all get the same answer.
    """
    objective = strategy.objective
    local_answer = None
    with (
        _seeding.preserving_rng(objective.device),
        strategy.evaluation_context(),
        objective.evaluating(),
        objective.no_grad_restoring_buffers(),
        restoring_attributes(objective),
        torch.compiler.set_stance("force_eager"),
        suppress(Exception),  # the caller then decides by the batches that it has, or raises an error
    ):
        if micro_batch is not None:
            resized = _batch_of_another_size(micro_batch, feed)
            data = _nest.to_device(_nest.map_tensors(Tensor.clone, resized.data), objective.device)
            output = _nest.map_tensors(Tensor.cpu, forward(data, resized.samples))
            local_answer = (output, resized.samples)
    for answer in strategy.world.gather(local_answer):
        if answer is not None:
            return answer
    return None


def _batch_of_another_size(micro_batch: MicroBatch, feed: Feed | None) -> MicroBatch:
    """Collate a new batch where that is possible, since this batch's own shapes may leave the same doubt."""
    old_size = micro_batch.samples
    new_size = old_size - 1 if old_size > 2 else old_size + 1  # not one, which a model may squeeze away
    if isinstance(feed, MapStyleFeed) and feed.loader.batch_sampler is not None:
        dataset: Any = feed.loader.dataset
        with suppress(Exception):  # a data set may have other keys, or need a worker
            indices = [index % len(dataset) for index in range(new_size)]
            loader = DataLoader(Subset(dataset, indices), new_size, collate_fn=feed.loader.collate_fn)
            with closing(feed_for(loader, 0, World(), torch.device("cpu"), training=False)) as probe_feed:
                collated = probe_feed.first_micro_batch(None)
            if collated is not None and collated.samples not in (0, old_size):
                return collated
    rows = [row % old_size for row in range(new_size)]
    return MicroBatch(_nest.take_samples(micro_batch.data, rows, old_size), 0, new_size)
