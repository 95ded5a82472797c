"""Treadle: a PyTorch training engine whose runs you can kill and resume, bit for bit.

Where to find things in the source:

    the training loop                               `_trainer.py`, then `_engine/loop.py`
    forward, backward and the optimizer's step      `_step/updater.py`
    gradient accumulation                           `_step/gradient_accumulation.py`
    the EMA of the weights                          `_step/ema.py`
    sharding of the model (FSDP), and of a batch    `_step/fsdp.py`, `_data/batch.py`
    data loading                                    `_data/`
    checkpoint writing, and resuming                `_checkpoint/`, `_engine/resume/`
    early stopping                                  `callbacks/_early_stopping.py`
    pruning and distillation                        `_slim/`
    hyperparameter search                           `_commands/sweeping.py`
    a recipe to copy                                `_builtin_recipes/classify/`
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from treadle import errors
from treadle._version import __version__
from treadle.errors import TreadleError

if TYPE_CHECKING:
    from treadle import callbacks, metrics, recipes, schedules, vision
    from treadle._commands.exporting_weights import export_weights
    from treadle._commands.loading import load
    from treadle._nest import PerSample
    from treadle._seeding import rng, seed
    from treadle._slim.phases import slim
    from treadle._step.gather import gather
    from treadle._step.result import Result
    from treadle._trainer import Trainer
    from treadle._verify.comparison import verify

__all__ = [
    "PerSample",
    "Result",
    "Trainer",
    "TreadleError",
    "__version__",
    "callbacks",
    "errors",
    "export_weights",
    "gather",
    "load",
    "metrics",
    "recipes",
    "rng",
    "schedules",
    "seed",
    "slim",
    "verify",
    "vision",
]

_DEFINING_MODULES = {
    "PerSample": "_nest",
    "Result": "_step.result",
    "Trainer": "_trainer",
    "export_weights": "_commands.exporting_weights",
    "gather": "_step.gather",
    "load": "_commands.loading",
    "rng": "_seeding",
    "seed": "_seeding",
    "slim": "_slim.phases",
    "verify": "_verify.comparison",
}
"""The private module of each public class and function. The other lazy names are modules themselves."""


def __getattr__(name: str) -> Any:
    """Import on first use, so that `treadle --help` does not wait for torch."""
    if name not in __all__:
        raise AttributeError(f"module 'treadle' has no attribute {name!r}")
    if name in _DEFINING_MODULES:
        value = getattr(import_module(f"treadle.{_DEFINING_MODULES[name]}"), name)
    else:
        value = import_module(f"treadle.{name}")
    globals()[name] = value
    return value


def __dir__() -> list[str]:
    return __all__
