"""Giving each query the identity of its nearest gallery image, or none: the rows and the picture of the result."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from treadle.recipes.tables import label_key
from treadle.vision.drawing import as_picture, contact_sheet, shortened_name

from .dataset import Sightings
from .matches import draw_frame

if TYPE_CHECKING:
    from .recipe import Reid

COLUMNS = ("query", "identity", "known", "similarity", "threshold", "nearest", "match")

_FRAME_COLOURS = {"named": (30, 110, 220), "not in the gallery": (240, 150, 20)}
_PAIRS_IN_ROW = 3


class Naming(NamedTuple):
    """One query's nearest gallery image. `query` and `match` are indices into the data set."""

    query: int
    match: int
    similarity: float
    is_known: bool | None
    """Whether the similarity reaches the threshold, or `None` without a threshold."""


class Namer:
    """Names queries by one gallery and one threshold.

    Args:
        dataset: The queries and the gallery.
        identities: The identity of each gallery image that has one, by its index in the data set.
        threshold: The least cosine similarity at which a query gets a name.
    """

    def __init__(self, dataset: Sightings, identities: Mapping[int, str], threshold: float | None) -> None:
        self._dataset = dataset
        self._identities = identities
        self._threshold = threshold
        self._stranger = _word_for_stranger(identities.values())
        self.gallery = list(identities)
        self._positions = {index: position for position, index in enumerate(self.gallery)}

    def name(self, query: int, similarities: np.ndarray) -> Naming | None:
        """Return a query's nearest other image, by its cosines to the `gallery`; or `None` if there is no other."""
        if query in self._positions:
            if len(self.gallery) == 1:
                return None
            similarities[self._positions[query]] = -np.inf
        return self.nearest(query, similarities)

    def nearest(self, query: int, similarities: np.ndarray) -> Naming:
        """Return the image with the highest of these cosines to the `gallery`."""
        best = int(similarities.argmax())
        similarity = round(float(similarities[best]), 6)
        return Naming(
            query, self.gallery[best], similarity, None if self._threshold is None else similarity >= self._threshold
        )

    def row(self, naming: Naming) -> tuple[object, ...]:
        """Return the cells under `COLUMNS`."""
        return self._dataset.sample_name(naming.query), *self.cells(naming)

    def cells(self, naming: Naming) -> tuple[object, ...]:
        """Return a `row` without the query's name."""
        known = "" if naming.is_known is None else str(naming.is_known).lower()
        match = self._dataset.sample_name(naming.match)
        threshold = "" if self._threshold is None else self._threshold
        return self._identity(naming), known, naming.similarity, threshold, self._identities[naming.match], match

    def draw(self, namings: Sequence[Naming]) -> Image.Image:
        """Return a picture of each query, with its name, beside its nearest gallery image."""
        images = []
        captions = []
        for naming in namings:
            query, match = (self._dataset[index][0].numpy() for index in (naming.query, naming.match))
            framed = as_picture(query, max(query.shape[:2]))
            if naming.is_known is not None:
                draw_frame(framed, _FRAME_COLOURS["named" if naming.is_known else "not in the gallery"])
            images += [framed, match]
            file_name = shortened_name(self._dataset.sample_name(naming.query), 12)
            captions.append(f"{self._identity(naming) or '?'}: {file_name}")
            captions.append(f"{naming.similarity:.2f} like {self._identities[naming.match]}")
        legend = None if self._threshold is None else _FRAME_COLOURS
        return contact_sheet(images, captions, columns=2 * min(len(namings), _PAIRS_IN_ROW), key=legend)

    def _identity(self, naming: Naming) -> str:
        if naming.is_known is None:
            return ""
        return self._identities[naming.match] if naming.is_known else self._stranger


def without_new_photos(identities: Mapping[int, str], queries: Collection[int]) -> dict[int, str]:
    """Drop the identities whose images are all queries, unless all are. They are new photos among the gallery."""
    established = {identity for index, identity in identities.items() if index not in queries}
    return {index: identity for index, identity in identities.items() if identity in established or not established}


def threshold_for(recipe: "Reid", identities: Collection[str]) -> float | None:
    """Return the threshold for a gallery whose images have these identities, if there is one, and tell the user."""
    num_identities, images_per_identity = gallery_shape(identities)
    size = f"The gallery has {len(identities):,} image(s) of {num_identities:,} identities."
    threshold = recipe.settings.threshold
    if threshold is None and (thresholds := recipe.thresholds()):
        threshold = thresholds.for_gallery(num_identities, images_per_identity)
    if threshold is None:
        recipe.say(
            f"{size} The run has no threshold for these weights, so each photo gets only its nearest identity. "
            "Give one, as threshold=0.6, or let `treadle resume RUN` choose one on the held-out identities."
        )
    else:
        recipe.say(f"{size} A photo less similar than {threshold:g} to all of them is unknown.")
    return threshold


def gallery_shape(identities: Iterable[str]) -> tuple[int, float]:
    """Return how many identities there are, and the geometric mean of their numbers of images."""
    counts = list(Counter(identities).values())
    return len(counts), float(np.exp(np.log(counts).mean()))


def _word_for_stranger(identities: Iterable[str]) -> str:
    """Return `unknown`, in as many brackets as it takes to differ from every identity."""
    taken = set(map(label_key, identities))
    word = "unknown"
    while label_key(word) in taken:
        word = f"({word})"
    return word
