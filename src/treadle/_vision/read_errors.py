"""Refusing an image file that is damaged or too large, with a `DataError` that names it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from treadle.errors import DataError

MAX_PIXELS = 500_000_000
"""Above 20,000 x 20,000, the largest tiles of aerial sets. An image of over four bands may have fewer in proportion."""


@contextmanager
def as_data_errors(path: Path) -> Iterator[None]:
    """Turn any failure to read into a `DataError` that names the file."""
    try:
        yield
    except (DataError, MemoryError):  # too little memory is no fault of the file
        raise
    except Exception as error:  # each decoder fails in its own way
        raise DataError(f"{path} cannot be read: {getattr(error, 'strerror', None) or error}.") from None


def check_size(path: Path, width: int, height: int, num_bands: int = 1) -> None:
    """Raise a `DataError` if an image of this size is over `MAX_PIXELS`."""
    if width * height * max(num_bands / 4, 1) <= MAX_PIXELS:
        return
    size = f"{width:,} x {height:,}"
    if num_bands > 4:
        size += f" x {num_bands}"
    raise DataError(f"{path}, at {size}, is over the limit of {MAX_PIXELS:,} pixels. Cut it into tiles.")
