"""The similarity below which a photo is of nobody in the gallery, chosen on held-out identities for each gallery size.

Each validation image is matched twice: against its own identity, and as a stranger against all the others. A normal
distribution is fitted to each kind of best similarity, since a few identities give no smooth tail. In a gallery with r
times as many identities a stranger has r times as many chances, so its distribution function is raised to the power r.
The threshold is that with the highest sum of two rates: right names, and strangers caught.
"""

from collections.abc import Sequence
from typing import Annotated, NamedTuple, Self

import numpy as np
import torch
from pydantic import BaseModel, Field, FiniteFloat, PositiveInt, ValidationError, model_validator
from torch import Tensor

from .dataset import CAMERA, IDENTITY

_GALLERY_IDENTITIES = [2**power for power in range(17)]
_IMAGES_PER_IDENTITY = (1, 2, 4, 8, 16)
_MAX_IMAGES = 2048
_MAX_IMAGES_OF_IDENTITY = 32
_NUM_DRAWS = 4
_NUM_CANDIDATES = 2001
_MIN_SPREAD = 1e-4


class Thresholds(BaseModel):
    """The thresholds of one model, as they are stored and exported."""

    images_per_identity: Annotated[list[PositiveInt], Field(min_length=1)]
    gallery_identities: Annotated[list[PositiveInt], Field(min_length=1)]
    similarities: list[list[FiniteFloat]]
    """A row for each of `images_per_identity`, with a threshold for each of `gallery_identities`."""
    held_out_identities: PositiveInt
    """How many identities they were chosen on."""

    @model_validator(mode="after")
    def _is_a_full_table(self) -> Self:
        if list(map(len, self.similarities)) != [len(self.gallery_identities)] * len(self.images_per_identity):
            raise ValueError("the table does not have a threshold for each gallery size")
        return self

    @classmethod
    def parse(cls, stored: object) -> Self | None:
        """Return the thresholds, or `None` if there are none or they are damaged."""
        try:
            return cls.model_validate(stored)
        except ValidationError:
            return None

    @classmethod
    def mean_of(cls, tables: Sequence[Self]) -> Self:
        """Return the mean of several models' thresholds, for the gallery sizes of the shortest table."""
        shortest = min(tables, key=lambda table: len(table.images_per_identity))
        similarities = [
            [
                round(float(np.mean([table.for_gallery(size, count) for table in tables])), 4)
                for size in shortest.gallery_identities
            ]
            for count in shortest.images_per_identity
        ]
        held_out = round(sum(table.held_out_identities for table in tables) / len(tables))
        return shortest.model_copy(update={"similarities": similarities, "held_out_identities": held_out})

    def for_gallery(self, num_identities: int, images_per_identity: float) -> float:
        """Return a gallery's threshold, interpolated over the logarithms of its two sizes."""
        sizes = np.log(self.gallery_identities)
        column = [np.interp(np.log(num_identities), sizes, row) for row in self.similarities]
        return round(float(np.interp(np.log(images_per_identity), np.log(self.images_per_identity), column)), 4)

    def typical(self) -> float:
        """Return the threshold for a gallery like the validation split."""
        return self.for_gallery(self.held_out_identities, self.images_per_identity[-1])

    def describe(self) -> str:
        images = self.images_per_identity[-1]
        small, large = (self.for_gallery(size, images) for size in (10, 1000))
        return (
            f"predict calls a photo unknown below a similarity that was chosen on {self.held_out_identities:,} "
            f"held-out identities: {small:.2f} for a gallery of 10 with {images} image(s) each, {large:.2f} for 1,000."
        )


class _Normal(NamedTuple):
    mean: float
    spread: float

    @classmethod
    def fit(cls, values: np.ndarray) -> Self:
        return cls(float(values.mean()), max(float(values.std()), _MIN_SPREAD))

    def log_cdf(self, points: np.ndarray) -> np.ndarray:
        return torch.special.log_ndtr(torch.from_numpy((points - self.mean) / self.spread)).numpy()


