"""The mistakes of people who know another trainer, met with advice in place of Python's own error."""

import inspect
from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from treadle.errors import SettingError, nearest

P = ParamSpec("P")
T = TypeVar("T")

_ADVICE = {
    name: advice
    for names, advice in {
        "epochs max_epochs num_train_epochs steps max_steps": "The length goes to fit, as epochs= or steps=.",
        "accumulate_grad_batches gradient_accumulation_steps": "Give the DataLoader the whole update's batch size, "
        "and the Trainer micro_batch=, the samples in one pass.",
        "gradient_clip_val max_grad_norm clipnorm": "Use clip=.",
        "devices gpus num_nodes strategy": "Start the script with torchrun, and it uses every process.",
        "mode": "Metrics know their direction. For another value: monitor={'val/psnr': 'max'}.",
        "scheduler lr_scheduler": "Use schedule=.",
        "criterion loss_fn": "Use loss=.",
        "default_root_dir output_dir ckpt_path resume": "Name the folder with run_dir=, and the same script resumes.",
    }.items()
    for name in names.split()
}


def with_advice(function: Callable[P, T]) -> Callable[P, T]:
    known = list(inspect.signature(function).parameters)

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        for name in sorted(kwargs.keys() - known):
            advice = f" {_ADVICE[name]}" if name in _ADVICE else nearest(name, known)
            raise SettingError(f"The Trainer has no argument {name!r}.{advice}")
        return function(*args, **kwargs)

    return checked


def check_kinds(optimizer: Any, metrics: Any, callbacks: Any, **functions: Any) -> None:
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


def check_validation(val: Any) -> None:
    """A list of ready-made batches is a stream, but a list of loaders is none."""
    if isinstance(val, (list, tuple)) and any(hasattr(each, "dataset") for each in val):
        raise SettingError("Several validation loaders are given by name, as in {'day': loader, 'night': other}.")
