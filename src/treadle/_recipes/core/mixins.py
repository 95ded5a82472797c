"""The optional parts of a recipe. A recipe opts into one by subclassing it beside `Recipe`.

A method counts only where its class is subclassed, so a recipe's own helper named `head` or `check` is never called by
mistake. Each method that is not abstract shows what a recipe gets without it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, TypeVar

from treadle._recipes.core.recipe import SizedDataset
from treadle._run.outputs import write_output
from treadle._vision.picture_files import encode_picture
from treadle.errors import SettingError

if TYPE_CHECKING:
    from PIL.Image import Image
    from torch import nn
    from torch.utils.data import DataLoader

    import treadle
    from treadle._recipes.core.export_spec import ExportSpec
    from treadle._recipes.core.writer import PredictionWriter
    from treadle.callbacks import Callback

Mixin = TypeVar("Mixin")
MakeLoader = Callable[[SizedDataset], "DataLoader"]
"""Makes the loader that the command would score a data set with."""
Forward = Callable[["nn.Module", Any], Any]
"""From the model and a batch to the predictions."""


class Batching:
    """A collate function, a sampler, or any other argument of the `DataLoader`."""

    def loader_options(self, dataset: Any, options: dict[str, Any]) -> dict[str, Any]:
        """Return the arguments of a data set's `DataLoader`.

        Args:
            dataset: one of the recipe's data sets.
            options: the default arguments. `shuffle` is true for training alone.
        """
        return options


class FineTuning:
    """A model whose backbone starts from pretrained weights, or from another run's."""

    def pretrained_model(self) -> nn.Module | None:
        """Return the model with its pretrained weights, or `None` to use `model()`. Only a new run calls this."""
        return None

    def head(self, model: nn.Module) -> nn.Module:
        """Return the part of the model that no pretraining covers. The rest is the backbone.

        Args:
            model: the recipe's model.
        """
        return model

    def load_initial(self, trainer: treadle.Trainer, source: Path) -> None:
        """Put the weights of `init_from` into the trainer's model. A head of another shape stays untrained.

        Args:
            trainer: a Trainer that only holds the new model. It has no optimizer.
            source: the run or the `.safetensors` file that `init_from` names.
        """
        trainer.load(source, strict=False)


class Monitoring:
    """Callbacks and pictures."""

    def callbacks(self, val: Any, make_loader: MakeLoader) -> Sequence[Callback]:
        """Return callbacks for training, such as `Pictures` of some validation samples.

        Args:
            val: the validation set.
            make_loader: makes a `DataLoader` for any data set that a callback predicts on.
        """
        return []

    def draw_batch(self, dataset: Any, indices: Sequence[int], batch: Any) -> Image | None:
        """Return a picture of a training batch for `treadle replay`, or `None` for no picture.

        Args:
            dataset: the training set.
            indices: the indices of the batch's samples in it.
            batch: the batch, as it was augmented and collated.
        """
        return None


class Reporting:
    """Which scores are shown, and the baselines beside them."""

    def headline(self) -> Sequence[str] | None:
        """Return the names of the scores to show, or `None` for every metric and the loss."""
        return None

    def reported_scores(self, scores: dict[str, Any]) -> dict[str, Any]:
        """Return a split's scores as the user is to see them.

        Args:
            scores: the loss and the metrics, by name.
        """
        return scores

    def explain_scores(self) -> str:
        """Return what a reader must know of how the scores were taken."""
        return ""

    def trivial_baseline(self, dataset: Any) -> tuple[str, dict[str, float]]:
        """Return the name and the scores of a prediction that ignores its input, such as the commonest class.

        Args:
            dataset: the data set to score.
        """
        return "", {}

    def fitted_baselines(self, datasets: Mapping[str, Any], split: str) -> dict[str, dict[str, float]]:
        """Return the scores of simple methods that learn from the data, by each method's name.

        Args:
            datasets: the data sets, by their split.
            split: the split to score. The methods may learn only from the others.
        """
        return {}


class Exporting(ABC):
    """An exported model with several inputs or outputs, free sizes, or a description of its preprocessing."""

    @abstractmethod
    def export_spec(self) -> ExportSpec:
        """Return what the model takes and gives in an ONNX file and in `treadle.load`."""


class Predicting:
    """Predictions other than the model's output, and files other than one CSV."""

    def prediction_forward(self, dataset: Any) -> Forward:
        """Return the function `forward(model, batch)` that predicts a batch.

        Args:
            dataset: the data set to predict, which `unlabelled` gave.
        """
        return lambda model, batch: model(model_input(batch))

    def prediction_writer(self, out: Path) -> PredictionWriter | None:
        """Return what writes the files of `treadle predict`, or `None` for a row of numbers per sample.

        Args:
            out: the command's `--out`, or the default folder.
        """
        return None


class DataToScore(NamedTuple):
    """What `CustomSplits.read_to_score` returns."""

    split: str
    """The split's name, or `"all"` for data that has none."""
    dataset: Any
    """Its samples, without augmentation."""
    is_run_data: bool
    """Whether it is the data that the run was started with."""


class CustomSplits(ABC):
    """A recipe that holds out its own validation set, because it knows its samples better than Treadle can.

    Its `read` must give `train` and `val`. For a stored run it must give the same samples again, from its facts.
    """

    REPEATS_FINDINGS: ClassVar[bool] = False
    """Whether `read_to_score` adds every finding on the run's own data itself, in place of the stored ones."""

    def read_for_branch(self, data: Path) -> Mapping[str, SizedDataset]:
        """Return the data sets of a branch on other data than its parent's, and note their split in `facts`.

        The recipe has the parent's facts, and must keep those that the model depends on. Nothing that the parent was
        trained on may be in `val` or `test`, and nothing that it held out in `train`.

        Args:
            data: the path that the user gave.
        """
        raise SettingError(
            f"{data} does not give the parent's samples, and {type(self).__name__} has no method read_for_branch(data) "
            "that keeps the parent's training samples out of the scores."
        )

    @abstractmethod
    def read_to_score(self, data: Path, split: str | None) -> DataToScore:
        """Return one split for `treadle evaluate`, without augmentation or training samples.

        Args:
            data: the path that the user gave.
            split: the split that was asked for, or `None` for the last one that the data has.
        """

    @abstractmethod
    def check(self, data: Path, out: Path | None) -> None:
        """Describe the data for `treadle check`, and draw some of it. Raise `DataError` if it cannot be used.

        Args:
            data: the path that the user gave.
            out: the command's `--out`, which says where the picture goes, or `None`.
        """

    def save_check_picture(self, picture: Image, data: Path, out: Path | None) -> Path:
        """Write the picture of `check`, and return its path. No file of the user's is replaced.

        Args:
            picture: what to write.
            data: the path that the user gave, after which the file is named by default.
            out: the command's `--out`, or `None`.
        """
        path = out or Path(f"{data.resolve().stem}-check.jpg")
        write_output(path, encode_picture(picture, path.suffix))
        return path


def mixin_or_default(recipe: object, mixin: type[Mixin]) -> Mixin:
    """Return the recipe if it subclasses the mixin, and else an object with the mixin's defaults."""
    return recipe if isinstance(recipe, mixin) else mixin()


def model_input(sample_or_batch: Any) -> Any:
    """Return the first field of a tuple or a list, and anything else whole."""
    return sample_or_batch[0] if isinstance(sample_or_batch, (tuple, list)) else sample_or_batch