def choose_thresholds(embeddings: Tensor, tags: Tensor) -> Thresholds | None:
    """Return the thresholds, or `None` unless there are two identities, a match to find, and finite embeddings.

    Args:
        embeddings: (images, features), of length 1, of identities that the model was not trained on.
        tags: (images, 3): each image's identity, camera and role.
    """
    rng = np.random.default_rng(0)
    members = _sample_identities(tags[:, IDENTITY].numpy(), rng)
    if len(members) < 2 or not embeddings.isfinite().all():
        return None
    chosen = np.concatenate(members)
    vectors = embeddings[chosen].double().numpy()
    identities, cameras = tags[chosen][:, [IDENTITY, CAMERA]].numpy().T
    similarities = vectors @ vectors.T
    is_same_identity = identities[:, None] == identities
    similarities[is_same_identity & (cameras[:, None] == cameras)] = -np.inf  # as in the scores, these are no matches
    if not np.isfinite(similarities[is_same_identity]).any():
        return None

    usual_count = np.median([len(images) for images in members])
    counts = [count for count in _IMAGES_PER_IDENTITY if count <= usual_count]
    rows = []
    for count in counts:
        own, stranger = map(_Normal.fit, _best_similarities(similarities, identities, count, rng))
        rows.append([_best_threshold(own, stranger, size / (len(members) - 1)) for size in _GALLERY_IDENTITIES])
    return Thresholds(
        images_per_identity=counts,
        gallery_identities=_GALLERY_IDENTITIES,
        similarities=rows,
        held_out_identities=len(members),
    )


def export_metadata(thresholds: Thresholds | None, given: float | None) -> dict[str, object]:
    """Return the entries of an exported model's metadata. `given` is the setting `threshold`."""
    if given is not None or thresholds is None:
        return {} if given is None else {"threshold": given}
    meaning = (
        "A photo is unknown if its best similarity to the gallery is below the threshold. similarities has a row for "
        "each of images_per_identity, and a column for each of gallery_identities: interpolate over their logarithms. "
        "The entry threshold is for a gallery of held_out_identities, by the last row."
    )
    return {"threshold": thresholds.typical(), "thresholds": {"meaning": meaning, **thresholds.model_dump()}}


def _sample_identities(identities: np.ndarray, rng: np.random.Generator) -> list[np.ndarray]:
    """Return the indices of each identity's images. Of a large split, those of some identities."""
    members: list[np.ndarray] = []
    num_images = 0
    for identity in rng.permutation(np.unique(identities)):
        members.append(rng.permutation(np.flatnonzero(identities == identity))[:_MAX_IMAGES_OF_IDENTITY])
        num_images += len(members[-1])
        if num_images >= _MAX_IMAGES:
            break
    return members


def _best_similarities(
    similarities: np.ndarray, identities: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the images' best similarities to their own identity and to all others, with `count` images of each."""
    own = []
    strangers = []
    for _ in range(_NUM_DRAWS):
        best_of_others = np.full(len(identities), -np.inf)
        for identity in np.unique(identities):
            is_member = identities == identity
            columns = rng.permutation(np.flatnonzero(is_member))
            best = similarities[:, columns[:count]].max(1)
            best_of_others = np.maximum(best_of_others, np.where(is_member, -np.inf, best))
            within = similarities[np.ix_(is_member, columns)]
            is_drawn = np.isfinite(within).cumsum(1) <= count  # the first of those that can be its match
            own.append(np.where(is_drawn, within, -np.inf).max(1))
        strangers.append(best_of_others)
    all_own = np.concatenate(own)
    return all_own[np.isfinite(all_own)], np.concatenate(strangers)


def _best_threshold(own: _Normal, stranger: _Normal, growth: float) -> float:
    """Return the best threshold for a gallery with `growth` times the identities that `stranger` was matched with."""
    lowest = min(own.mean - 5 * own.spread, stranger.mean - 5 * stranger.spread)
    highest = max(own.mean + 5 * own.spread, stranger.mean + 6 * stranger.spread)
    candidates = np.linspace(max(lowest, -1), min(highest, 1), _NUM_CANDIDATES)
    caught = np.exp(growth * stranger.log_cdf(candidates))
    own_shares = np.diff(np.exp(own.log_cdf(candidates)), append=1)
    # A name is right if the own identity reaches the threshold, and no other is more similar.
    right = (own_shares * caught)[::-1].cumsum()[::-1]
    total = right + caught
    return round(float(np.median(candidates[total >= total.max() - 1e-6])), 4)
