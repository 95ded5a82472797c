"""What a recipe gives the command."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

from PIL.Image import Image
from torch import nn
from torch.utils.data import DataLoader

import treadle
from treadle._recipes.core.export_spec import ExportSpec
from treadle._recipes.core.settings import Settings

S = TypeVar("S", bound=Settings)
MakeLoader = Callable[[Any], DataLoader]
Forward = Callable[[nn.Module, Any], Any]


class Job(ABC, Generic[S]):
    """`facts` are what it learns from the training data, such as the classes. They are stored with the run, as
    JSON, and are enough to rebuild the model."""

    HEADLINE: ClassVar[Sequence[str]]
    """The scores to show beside the baselines."""

    def __init__(self, settings: S, facts: Mapping[str, Any] | None, say: Callable[[str], None]) -> None:
        self.settings, self.facts, self.say = settings, dict(facts or {}), say
        self.is_own_data = True
        """Whether the data that was last read is that of the run."""

    def note_finding(self, text: str) -> None:
        """Say something about the data that bears on the score. It is stored, and shown again beside the score."""
        self.say(text)
        self.keep_finding(text)

    def keep_finding(self, text: str) -> None:
        if text not in self.facts.setdefault("findings", []):
            self.facts["findings"].append(text)

    def headline(self) -> Sequence[str]:
        return self.HEADLINE

    @abstractmethod
    def read(self, data: str, *, check: bool) -> dict[str, Any]:
        """The data sets `train` and `val`, and `test` if there is one, to train with. `check` opens every file."""

    @abstractmethod
    def read_to_score(self, data: str, split: str | None) -> tuple[str, Any]:
        """One split's name and its data set, without augmentation."""

    @abstractmethod
    def check(self, data: str, out: Path | None) -> None:
        """Say all there is to say about the data, and picture it. Raise a `DataError` if training would be refused."""

    @abstractmethod
    def model(self, *, pretrained: bool) -> nn.Module: ...

    @abstractmethod
    def head(self, model: nn.Module) -> nn.Module:
        """The part that no pretraining covers. The rest is the backbone."""

    def load_initial(self, trainer: treadle.Trainer, source: Path) -> None:
        """Put the weights of `init_from` into the trainer's model. A head of another shape stays untrained."""
        trainer.load(source, strict=False)

    @abstractmethod
    def scoring(self) -> dict[str, Any]:
        """The Trainer's `loss` or `objective`, and its `metrics`."""

    def loading(self, dataset: Any, usual: dict[str, Any]) -> dict[str, Any]:
        """The arguments of a data set's `DataLoader`. The `usual` ones have `shuffle` on for training."""
        return usual

    def reported(self, scores: dict[str, Any]) -> dict[str, Any]:
        """A split's scores as the user is to see them."""
        return scores

    def rivals(self, sets: Mapping[str, Any], split: str) -> dict[str, dict[str, float]]:
        """The scores of simple methods that learn from the same data, by name."""
        return {}

    def explain_scores(self) -> str:
        """What a reader must know of how they were taken."""
        return ""

    def callbacks(self, val: Any, loader: MakeLoader) -> list[Any]:
        """Its own, such as one that pictures some of the validation set."""
        return []

    def picture_of(self, dataset: Any, indices: Sequence[int], batch: Any) -> Image | None:
        """A training batch with its labels."""
        return None

    @abstractmethod
    def trivial(self, dataset: Any) -> tuple[str, dict[str, float]]:
        """The name and the scores of an answer that ignores its input."""

    @abstractmethod
    def interface(self) -> ExportSpec:
        """What the model takes and gives, once it has left Treadle."""

    @abstractmethod
    def unlabelled(self, inputs: Sequence[str], *own: Path) -> tuple[Any, Forward]:
        """The data set of new files, but for those in the `own` places, and what gives the answers to a batch."""


def few(names: Sequence[str]) -> str:
    return ", ".join(names[:12]) + (", ..." if names[12:] else "")
