"""What every record of a run's samples has in common: a byte for each sample's split, and arrays in `run.json`.

What is recorded of a sample, and how a near copy is recognised, depends on the kind of data. See `image/manifest.py`
for images, and `core/dataset_memory.py` for the samples of a user's recipe.
"""

import base64
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import numpy as np

from treadle._recipes.core.splits import SPLIT_NAMES
from treadle.errors import RunError

SPLIT_OF_CODE = (*SPLIT_NAMES, None)
"""A record stores a split as its index here. Of several codes the lowest counts, as in `first_split`."""
NO_SPLIT = SPLIT_OF_CODE.index(None)


def split_code(split: str | None) -> int:
    """Return the byte that stands for a split. `None` is for a sample that was left out."""
    return SPLIT_OF_CODE.index(split)


def first_split(splits: Iterable[str | None]) -> str | None:
    """Return the first of train, val and test among them: a sample counts as trained on if any copy of it was."""
    return min(splits, key=split_code, default=None)


def encode_array(array: np.ndarray, *, compress: bool = False) -> str:
    """Return an array's bytes as text that JSON can hold."""
    content = array.tobytes()
    return base64.b64encode(zlib.compress(content) if compress else content).decode()


def decode_array(text: str, dtype: np.dtype) -> np.ndarray:
    """Return the flat array that `encode_array` was given."""
    return np.frombuffer(base64.b64decode(text), dtype)


def decode_compressed_array(text: str, dtype: np.dtype, max_length: int) -> np.ndarray:
    """Return the flat array that `encode_array` compressed. No more than `max_length` items are unpacked."""
    content = zlib.decompressobj().decompress(base64.b64decode(text), max_length * dtype.itemsize)
    return np.frombuffer(content, dtype)


@contextmanager
def reading_record() -> Iterator[None]:
    """Within this block, the errors that a damaged record causes become a `RunError`."""
    try:
        yield
    except (LookupError, StopIteration, TypeError, ValueError, zlib.error):
        raise RunError("The run's run.json is damaged: its list of samples cannot be read.") from None
