"""`ImageWriter`, the base class of the image recipes' prediction writers."""

from collections.abc import Iterator
from pathlib import Path

from treadle._recipes.core.writer import PredictionWriter, R


class ImageWriter(PredictionWriter[R]):
    """A `PredictionWriter` whose `dataset` is a `SampleDataset`."""

    @property
    def sheet_file(self) -> str:
        """The name for a contact sheet that goes with `main_file`."""
        return f"{Path(self.main_file).stem}-sheet.jpg"

    def sources(self) -> Iterator[object]:
        """Yield each sample and its image, so that other files among the inputs may change before a resume."""
        for sample in self.dataset.samples:
            yield sample
            yield sample.image
