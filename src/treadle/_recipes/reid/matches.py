"""Each query's best matches, as rows and as a picture."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from treadle._recipes.reid.dataset import Sightings
from treadle._vision.bands import visible
from treadle._vision.sheet import contact_sheet, tail

PICTURED = 6
_KEY = {"same identity": (20, 170, 60), "another identity": (225, 40, 40)}


class Matches(NamedTuple):
    query: int
    places: list[int]
    closeness: list[float]


def best_matches(
    images: Sightings, queries: Sequence[int], gallery: Sequence[int], rows: Iterable[np.ndarray], count: int
) -> list[Matches]:
    """By places in `images`. As in the scores, a query's own identity on its own camera is no match."""
    tags, held, found = images.tags.numpy(), np.array(gallery, int), []
    for query, row in zip(queries, rows, strict=True):
        allowed = np.flatnonzero((tags[held, :2] != tags[query, :2]).any(1))
        best = allowed[np.argsort(-row[allowed], kind="stable")[:count]]
        found.append(Matches(query, held[best].tolist(), row[best].tolist()))
    return found


def picture(images: Sightings, found: Sequence[Matches]) -> Image.Image:
    """A row for each query. Where identities are known, a frame says whether a match is right."""
    cells, captions, width = [], [], min(8, *(len(own.places) for own in found))
    is_known = images.samples[found[0].query].group is not None
    for own in found:
        query = images.samples[own.query]
        cells.append(visible(images[own.query][0].numpy()))
        captions.append(f"query {query.group}" if is_known else tail(query.name, 14))
        for place, closeness in zip(own.places[:width], own.closeness, strict=False):
            cell, other = visible(images[place][0].numpy()), images.samples[place]
            if is_known:
                colour = _KEY["same identity" if other.group == query.group else "another identity"]
                cv2.rectangle(cell, (0, 0), np.subtract(cell.shape[1::-1], 1).tolist(), colour, max(len(cell) // 16, 1))
            cells.append(cell)
            captions.append(f"{closeness:.2f} {other.group if is_known else tail(other.name, 10)}")
    return contact_sheet(cells, captions, side=144, columns=width + 1, key=_KEY if is_known else None)
