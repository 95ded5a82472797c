"""A summed metric's sums for each sample of a pass. They are sparse, since a sample has seen few of many classes."""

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

Pair = tuple[Any, Any]


class SampleSums(NamedTuple):
    """Those of one micro-batch."""

    rows: dict[str, sparse.csr_array]
    """By the sum's name, a flattened row for each sample. Counts are exact in float64."""
    is_whole: bool
    """Whether the samples could not be told apart, so that the first row holds the sums of all."""


def pairs_by_sample(pair: Pair, samples: int) -> list[Pair]:
    """Each sample's output and target, if both have a row for each."""
    if samples > 1 and all(_nest.has_rows(column, samples) for column in pair):
        with suppress(DataError):
            return [_nest.take(pair, slice(row, row + 1), samples) for row in range(samples)]
    return []


def sums_of(metric: Summed, pair: Pair) -> dict[str, Tensor]:
    metric.reset()
    metric.update(*pair)
    return metric.state_dict()


def sums_by_sample(metric: Summed, pairs: Sequence[Pair], whole: Mapping[str, Tensor], samples: int) -> SampleSums:
    """Each sample's sums if they add up to the micro-batch's, which are `whole`, and else those alone.

    An output may have as many rows as the batch has samples by chance, as a confusion matrix may.
    """
    with suppress(Exception):
        each = [sums_of(metric, pair) for pair in pairs]
        stacks = {
            key: torch.stack([sums[key].expand_as(total) if key in sums else total * 0 for sums in each])
            for key, total in whole.items()
        }
        if all(_are_close(stacks[key].sum(0), whole[key]) for key in whole):
            return SampleSums({key: _sparse_rows(stack, samples) for key, stack in stacks.items()}, is_whole=False)
    return SampleSums({key: _sparse_rows(total[None], samples) for key, total in whole.items()}, is_whole=True)


def joined(parts: Sequence[SampleSums], sizes: Sequence[int], key: str, length: int) -> sparse.csr_array:
    """One sum's rows for the whole pass. A micro-batch may lack the sum, or give one number for all its entries."""
    blocks = [part.rows.get(key, sparse.csr_array((size, length))) for part, size in zip(parts, sizes, strict=True)]
    return sparse.vstack([block[:, [0] * length] if block.shape[1] < length else block for block in blocks], "csr")


def _sparse_rows(stack: Tensor, samples: int) -> sparse.csr_array:
    values = stack.reshape(len(stack), -1).cpu().numpy()
    places = np.divmod(np.flatnonzero(values != 0), values.shape[1])
    return sparse.csr_array((values[places].astype(np.float64), places), shape=(samples, values.shape[1]))


def _are_close(total: Tensor, expected: Tensor) -> bool:
    """The tolerance allows for a metric that sums in half precision."""
    error = (total - expected).abs().nan_to_num(0).sum()
    return bool(error <= 1e-6 + 0.02 * expected.abs().nan_to_num(0).sum())
