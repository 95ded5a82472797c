"""The class that a user fills in. It needs no torch."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from pydantic import create_model

from treadle._recipes.core import settings as common
from treadle.errors import SettingError

if TYPE_CHECKING:
    from torch import nn

DEFINED: "dict[str, type[Recipe]]" = {}
"""A config or a run names a recipe, and never a file or a module: only what the user has imported can run."""


class Recipe(ABC):
    """The command knows a subclass by its name in lower case."""

    Settings: ClassVar[type[common.Settings]] = common.Settings

    def __init_subclass__(cls) -> None:
        if not (isinstance(cls.Settings, type) and issubclass(cls.Settings, common.Settings)):
            raise SettingError(f"{cls.__name__}.Settings must be a subclass of treadle.recipes.Settings.")
        cls.Settings = _with_common_rules(cls.Settings)
        DEFINED[cls.__name__.lower()] = cls

    def __init__(self, settings: Any, facts: dict[str, Any]) -> None:
        self.settings = settings
        self.facts = facts
        """What `read` learns from the training data, as JSON. They are stored, and come back with the run."""

    @abstractmethod
    def read(self, data: Path) -> Mapping[str, Any]:
        """Data sets by their split: `train`, `val` and `test`, as far as `data` has them."""

    @abstractmethod
    def model(self) -> "nn.Module":
        """From the settings and the facts alone."""

    @abstractmethod
    def scoring(self) -> Mapping[str, Any]:
        """The Trainer's `loss` or `objective`, and any `metrics`."""

    def without_augmentation(self, train: Any) -> Any:
        """The samples of `train` in the same order, as they are to be validated. Needed if `train` augments and
        `read` gives no `val`."""
        return train

    def unlabelled(self, inputs: Sequence[Path]) -> Any:
        """For `predict`: the data set of new files. The model gets each item, or its first field."""
        raise SettingError(f"To predict, {type(self).__name__} needs a method unlabelled(inputs).")


def _with_common_rules(kind: type[common.Settings]) -> type[common.Settings]:
    """To pydantic a bare new default, as in `epochs: int = 20`, is a new field without limits."""
    fields: dict[str, Any] = {
        key: (usual.annotation, common.inherited(common.Settings, key, kind.model_fields[key].default))
        for key, usual in common.Settings.model_fields.items()
        if kind.model_fields[key].json_schema_extra is None
    }
    if not fields:
        return kind
    mended = create_model(kind.__name__, __base__=kind, __module__=kind.__module__, **fields)
    mended.__qualname__ = kind.__qualname__  # where `pickle` looks for it
    return mended
