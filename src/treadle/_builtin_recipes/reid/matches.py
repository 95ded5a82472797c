"""Each query's best matches in the gallery, as a list and as a picture."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from treadle.vision.drawing import as_picture, contact_sheet, shortened_name

from .dataset import CAMERA, IDENTITY, Sightings

MAX_DRAWN_MATCHES = 8
"""For each query."""
_FRAME_COLOURS = {"same identity": (20, 170, 60), "another identity": (225, 40, 40)}


class Matches(NamedTuple):
    """One query's matches, the best first. `query` and `indices` are indices into the data set."""

    query: int
    indices: list[int]
    similarities: list[float]


def best_matches(
    dataset: Sightings, queries: Sequence[int], gallery: Sequence[int], similarities: Iterable[np.ndarray], count: int
) -> list[Matches]:
    """Return each query's best matches. As in the scores, its own identity on its own camera is no match.

    Args:
        dataset: The queries and the gallery.
        queries: Their indices in the data set.
        gallery: Likewise.
        similarities: A row for each query, with its similarity to each gallery image.
        count: How many matches to keep for each query.
    """
    identities = dataset.tags[:, IDENTITY].numpy()
    cameras = dataset.tags[:, CAMERA].numpy()
    gallery_indices = np.array(gallery, int)
    gallery_identities = identities[gallery_indices]
    gallery_cameras = cameras[gallery_indices]
    results = []
    for query, row in zip(queries, similarities, strict=True):
        allowed = np.flatnonzero((gallery_identities != identities[query]) | (gallery_cameras != cameras[query]))
        best = allowed[np.argsort(-row[allowed], kind="stable")[:count]]
        results.append(Matches(query, gallery_indices[best].tolist(), row[best].tolist()))
    return results


def draw_matches(dataset: Sightings, results: Sequence[Matches]) -> Image.Image:
    """Return a picture with a row for each query. Where identities are known, a frame says whether a match is right."""
    num_drawn = min(MAX_DRAWN_MATCHES, *(len(matches.indices) for matches in results))
    has_identities = dataset.samples[results[0].query].group is not None
    images = []
    captions = []
    for matches in results:
        query = dataset.samples[matches.query]
        images.append(dataset[matches.query][0].numpy())
        captions.append(f"query {query.group}" if has_identities else shortened_name(query.name, 14))
        for index, similarity in zip(matches.indices[:num_drawn], matches.similarities, strict=False):
            match = dataset.samples[index]
            pixels = dataset[index][0].numpy()
            image = as_picture(pixels, max(pixels.shape[:2]))
            if has_identities:
                draw_frame(image, _FRAME_COLOURS["same identity" if match.group == query.group else "another identity"])
            name = match.group if has_identities else shortened_name(match.name, 10)
            images.append(image)
            captions.append(f"{similarity:.2f} {name}")
    legend = _FRAME_COLOURS if has_identities else None
    return contact_sheet(images, captions, side=144, columns=num_drawn + 1, key=legend)


def draw_frame(image: np.ndarray, colour: tuple[int, int, int]) -> None:
    """Draw a frame along the picture's edges, in place."""
    height, width = image.shape[:2]
    cv2.rectangle(image, (0, 0), (width - 1, height - 1), colour, thickness=max(height // 16, 1))
