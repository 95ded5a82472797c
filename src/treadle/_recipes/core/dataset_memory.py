"""What a run of a user's recipe remembers of its samples, so that it knows them again in other files.

It holds a short digest of each sample, and a few sums of its input by which it is recognised after rounding.
There are always fewer sums than values, so the input cannot be worked out from them.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, TypedDict, TypeGuard

import numpy as np
import torch
from scipy.spatial import KDTree
from torch import Tensor

from treadle._recipes.core.recipe import SizedDataset
from treadle._recipes.core.splitting.record import (
    NO_SPLIT,
    SPLIT_OF_CODE,
    decode_array,
    encode_array,
    reading_record,
    split_code,
)

_SKETCH_LENGTH = 160
_POINT_LENGTH = 8
_ROW = np.dtype([("split", "u1"), ("digest", "V6")])
_MAX_ROWS = 3_000_000
_MAX_POINTS = 300_000
"""Both limits are for a run with all those that it started from, and keep `run.json` within its own."""
_BY_CHANCE = 1e-3
"""About the chance that a new sample is taken for one that was saved anew."""
_MAX_SHARE_OF_SPACING = 0.25


class SampleContent(NamedTuple):
    """What is compared of a sample."""

    digest: bytes
    sketch: np.ndarray
    """The floats of its input, or if they are many their means over stretches. Tokens and codes are not in it."""


class Memory(TypedDict):
    """The samples of one run, as they are stored. Arrays are in base64."""

    rows: str
    points: str
    """The projected sketches of the first rows."""
    mean: list[float]
    spread: list[float]
    trained_groups: list[str]


def content_of_sample(sample: object) -> SampleContent:
    model_input = sample[0] if isinstance(sample, (tuple, list)) and sample else sample
    return SampleContent(digest_of(sample), _sketch(model_input))


def digest_of(sample: object) -> bytes:
    """Return a short digest of all the values in a sample."""
    digest = hashlib.sha256()
    for leaf in _leaves(sample):
        if isinstance(leaf, Tensor):
            leaf = leaf.detach().cpu().to_dense().reshape(-1).contiguous().view(torch.uint8).numpy()
        digest.update(leaf.tobytes() if hasattr(leaf, "tobytes") else repr(leaf).encode())
    return digest.digest()[: _ROW["digest"].itemsize]


def group_of_sample(dataset: SizedDataset, index: int) -> str | None:
    group = dataset.sample_group(index) if hasattr(dataset, "sample_group") else None
    return None if group is None else str(group)


def new_memories(
    samples: Sequence[tuple[str, SampleContent]], trained_groups: set[str], earlier: Sequence[Memory]
) -> list[Memory]:
    """Return a new run's memory, and then those of the runs that it started from, as far as there is room.

    Args:
        samples: the split and the content of each sample.
        trained_groups: the groups of the training samples.
        earlier: the memories of the run in `init_from`. What shaped its weights has shaped this run's too.
    """
    samples = samples[:_MAX_ROWS]
    rows = np.array([(split_code(split), content.digest) for split, content in samples], _ROW)
    sketches = np.array([content.sketch for _, content in samples[:_MAX_POINTS]]).reshape(-1, _SKETCH_LENGTH)
    mean = sketches.mean(0, dtype=float).tolist() if samples else []
    spread = sketches.std(0, dtype=float).tolist() if samples else []
    memory = Memory(
        rows=encode_array(rows),
        points=encode_array(_projected(sketches, mean, spread)) if any(spread) else "",
        mean=mean,
        spread=spread,
        trained_groups=sorted(map(_group_key, trained_groups)) if len(trained_groups) > 1 else [],
    )
    memories = [memory]
    present = set(rows.tolist())
    row_count = len(rows)
    point_count = len(sketches)
    for inherited in earlier:
        inherited_rows, points = _arrays(inherited)
        if present.issuperset(inherited_rows.tolist()) or row_count + len(inherited_rows) > _MAX_ROWS:
            continue
        row_count += len(inherited_rows)
        points = points[: _MAX_POINTS - point_count]
        point_count += len(points)
        memories.append({**inherited, "points": encode_array(points)})
    return memories


def known_splits(contents: Sequence[SampleContent], memories: Sequence[Memory], mode: str) -> list[str | None]:
    """Return for each sample the first of train, val and test that had it. `mode` is the setting `copies`."""
    codes = np.full(len(contents), NO_SPLIT)
    for memory in memories:
        codes = np.minimum(codes, _split_codes(contents, memory, mode))
    return [SPLIT_OF_CODE[code] for code in codes.tolist()]


def trained_count(memory: Memory) -> int:
    return int((_arrays(memory)[0]["split"] == split_code("train")).sum())


def trained_groups_among(groups: set[str], memories: Sequence[Memory]) -> set[str]:
    keys = {key for memory in memories for key in memory["trained_groups"]}
    return {group for group in groups if _group_key(group) in keys}


def _split_codes(contents: Sequence[SampleContent], memory: Memory, mode: str) -> np.ndarray:
    """Return each sample's split code, which is `NO_SPLIT` for a sample that this memory lacks."""
    rows, points = _arrays(memory)
    by_digest = {digest: code for code, digest in sorted(rows.tolist(), reverse=True)}
    codes = np.array([by_digest.get(content.digest, NO_SPLIT) for content in contents], int)
    unknown = np.flatnonzero(codes == NO_SPLIT)
    dimensions = _num_sums(memory["spread"])
    if mode != "near" or not len(unknown) or len(points) < 2 or not dimensions:
        return codes

    distinct, point_of_row = np.unique(points, axis=0, return_inverse=True)
    if len(distinct) < len(points) / 10:  # as with a few flags: a new sample would have one of these inputs too
        return codes
    code_of_point = np.full(len(distinct), NO_SPLIT)
    np.minimum.at(code_of_point, point_of_row.ravel(), rows["split"][: len(points)])
    sketches = np.stack([contents[index].sketch for index in unknown.tolist()])
    tree = KDTree(distinct)
    distances, nearest = tree.query(_projected(sketches, memory["mean"], memory["spread"]))
    # A sample that was saved anew is far nearer to its original than that is to any other sample.
    spacings = tree.query(distinct[nearest], k=[2])[0][:, 0]
    is_near = distances < spacings * min(_BY_CHANCE ** (1 / dimensions), _MAX_SHARE_OF_SPACING)
    codes[unknown[is_near]] = code_of_point[nearest[is_near]]
    return codes


