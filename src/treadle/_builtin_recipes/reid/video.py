"""`reid` on a video: each whole frame's embedding, and with a gallery who is in it."""

import io
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from treadle.errors import DataError
from treadle.vision.video import Frame, VideoPredictor

from . import ranking
from .dataset import Sightings
from .gallery import read_gallery
from .naming import COLUMNS, Namer, threshold_for
from .sighting import GALLERY, QUERY, Sighting

if TYPE_CHECKING:
    from .recipe import Reid

_NOT_IN_GALLERY = -1


class ReidVideo(VideoPredictor["Reid"]):
    """A prediction is an embedding, of shape (features,)."""

    FILE = "embeddings.npy"

    def __init__(self, recipe: "Reid") -> None:
        super().__init__(recipe)
        self._namer: Namer | None = None
        self._sources: list[object] = []

    def dataset(self, frames: Sequence[Path]) -> Sightings:
        return self.recipe.make_dataset([Sighting(str(frame), frame, role=QUERY) for frame in frames], augment=False)

    def prepare(self, predict: Callable[[Sightings], Tensor]) -> None:
        """Embed the gallery's images that have an identity."""
        recipe = self.recipe
        if not (source := recipe.settings.gallery):
            return
        gallery = read_gallery(source, recipe.settings, recipe.say, recipe.report_files)
        named = [file for file in gallery.files if file.resolve() in gallery.identities]
        sightings = recipe.usable_samples([Sighting(str(file), file, role=GALLERY) for file in named])
        if not sightings:
            raise DataError(f"gallery={source} has no usable image with an identity.")
        identities = {index: gallery.identities[sighting.image.resolve()] for index, sighting in enumerate(sightings)}
        threshold = threshold_for(recipe, identities.values())
        dataset = recipe.make_dataset(sightings, augment=False)
        self._gallery = predict(dataset).float()
        self._namer = Namer(dataset, identities, threshold)
        self._sources = [*(sighting.image for sighting in sightings), identities, threshold]

    def sources(self) -> Iterator[object]:
        return iter(self._sources)

    def columns(self) -> Sequence[str]:
        return COLUMNS[1:] if self._namer else ()

    def rows(self, prediction: Tensor) -> list[Sequence[object]]:
        if not self._namer:
            return [()]
        similarities = next(ranking.cosine_similarities(prediction.float()[None], self._gallery))
        return [self._namer.cells(self._namer.nearest(_NOT_IN_GALLERY, similarities))]

    def file_start(self, num_frames: int, num_bytes: int) -> bytes:
        header = io.BytesIO()  # it is padded to 128 bytes for any shape
        shape = (num_frames, num_bytes // max(num_frames, 1) // 4)
        np.lib.format.write_array_header_1_0(header, {"descr": "<f4", "fortran_order": False, "shape": shape})
        return header.getvalue()

    def file_entry(self, frame: Frame, prediction: Tensor) -> bytes:
        return prediction.float().numpy().astype("<f4").tobytes()

    def caption(self, prediction: Tensor) -> str:
        if not self._namer:
            return ""
        identity, _, similarity, _, nearest, _ = self.rows(prediction)[0]
        return f"{identity or '?'}, {similarity:.2f} like {nearest}"
