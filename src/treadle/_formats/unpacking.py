"""Reading MATLAB files, and the limit on what compressed files may unpack to."""

import math
import struct
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

from treadle.errors import DataError

if TYPE_CHECKING:  # `--help` must not wait for it
    import numpy as np

_ALWAYS_ALLOWED_BYTES = 50_000_000
_LARGEST_RATIO = 100
_BLOCK_BYTES = 2**14
_MAT_HEADER_BYTES = 128
_MAT_COMPRESSED = 15
_MAT_NUMBERS = ("double", "single", "int", "uint", "logical")


def check_unpacked(path: Path, size: int) -> None:
    """Raise `DataError` if a compressed file would unpack to over 50 MB and over 100 times its length.

    Args:
        path: The file.
        size: The bytes that its content would take.
    """
    length = path.stat().st_size
    if size > max(_ALWAYS_ALLOWED_BYTES, _LARGEST_RATIO * length):
        raise DataError(
            f"{path} has {length:,} bytes, and would unpack to at least {size / 1e6:,.0f} MB. The limit is "
            f"{_LARGEST_RATIO} times a file's length, or {_ALWAYS_ALLOWED_BYTES / 1e6:.0f} MB. "
            "Save it without compression."
        )


def read_mat(path: Path, name: str) -> "np.ndarray":
    """Return one array of a MATLAB file, as float64.

    Args:
        path: The file. A `DataError` is raised if it is damaged, or would unpack to too much.
        name: The array's variable.
    """
    from scipy.io import loadmat, whosmat
    from scipy.io.matlab import matfile_version

    try:
        version = matfile_version(path)[0]
        if version == 2:
            raise ValueError("it is in MATLAB's format 7.3. Save it with -v7")
        if version == 1:
            _check_compressed_variables(path)
        variables = {variable: (shape, data_type) for variable, shape, data_type in whosmat(path)}
        if name not in variables or not variables[name][1].startswith(_MAT_NUMBERS):
            raise ValueError("it has no array of numbers by that name")
        check_unpacked(path, 8 * math.prod(map(int, variables[name][0])))
        return loadmat(path, variable_names=[name])[name].astype(float, copy=False)
    except DataError:
        raise
    except Exception as error:  # SciPy's reader fails in many ways
        raise DataError(f"Cannot read {name} from {path}: {str(error).rstrip('.')}.") from None


def _check_compressed_variables(path: Path) -> None:
    """Raise if a variable unpacks to too much. SciPy unpacks all that it holds, whatever shape it declares."""
    with path.open("rb") as file:
        byte_order = "<" if file.read(_MAT_HEADER_BYTES).endswith(b"IM") else ">"
        while len(tag := file.read(8)) == 8:
            data_type, length = struct.unpack(f"{byte_order}II", tag)
            end = file.tell() + length
            if data_type == _MAT_COMPRESSED:
                _check_stream(path, file)
            file.seek(end)


def _check_stream(path: Path, file: BinaryIO) -> None:
    stream = zlib.decompressobj()
    size = 0
    while not stream.eof and (block := file.read(_BLOCK_BYTES)):
        size += len(stream.decompress(block))  # at most about a thousand times the block
        check_unpacked(path, size)