def _num_sums(spread: Sequence[float]) -> int:
    """Return how many sums are kept of an input: about half as many as it has values that vary, and never all."""
    num_values = sum(value > 0 for value in spread)
    return min((num_values + 1) // 2, max(num_values - 1, 0), _POINT_LENGTH)


def _projected(sketches: np.ndarray, mean: Sequence[float], spread: Sequence[float]) -> np.ndarray:
    """Standardise the sketches, and keep a few random sums of each."""
    is_varied = np.array(spread) > 0
    standardised = (sketches - np.array(mean))[:, is_varied] / np.array(spread)[is_varied]
    # NumPy promises the same numbers in every release only for its legacy generator.
    weights = np.random.RandomState(0).standard_normal((_SKETCH_LENGTH, _POINT_LENGTH))
    weights[:, _num_sums(spread) :] = 0
    return (standardised @ weights[is_varied]).clip(-1e30, 1e30).astype("<f4")


def _group_key(group: str) -> str:
    return digest_of(group).hex()


def _arrays(memory: Memory) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and the points."""
    with reading_record():
        rows = decode_array(memory["rows"], _ROW)
        points = decode_array(memory["points"], np.dtype("<f4")).reshape(-1, _POINT_LENGTH)
    return rows, points


def _sketch(model_input: object) -> np.ndarray:
    measured = [leaf for leaf in _leaves(model_input) if _is_measured(leaf)]
    if not measured:
        return np.zeros(_SKETCH_LENGTH, np.float32)
    tensors = [leaf if isinstance(leaf, Tensor) else torch.from_numpy(leaf.copy()) for leaf in measured]
    values = torch.cat([tensor.detach().cpu().float().reshape(-1) for tensor in tensors]).nan_to_num(0, 0, 0)
    if len(values) > _SKETCH_LENGTH:
        values = torch.nn.functional.adaptive_avg_pool1d(values[None], _SKETCH_LENGTH)[0]
    return np.pad(values.numpy(), (0, _SKETCH_LENGTH - len(values)))


def _is_measured(leaf: object) -> TypeGuard[Tensor | np.ndarray]:
    """Return whether it holds measurements. Tokens and codes have no near copies."""
    if isinstance(leaf, Tensor):
        return leaf.layout == torch.strided and (leaf.is_floating_point() or leaf.dtype == torch.uint8)
    return isinstance(leaf, np.ndarray) and leaf.dtype in (np.float32, np.float64, np.uint8)


def _leaves(value: object) -> Iterator[object]:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, (tuple, list)):
        for part in value:
            yield from _leaves(part)
    else:
        yield value
