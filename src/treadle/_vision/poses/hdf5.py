"""Reading a user's HDF5 file without following it into other files, or unpacking more than it can hold."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from treadle._formats.unpacking import check_unpacked
from treadle._vision.read_errors import as_data_errors

if TYPE_CHECKING:
    import h5py


@contextmanager
def open_hdf5(path: Path) -> Iterator["h5py.File"]:
    """Open a file. Any failure within becomes a `DataError` that names it."""
    import h5py

    with as_data_errors(path), path.open("rb") as stream, h5py.File(stream, "r") as file:
        yield file


def member(file: "h5py.File", name: str) -> "h5py.Group | h5py.Dataset | None":
    """Return a group or an array by its path in the file, or `None` if there is none."""
    import h5py

    node = file
    for part in filter(None, name.split("/")):
        link = node.get(part, getlink=True)
        if link is None:
            return None
        if not isinstance(link, h5py.HardLink):
            raise ValueError(f"its {name} is a link, which may lead to another file")
        node = node[part]
    if isinstance(node, h5py.Dataset) and (node.external or node.is_virtual):
        raise ValueError(f"its {name} lies in another file")
    return node


def read_array(path: Path, array: "h5py.Dataset", row: int | None = None) -> np.ndarray:
    """Return an array of the file at `path`, or one row of it. Even an oversized chunk is unpacked whole."""
    shape = array.shape if row is None else array.shape[1:]
    check_unpacked(path, max(math.prod(shape), math.prod(array.chunks or ())) * array.dtype.itemsize)
    return array[()] if row is None else array[row]


def text(value: str | bytes | np.ndarray) -> str:
    """Return a string in any of the ways that HDF5 writers store one."""
    if isinstance(value, np.ndarray):
        value = value.tobytes().rstrip(b"\0")
    return value if isinstance(value, str) else value.decode()
