"""Checks of the Trainer's arguments. The usual mistakes of people who know another trainer get advice."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import ParamSpec, TypeVar

from treadle.errors import SettingError, did_you_mean

P = ParamSpec("P")
T = TypeVar("T")

_ADVICE_FOR_ARGUMENTS = {
    ("epochs", "max_epochs", "num_train_epochs", "steps", "max_steps"): "The length goes to fit, as epochs= or steps=.",
    ("accumulate_grad_batches", "gradient_accumulation_steps"): (
        "Give the DataLoader the whole update's batch size, and the Trainer micro_batch=, the samples in one pass."
    ),
    ("gradient_clip_val", "max_grad_norm", "clipnorm"): "Use clip=.",
    ("devices", "gpus", "num_nodes", "strategy"): "Start the script with torchrun, and it uses every process.",
    ("mode",): "Metrics know their direction. For another value: monitor={'val/psnr': 'max'}.",
    ("scheduler", "lr_scheduler"): "Use schedule=.",
    ("criterion", "loss_fn"): "Use loss=.",
    ("default_root_dir", "output_dir", "ckpt_path", "resume"): (
        "Name the folder with run_dir=, and the same script resumes."
    ),
}
"""The arguments of other trainers, and what to do here."""


def with_advice_on_unknown_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Make an unknown keyword argument raise a `SettingError` with advice, in place of Python's `TypeError`."""
    known = list(inspect.signature(function).parameters)

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        if unknown := kwargs.keys() - known:
            name = min(unknown)
            raise SettingError(f"The Trainer has no argument {name!r}.{_advice_for(name, known)}")
        return function(*args, **kwargs)

    return checked


def check_argument_types(optimizer: object, metrics: object, callbacks: object, **functions: object) -> None:
    """Refuse a class in place of an instance, a list in place of a dict, and the like."""
    if isinstance(optimizer, (type, str)):
        raise SettingError("Give an optimizer made for the model, such as torch.optim.Adam(model.parameters()).")
    for name, function in functions.items():
        if isinstance(function, type):
            raise SettingError(f"{name}= was given a class. Give an instance: {function.__name__}().")
        if function is not None and not callable(function):
            raise SettingError(f"{name}= must be a function or a module, not {function!r}.")
    if metrics and not hasattr(metrics, "items"):
        raise SettingError("metrics= is a dict by name, such as {'accuracy': treadle.metrics.Accuracy()}.")
    if not isinstance(callbacks, Iterable):
        raise SettingError(f"callbacks= is a list, such as [{type(callbacks).__name__}(...)].")


def check_parallel_and_compile(parallel: str, compile: bool | str | None) -> None:
    if parallel not in ("ddp", "fsdp"):
        raise SettingError(f"parallel={parallel!r} is unknown. Choose 'ddp' or 'fsdp'.")
    if compile not in (False, True, None, "graphs"):
        raise SettingError(f"compile={compile!r} is unknown. Choose False, True or 'graphs'.")
    if compile == "graphs" and parallel == "fsdp":
        raise SettingError("CUDA graphs need weights that stay in place, and FSDP moves them. Use compile=True.")


def check_custom_update(
    micro_batch: int | None, halve_on_oom: bool, compile: bool | str, precision: str, parallel: str
) -> None:
    """Refuse the arguments that cannot work beside `update=`."""
    features = {
        "micro_batch": micro_batch,
        "halve_on_oom": halve_on_oom,
        "compile": compile,
        "precision='fp16'": precision == "fp16",
        "parallel='fsdp'": parallel == "fsdp",
    }
    for name, is_used in features.items():
        if is_used:
            raise SettingError(
                f"{name} needs Treadle to run the forward and backward passes, which update= takes over."
            )


def check_validation_loaders(val: object) -> None:
    """Refuse a list of loaders, which would otherwise be taken for a list of ready-made batches."""
    if isinstance(val, (list, tuple)) and any(hasattr(item, "dataset") for item in val):
        raise SettingError("Several validation loaders are given by name, as in {'day': loader, 'night': other}.")


def _advice_for(name: str, known: list[str]) -> str:
    for names, advice in _ADVICE_FOR_ARGUMENTS.items():
        if name in names:
            return f" {advice}"
    return did_you_mean(name, known)
