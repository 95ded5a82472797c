"""`ImageExplainer`, the base class of the image recipes' explainers. It knows which images are copies."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TypeVar

import numpy as np

from treadle._recipes.core.explainer import Explainer
from treadle._recipes.image.manifest import Content, Entry, Manifest, content_of, image_copies
from treadle._recipes.image.recipe import ImageRecipe
from treadle._recipes.image.samples import Sample, SampleDataset
from treadle._vision.sheet import Colour

R = TypeVar("R", bound=ImageRecipe)

_MAX_CANDIDATES_AT_ONCE = 1024
_KNOWN_IMAGES_PER_CANDIDATE = 20
"""Copies are told by how they differ from the set's usual image. A burst that is much of the set would be that."""


class ImageExplainer(Explainer[R]):
    """An `Explainer` whose recipe is an `ImageRecipe`."""

    SAMPLE_COLUMN = "file"

    def legend_colours(self) -> Mapping[str, Colour]:
        return self.recipe.legend_colours()

    def sample_name(self, dataset: SampleDataset, index: int) -> str:
        sample = dataset.samples[index]
        return str(sample.image) if isinstance(sample.image, Path) else sample.name

    def without_copies(self, dataset: SampleDataset, ranked: Iterable[int]) -> Iterator[int]:
        """Open the images in their order, a few at a time, and compare them with the run's and with those yielded."""
        manifest = Manifest(self.recipe.facts)
        if not manifest.entries:
            self.recipe.say("This run has no record of its images, so those that are labelled may be listed too.")
        labelled = [*manifest.entries, *(entry for entry in manifest.known if entry.is_inherited)]
        digests = {digest for entry in labelled for digest in (entry.file, entry.pixels)}
        known: list[Content | Entry] = [entry for entry in labelled if entry.appearance is not None]
        unseen = self._without_exact_copies(dataset.samples, ranked, digests)
        while candidates := dict(islice(unseen, _num_candidates_beside(len(known)))):
            indices = list(candidates)
            kept = _distinct_positions(known, list(candidates.values()), self.recipe.settings.copies)
            for position in kept:
                known.append(candidates[indices[position]])
                yield indices[position]

    def _without_exact_copies(
        self, samples: Sequence[Sample], ranked: Iterable[int], digests: set[bytes]
    ) -> Iterator[tuple[int, Content]]:
        """Yield the samples whose files and pixels are not among the digests, and add theirs."""
        for index in ranked:
            content = content_of(samples[index], self.recipe.open_image(samples[index]), labels=b"")
            if digests.isdisjoint((content.file, content.pixels)):
                digests.update((content.file, content.pixels))
                yield index, content


def _num_candidates_beside(num_known: int) -> int:
    return int(np.clip(num_known // _KNOWN_IMAGES_PER_CANDIDATE, 1, _MAX_CANDIDATES_AT_ONCE))


def _distinct_positions(known: Sequence[Content | Entry], candidates: Sequence[Content], mode: str) -> list[int]:
    """Return the candidates that are copies of no known image, and of no candidate that is kept before them."""
    copies = image_copies([*known, *candidates], mode)
    earlier_neighbours: dict[int, list[int]] = {}  # within a slow change, whose two ends are no copies
    for link in copies.chain_links:
        earlier_neighbours.setdefault(max(link), []).append(min(link))
    kept = set(range(len(known)))
    for index in range(len(known), len(known) + len(candidates)):
        if copies.firsts[index] == index and kept.isdisjoint(earlier_neighbours.get(index, ())):
            kept.add(index)
    return [position for position in range(len(candidates)) if len(known) + position in kept]
