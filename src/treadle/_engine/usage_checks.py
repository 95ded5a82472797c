"""Checks of the Trainer's arguments. The usual mistakes of people who know another trainer get advice."""

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from torch import nn

from treadle._configs import omega
from treadle._configs.partials import makes_scheduler
from treadle._engine.argument_advice import ADVICE_FOR_ARGUMENT, PRECISION_FOR, WEIGHT_DTYPE_FOR
from treadle.errors import SettingError, did_you_mean

P = ParamSpec("P")
T = TypeVar("T")


def with_advice_on_unknown_arguments(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `Trainer.__init__`, to answer another trainer's keyword or precision with advice."""
    known = list(inspect.signature(function).parameters)[1:]

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        _check_names("The Trainer", kwargs, known)
        _check_precision(kwargs.get("precision", "fp32"))
        return function(*args, **kwargs)

    return checked


def with_advice_on_fit_data(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate `Trainer.fit`, which Lightning gives the model first, and whose data other trainers name otherwise."""

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> T:
        data = args[1:]
        if data and isinstance(data[0], nn.Module):
            raise SettingError(f"fit was given a model. {ADVICE_FOR_ARGUMENT['model']}")
        if not data and "train" not in kwargs:  # Python would only say that `train` is missing
            check_fit_options(kwargs.keys() & {"model", "train_dataloaders", "datamodule", "x"}, known=())
        return function(*args, **kwargs)

    return checked


def check_fit_options(names: Iterable[str], known: Collection[str]) -> None:
    """Raise `SettingError`, with advice, for the keyword arguments of `fit` that are not among the `known` ones."""
    _check_names("fit", names, known)


def as_callbacks(callbacks: Any) -> Any:
    """Return `callbacks=` as a list if it is a config's group: a dict by name, in which None turns one off."""
    if callbacks is None:
        return []
    callbacks = omega.instantiated(callbacks)
    if isinstance(callbacks, Mapping):
        return [callback for callback in callbacks.values() if callback is not None]
    return callbacks


def as_schedule_argument(schedule: Any) -> Any:
    """Return `schedule=` in plain lists and dicts. Refuse a function that makes a torch scheduler."""
    schedule = omega.instantiated(schedule)
    if isinstance(schedule, Mapping):
        return {name: as_schedule_argument(item) for name, item in schedule.items()}
    if isinstance(schedule, (list, tuple)):
        return [as_schedule_argument(item) for item in schedule]
    if makes_scheduler(schedule):
        raise SettingError(
            "Treadle cannot tell whether the scheduler that this function makes counts steps or epochs, and a wrong "
            "guess would be silent. Wrap the function in treadle.schedules.per_step(...) or "
            "treadle.schedules.per_epoch(...)."
        )
    return schedule


def check_argument_types(optimizer: object, metrics: object, callbacks: object, **functions: object) -> None:
    """Refuse a class in place of an instance, a list in place of a dict, and the like."""
    if isinstance(optimizer, (type, str)):
        raise SettingError("Give an optimizer made for the model, such as torch.optim.Adam(model.parameters()).")
    if isinstance(optimizer, (list, tuple, dict)):
        items = optimizer.values() if isinstance(optimizer, dict) else optimizer
        if any(callable(item) and not hasattr(item, "param_groups") for item in items):
            raise SettingError(
                "Treadle cannot tell which parameters each of these optimizers should get. Build them, or give one "
                "function, as in lambda model: {'head': make_optimizer(model.head.parameters()), ...}."
            )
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
    if parallel not in ("ddp", "fsdp", "hsdp"):
        raise SettingError(f"parallel={parallel!r} is unknown. Choose 'ddp', 'fsdp' or 'hsdp'.")
    if compile not in (False, True, None, "graphs"):
        raise SettingError(f"compile={compile!r} is unknown. Choose False, True or 'graphs'.")
    if compile == "graphs" and parallel != "ddp":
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
        f"parallel={parallel!r}": parallel != "ddp",
    }
    for name, is_used in features.items():
        if is_used:
            raise SettingError(
                f"{name} needs Treadle to run the forward and backward passes, which update= takes over."
            )


def check_validation_loaders(val: object) -> None:
    """Refuse a list of loaders, which would otherwise be taken for a list of ready-made batches."""
    val = omega.resolved(val)
    if isinstance(val, (list, tuple)) and any(hasattr(item, "dataset") for item in val):
        raise SettingError("Several validation loaders are given by name, as in {'day': loader, 'night': other}.")


def _check_names(owner: str, names: Iterable[str], known: Collection[str]) -> None:
    """Name every unknown argument at once, since a ported script has several."""
    lines = [f"{owner} has no argument {name!r}.{_advice_for(name, known)}" for name in names if name not in known]
    if lines:
        raise SettingError("\n".join(lines))


def _advice_for(name: str, known: Collection[str]) -> str:
    if name in ADVICE_FOR_ARGUMENT:
        return f" {ADVICE_FOR_ARGUMENT[name]}"
    return did_you_mean(name, known)


def _check_precision(precision: object) -> None:
    """Translate another trainer's name. Any other unknown one is refused where the precision is used."""
    refusal = f"precision={precision!r} is unknown."
    if own_name := PRECISION_FOR.get(str(precision)):
        raise SettingError(f"{refusal} It is {own_name!r} here, of fp32, tf32, bf16, fp16.")
    if dtype := WEIGHT_DTYPE_FOR.get(str(precision)):
        raise SettingError(
            f"{refusal} For weights of that type, leave it out, call model.to(torch.{dtype}), and convert the inputs "
            "too. 'bf16' and 'fp16' are mixed precision."
        )
