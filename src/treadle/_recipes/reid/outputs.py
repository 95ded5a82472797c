"""The files that `treadle predict` writes for `reid`."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from treadle._recipes.core.destinations import folder_only
from treadle._recipes.core.previews import spread
from treadle._recipes.core.writer import PredictionWriter
from treadle._recipes.image.samples import images_to_predict
from treadle._recipes.reid import matches, ranking
from treadle._recipes.reid.listing import GALLERY, QUERY, Sighting
from treadle._recipes.reid.network import Objective
from treadle._run.files import replacing, write_file
from treadle._run.text import csv_lines
from treadle._vision.sheet import encoded

if TYPE_CHECKING:
    from treadle._recipes.reid.recipe import Reid

_ARRAY, _NAMES, _MATCHES, _SHEET = "embeddings.npy", "embeddings.csv", "matches.csv", "matches.jpg"
_IN_A_SHEET = 12
_SIMILARITIES_AT_ONCE = 2**22
_EMBEDDINGS_AT_ONCE = 2048


class MatchWriter(PredictionWriter["Reid"]):
    def __init__(self, recipe: "Reid", out: Path) -> None:
        super().__init__(recipe, out)
        self.destination = folder_only(out)
        self.files = [_ARRAY, _NAMES, _MATCHES, _SHEET]

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        gallery = self.recipe.settings.gallery
        sightings: dict[str, Sighting] = {}
        for role, sources in ((QUERY, inputs), (GALLERY, [gallery] if gallery else inputs)):
            for file in (file for source in sources for file in images_to_predict(source)):
                key = str(file.resolve())
                sighting = sightings.get(key) or Sighting(str(file), file, role=role)
                sightings[key] = replace(sighting, role=sighting.role | role)
        self.dataset = self.recipe.dataset(self.recipe.usable(list(sightings.values())), augment=False)
        self.forward = Objective(self.recipe.settings).embed

    def rows(self, part: range, answers: Tensor) -> dict[str, bytes]:
        embeddings = answers.float().numpy()
        array = io.BytesIO()
        names = csv_lines((place, self.dataset.sample_name(place)) for place in part)
        if part.start == 0:
            shape = len(self.dataset), embeddings.shape[1]
            header = {"descr": embeddings.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(array, header)
            names = csv_lines([("row", "file")]) + names
        array.write(embeddings.tobytes())
        return {_ARRAY: array.getvalue(), _NAMES: names}

    def finish(self, staged: Path, answers: None) -> None:
        queries = self._places(QUERY)
        pictured = {queries[number] for number in spread(len(queries), _IN_A_SHEET)}
        shown = []
        name = self.dataset.sample_name
        with replacing(staged / _MATCHES) as file:
            file.write(csv_lines([("query", "rank", "match", "similarity")]))
            for found in self._matches(staged / _ARRAY, queries, self._places(GALLERY)):
                ranked = enumerate(zip(found.places, found.closeness, strict=True), 1)
                rows = [(name(found.query), rank, name(place), round(value, 6)) for rank, (place, value) in ranked]
                file.write(csv_lines(rows))
                if found.query in pictured:
                    shown.append(found)
        if shown:
            write_file(staged / _SHEET, encoded(matches.picture(self.dataset, shown)))

    def summary(self) -> str:
        return (
            f"{len(self.dataset):,} embedding(s) and the matches of {len(self._places(QUERY)):,} are in "
            f"{self.destination.folder}, with pictures in {_SHEET}"
        )

    def _places(self, role: int) -> list[int]:
        return [place for place, sighting in enumerate(self.dataset.samples) if sighting.role & role]

    def _matches(self, array: Path, queries: list[int], gallery: list[int]) -> Iterator[matches.Matches]:
        """A few queries at a time. Re-ranking needs all embeddings at once."""
        settings = self.recipe.settings
        at_once = min(_SIMILARITIES_AT_ONCE // max(len(gallery), 1), _EMBEDDINGS_AT_ONCE)
        for some in _in_pieces(queries, len(queries) if settings.rerank else at_once):
            asked = _embeddings(array, some)
            if settings.rerank or not gallery:
                rows = ranking.closeness(asked, _embeddings(array, gallery), rerank=settings.rerank)
            else:
                blocks = [
                    np.stack(list(ranking.similarities(asked, _embeddings(array, places))))
                    for places in _in_pieces(gallery, _EMBEDDINGS_AT_ONCE)
                ]
                rows = (np.concatenate(pieces) for pieces in zip(*blocks, strict=True))
            yield from matches.best_matches(self.dataset, some, gallery, rows, settings.matches)


def _embeddings(array: Path, places: list[int]) -> Tensor:
    """The file is mapped anew each time, so that what was read of it does not stay in memory."""
    return torch.from_numpy(np.load(array, mmap_mode="r")[places])


def _in_pieces(places: list[int], size: int) -> Iterator[list[int]]:
    size = max(size, 1)
    return (places[start : start + size] for start in range(0, len(places), size))
