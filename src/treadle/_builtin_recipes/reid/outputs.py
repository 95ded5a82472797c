"""The files that `treadle predict` writes for `reid`: the embeddings, and each query's identity and best matches."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from treadle.errors import DataError
from treadle.recipes.files import images_to_predict
from treadle.recipes.outputs import brief_list, csv_lines, evenly_spaced_indices
from treadle.vision import ImageWriter

from . import ranking
from .gallery import Gallery, read_gallery
from .matches import Matches, best_matches, draw_matches
from .naming import COLUMNS, Namer, threshold_for, without_new_photos
from .network import Objective
from .sighting import GALLERY, QUERY, Sighting

if TYPE_CHECKING:
    from .recipe import Reid

_EMBEDDINGS_FILE = "embeddings.npy"
_NAMES_FILE = "embeddings.csv"
_MATCHES_FILE = "matches.csv"
_SHEET_FILE = "matches.jpg"
_IDENTITIES_FILE = "identities.csv"
_IDENTITIES_SHEET_FILE = "identities.jpg"

_QUERIES_IN_SHEET = 12
_SIMILARITIES_AT_ONCE = 2**22
_EMBEDDINGS_AT_ONCE = 2048


class MatchWriter(ImageWriter["Reid"]):
    """Streams the embeddings to a `.npy` file, and then reads them back in chunks to match queries to the gallery."""

    def __init__(self, recipe: "Reid", out: Path) -> None:
        super().__init__(recipe, out)
        self.files = [_EMBEDDINGS_FILE, _NAMES_FILE, _MATCHES_FILE, _SHEET_FILE]
        if recipe.settings.gallery:
            self.files += [_IDENTITIES_FILE, _IDENTITIES_SHEET_FILE]
        self._identities: dict[int, str] = {}
        """Of the gallery images that name queries, by their index in the data set."""
        self._threshold: float | None = None

    def read(self, inputs: Sequence[str], staged: Path) -> None:
        """List the queries and the gallery. A file that is in both is embedded once, and has both roles."""
        recipe = self.recipe
        source = recipe.settings.gallery
        queries = [file for name in inputs for file in images_to_predict(name)]
        gallery = read_gallery(source, recipe.settings, recipe.say, recipe.report_files) if source else None
        sightings: dict[Path, Sighting] = {}
        for role, files in {QUERY: queries, GALLERY: gallery.files if gallery else queries}.items():
            for file in files:
                key = file.resolve()
                sighting = sightings.get(key) or Sighting(str(file), file, role=role)
                sightings[key] = replace(sighting, role=sighting.role | role)
        self.dataset = recipe.make_dataset(recipe.usable_samples(list(sightings.values())), augment=False)
        self.forward = Objective(recipe.settings).embed
        if gallery:
            self._prepare_naming(gallery)

    def sources(self) -> Iterator[object]:
        yield from super().sources()
        yield self._identities, self._threshold

    def rows(self, part: range, predictions: Tensor) -> dict[str, bytes]:
        embeddings = predictions.float().numpy()
        array = io.BytesIO()
        names = csv_lines((index, self.dataset.sample_name(index)) for index in part)
        if part.start == 0:
            shape = (len(self.dataset), embeddings.shape[1])
            header = {"descr": embeddings.dtype.str, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(array, header)
            names = csv_lines([("row", "file")]) + names
        array.write(embeddings.tobytes())
        return {_EMBEDDINGS_FILE: array.getvalue(), _NAMES_FILE: names}

    def finish(self, staged: Path, predictions: None) -> None:
        queries = self._indices_with_role(QUERY)
        gallery = self._indices_with_role(GALLERY)
        queries_to_draw = {queries[position] for position in evenly_spaced_indices(len(queries), _QUERIES_IN_SHEET)}
        matches_to_draw = []
        with self.open(staged / _MATCHES_FILE) as file:
            file.write(csv_lines([("query", "rank", "match", "similarity")]))
            for matches in self._find_matches(staged / _EMBEDDINGS_FILE, queries, gallery):
                file.write(csv_lines(self._match_rows(matches)))
                if matches.query in queries_to_draw:
                    matches_to_draw.append(matches)
        if matches_to_draw:
            self.write(staged / _SHEET_FILE, draw_matches(self.dataset, matches_to_draw))
        if self._identities:
            self._write_identities(staged, queries, queries_to_draw)

    def summary(self) -> str:
        num_queries = len(self._indices_with_role(QUERY))
        summary = (
            f"{len(self.dataset):,} embedding(s) and the matches of {num_queries:,} are in "
            f"{self.destination.folder}, with pictures in {_SHEET_FILE}"
        )
        if self._identities:
            summary += (
                f"\nWho is in each photo: {self.destination.folder / _IDENTITIES_FILE} and {_IDENTITIES_SHEET_FILE}"
            )
        return summary

    def _prepare_naming(self, gallery: Gallery) -> None:
        """Find the identities of the usable gallery images, and the threshold for a gallery of their number."""
        files = {index: self.dataset.samples[index].image.resolve() for index in self._indices_with_role(GALLERY)}
        identities = {index: gallery.identities[file] for index, file in files.items() if file in gallery.identities}
        if not identities:
            raise DataError(f"gallery={self.recipe.settings.gallery} has no usable image with an identity.")
        self._identities = without_new_photos(identities, set(self._indices_with_role(QUERY)))
        if new := sorted(set(identities.values()) - set(self._identities.values())):
            self.recipe.say(f"Not used as identities, since all their images are to be named: {brief_list(new)}.")
        self._threshold = threshold_for(self.recipe, self._identities.values())

    def _write_identities(self, staged: Path, queries: list[int], queries_to_draw: set[int]) -> None:
        """Write each query's identity. It goes by cosines also with `rerank`, since the threshold is one of those."""
        path = staged / _EMBEDDINGS_FILE
        namer = Namer(self.dataset, self._identities, self._threshold)
        namings_to_draw = []
        with self.open(staged / _IDENTITIES_FILE) as file:
            file.write(csv_lines([COLUMNS]))
            for chunk in _chunks(queries, _queries_at_once(namer.gallery)):
                rows = _similarities_in_chunks(_load_embeddings(path, chunk), path, namer.gallery)
                namings = list(filter(None, map(namer.name, chunk, rows)))
                file.write(csv_lines(map(namer.row, namings)))
                namings_to_draw += [naming for naming in namings if naming.query in queries_to_draw]
        if namings_to_draw:
            self.write(staged / _IDENTITIES_SHEET_FILE, namer.draw(namings_to_draw))

    def _indices_with_role(self, role: int) -> list[int]:
        return [index for index, sighting in enumerate(self.dataset.samples) if sighting.role & role]

    def _match_rows(self, matches: Matches) -> Iterator[tuple[str, int, str, float]]:
        query_name = self.dataset.sample_name(matches.query)
        for rank, (index, similarity) in enumerate(zip(matches.indices, matches.similarities, strict=True), start=1):
            yield query_name, rank, self.dataset.sample_name(index), round(similarity, 6)

    def _find_matches(self, path: Path, queries: list[int], gallery: list[int]) -> Iterator[Matches]:
        """Yield each query's matches, computed for a few queries at a time. Re-ranking needs all embeddings at once."""
        settings = self.recipe.settings
        chunk_size = len(queries) if settings.rerank else _queries_at_once(gallery)
        for chunk in _chunks(queries, chunk_size):
            embeddings = _load_embeddings(path, chunk)
            if settings.rerank or not gallery:
                rows = ranking.gallery_similarities(embeddings, _load_embeddings(path, gallery), rerank=settings.rerank)
            else:
                rows = _similarities_in_chunks(embeddings, path, gallery)
            yield from best_matches(self.dataset, chunk, gallery, rows, settings.matches)


def _queries_at_once(gallery: list[int]) -> int:
    return min(_SIMILARITIES_AT_ONCE // max(len(gallery), 1), _EMBEDDINGS_AT_ONCE)


def _similarities_in_chunks(queries: Tensor, path: Path, gallery: list[int]) -> Iterator[np.ndarray]:
    """Yield each query's cosine similarity to every gallery image, loading only a chunk of the gallery at a time."""
    blocks = []
    for chunk in _chunks(gallery, _EMBEDDINGS_AT_ONCE):
        rows = ranking.cosine_similarities(queries, _load_embeddings(path, chunk))
        blocks.append(np.stack(list(rows)))  # (queries, chunk)
    for pieces in zip(*blocks, strict=True):
        yield np.concatenate(pieces)


def _load_embeddings(path: Path, indices: list[int]) -> Tensor:
    """Return some rows of the file. It is mapped anew each time, so that what was read does not stay in memory."""
    return torch.from_numpy(np.load(path, mmap_mode="r")[indices])


def _chunks(indices: list[int], size: int) -> Iterator[list[int]]:
    size = max(size, 1)
    for start in range(0, len(indices), size):
        yield indices[start : start + size]
