"""`Recipe`, the class that every recipe subclasses: the built-in ones and a user's. Importing it needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol

from pydantic import create_model

from treadle._recipes.core import settings as common
from treadle.errors import SettingError

if TYPE_CHECKING:
    from torch import nn

USER_RECIPES: "dict[str, type[Recipe]]" = {}
"""By name. A config or a run names a recipe, and never a file or a module: only what the user has imported can run."""


class SizedDataset(Protocol):
    """A map-style data set."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Recipe(ABC):
    """Settings, a reader of data, a model and a loss. The command knows a subclass by its name in lower case.

    Subclass a mixin too for what is optional: `Batching`, `Classifying`, `CrossValidating`, `CustomSplits`,
    `Exporting`, `FineTuning`, `Monitoring`, `Predicting`, `Reporting` or `Tuning`.

    A recipe's facts are what it learns from the training data, such as the classes. They are stored with the run.

    Args:
        settings: an instance of the recipe's `Settings`.
        facts: the facts of a stored run, or `None` for a new run.
        say: shows a line to the user.
    """

    Settings: ClassVar[type[common.Settings]] = common.Settings

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if not (isinstance(cls.Settings, type) and issubclass(cls.Settings, common.Settings)):
            raise SettingError(f"{cls.__name__}.Settings must be a subclass of treadle.recipes.Settings.")
        cls.Settings = _with_common_limits(cls.Settings)
        if not cls.__module__.startswith("treadle."):
            USER_RECIPES[cls.__name__.lower()] = cls

    def __init__(self, settings: Any, facts: Mapping[str, Any] | None, say: Callable[[str], None] = print) -> None:
        self.settings = settings
        self.facts: Any = dict(facts or {})
        """What `read` learns from the training data, as JSON. It is stored, and comes back with the run."""
        self.is_new_run = facts is None
        """Whether `read` has yet to learn the facts."""
        self._findings: list[str] = []
        """What is known of the data that bears on the score. Other modules use the functions below this class."""
        self._say = say

    @abstractmethod
    def read(self, data: Path) -> Mapping[str, SizedDataset]:
        """Return the data sets by their split: `train`, `val` and `test`, as far as `data` has them.

        Args:
            data: the path that the user gave.
        """

    @abstractmethod
    def model(self) -> "nn.Module":
        """Build the model from the settings and the facts alone."""

    @abstractmethod
    def scoring(self) -> Mapping[str, Any]:
        """Return the Trainer's `loss` or `objective`, and any `metrics` and `val_objective`, under those names.

        To monitor a score that is neither a loss nor a metric, add its direction: `"higher_is_better": {"bleu": True}`.
        """

    def unlabelled(self, inputs: Sequence[Path]) -> SizedDataset:
        """Return the data set that `treadle predict` runs the model on.

        Args:
            inputs: the files and folders that the user named.
        """
        raise SettingError(f"To predict, {type(self).__name__} needs a method unlabelled(inputs).")

    def without_augmentation(self, train: SizedDataset) -> SizedDataset:
        """Return the samples of `train`, in the same order, as they are to be validated.

        Define it if `train` augments and `read` gives no `val`.

        Args:
            train: the training set that `read` gave.
        """
        return train

    def say(self, text: str) -> None:
        """Show a line once, whatever the number of processes.

        Args:
            text: the line.
        """
        self._say(text)

    def add_finding(self, text: str, *, show: bool = True) -> None:
        """Store a fact about the data that bears on the score. It will stand beside the score.

        Args:
            text: one or two sentences.
            show: also show it now.
        """
        if show:
            self._say(text)
        if text not in self._findings:
            self._findings.append(text)


def findings_of(recipe: Recipe) -> list[str]:
    """Return what `add_finding` has been given, after any findings of the stored run."""
    return list(recipe._findings)


def take_findings(recipe: Recipe) -> list[str]:
    """Remove the recipe's findings and return them. Those of a stored run say nothing of other data."""
    findings = recipe._findings
    recipe._findings = []
    return findings


def restore_findings(recipe: Recipe, findings: Iterable[str]) -> None:
    """Put earlier findings before those that the recipe has."""
    recipe._findings = list(dict.fromkeys([*findings, *recipe._findings]))


def _with_common_limits(settings_class: type[common.Settings]) -> type[common.Settings]:
    """Give back their limits and descriptions to common settings that only got a new default.

    To pydantic a bare new default, as in `epochs: int = 20`, is a new field without limits.
    """
    fields: dict[str, Any] = {}
    for key, common_field in common.Settings.model_fields.items():
        field = settings_class.model_fields[key]
        if field.json_schema_extra is None:
            fields[key] = (common_field.annotation, common.inherited(common.Settings, key, field.default))
    if not fields:
        return settings_class
    name = settings_class.__name__
    with_limits = create_model(name, __base__=settings_class, __module__=settings_class.__module__, **fields)
    with_limits.__qualname__ = settings_class.__qualname__  # where `pickle` looks for it
    return with_limits
