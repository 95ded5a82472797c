"""A `Summed` metric's sums for each sample of a pass. They are sparse, since a sample has seen few of many classes."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from treadle import _nest
from treadle.errors import DataError
from treadle.metrics import Summed

OutputAndTarget = tuple[Any, Any]


class SampleSums(NamedTuple):
    """The sums of each sample of one micro-batch."""

    rows: dict[str, sparse.csr_array]
    """By the sum's name, a flattened row for each sample. Counts are exact in float64."""
    is_pooled: bool
    """Whether the samples could not be told apart, so that the first row holds the sums of all."""


def split_by_sample(pair: OutputAndTarget, num_samples: int) -> list[OutputAndTarget]:
    """Return each sample's output and target, or an empty list unless both have a row for each sample."""
    if num_samples > 1 and all(_nest.has_rows(column, num_samples) for column in pair):
        with suppress(DataError):
            return [_nest.take_samples(pair, slice(row, row + 1), num_samples) for row in range(num_samples)]
    return []


def sums_of(metric: Summed, pair: OutputAndTarget) -> dict[str, Tensor]:
    """Return the sums of this pair alone. It resets the metric."""
    metric.reset()
    metric.update(*pair)
    return metric.state_dict()


def sums_by_sample(
    metric: Summed, sample_pairs: Sequence[OutputAndTarget], batch_sums: Mapping[str, Tensor], num_samples: int
) -> SampleSums:
    """Return each sample's sums if they add up to the micro-batch's `batch_sums`, and else those, pooled.

    An output may have as many rows as the batch has samples by chance, as a confusion matrix may.
    """
    with suppress(Exception):
        per_sample = [sums_of(metric, pair) for pair in sample_pairs]
        stacks = {}
        for key, total in batch_sums.items():
            stacks[key] = torch.stack([sums[key].expand_as(total) if key in sums else total * 0 for sums in per_sample])
        if all(_are_close(stacks[key].sum(0), batch_sums[key]) for key in batch_sums):
            return SampleSums({key: _sparse_rows(stack, num_samples) for key, stack in stacks.items()}, is_pooled=False)
    pooled = {key: _sparse_rows(total[None], num_samples) for key, total in batch_sums.items()}
    return SampleSums(pooled, is_pooled=True)


def concatenate_sums(
    micro_batch_sums: Sequence[SampleSums], micro_batch_sizes: Sequence[int], key: str, num_entries: int
) -> sparse.csr_array:
    """Return the sum called `key` for the whole pass, (samples, entries)."""
    blocks = []
    for sums, size in zip(micro_batch_sums, micro_batch_sizes, strict=True):
        block = sums.rows.get(key, sparse.csr_array((size, num_entries)))  # a micro-batch may lack the sum
        if block.shape[1] < num_entries:  # or give one number for all its entries
            block = block[:, [0] * num_entries]
        blocks.append(block)
    return sparse.vstack(blocks, "csr")


def _sparse_rows(stack: Tensor, num_rows: int) -> sparse.csr_array:
    """Flatten each item of the stack into a row. Any further rows are zero."""
    values = stack.reshape(len(stack), -1).cpu().numpy()
    num_columns = values.shape[1]
    coordinates = np.divmod(np.flatnonzero(values != 0), num_columns)
    return sparse.csr_array((values[coordinates].astype(np.float64), coordinates), shape=(num_rows, num_columns))


def _are_close(total: Tensor, expected: Tensor) -> bool:
    """The tolerance allows for a metric that sums in half precision."""
    error = (total - expected).abs().nan_to_num(0).sum()
    return bool(error <= 1e-6 + 0.02 * expected.abs().nan_to_num(0).sum())
