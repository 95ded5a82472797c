"""Uploading a log as it grows: what is new becomes one more piece, and small pieces are merged now and then."""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

from treadle._remote.index import Piece

_MAX_PIECE_BYTES = 1 << 23


def matching_pieces(path: Path, pieces: Sequence[Piece]) -> list[Piece]:
    """Return the first pieces, as far as the log still has their content. A resume may have cut it back."""
    matching = []
    with path.open("rb") as file:
        for piece in pieces:
            if piece.size > _MAX_PIECE_BYTES or hashlib.sha256(file.read(piece.size)).hexdigest() != piece.sha256:
                break
            matching.append(piece)
    return matching


def extend_pieces(path: Path, size: int, pieces: list[Piece], write: Callable[[bytes], Piece]) -> None:
    """Upload the log up to `size`, and change `pieces` to match.

    A last piece that is no larger than what is new is written again with it. So there are few pieces, and each byte
    is sent only a few times.
    """
    start = sum(piece.size for piece in pieces)
    while pieces and pieces[-1].size <= size - start <= _MAX_PIECE_BYTES - pieces[-1].size:
        start -= pieces.pop().size
    with path.open("rb") as file:
        file.seek(start)
        for offset in range(start, size, _MAX_PIECE_BYTES):
            length = min(_MAX_PIECE_BYTES, size - offset)
            content = file.read(length)
            if len(content) < length:
                raise OSError(f"{path} has become shorter")
            pieces.append(write(content))
