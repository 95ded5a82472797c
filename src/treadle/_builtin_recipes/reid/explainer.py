"""What the embeddings of `reid` depend on, and its hardest samples."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from torch import Tensor, nn

from treadle.recipes.explaining import Example, ExplainOptions, Predict
from treadle.vision import HeatMapWriter, ImageExplainer

from .dataset import Sightings

if TYPE_CHECKING:
    from .recipe import Reid  # noqa: F401


class ReidExplainer(ImageExplainer["Reid"]):
    """An embedding has no uncertainty. Only training samples have a loss, which is that of the identity classifier."""

    def example(self, dataset: Sightings, index: int, predict: Predict) -> Example:
        item = dataset[index]
        (probabilities,) = predict([item], _identity_probabilities)
        identity = self.recipe.facts["identities"][int(probabilities.argmax())]
        prediction = f"{identity} ({probabilities.max():.0%})"
        return Example(str(dataset.samples[index].group), prediction, {"": item[0].numpy()})

    def explanation_writer(self, out: Path, options: ExplainOptions) -> "EmbeddingHeatMapWriter":
        options.require_only(["--grid"], "reid")
        return EmbeddingHeatMapWriter(self.recipe, out, options.grid)


class EmbeddingHeatMapWriter(HeatMapWriter["Reid"]):
    """Explains the similarity to the image's own embedding: is it the animal that is recognised, or its background?"""

    COLUMNS = ("similarity_when_blank",)
    FAINT_TOTAL = 0.2

    def scores(self, predictions: Tensor, original: Tensor) -> Tensor:
        return (predictions * original).sum(1, keepdim=True)  # a matmul may be in bf16

    def describe(self, original: Tensor, blank: Tensor) -> Sequence[object]:
        return [round(float(blank @ original), 6)]


def _identity_probabilities(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    _, embeddings = model(batch[0])
    return model.get_submodule("classifier")(embeddings).float().softmax(1)
