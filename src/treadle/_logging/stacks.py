"""Saying where a thread is: its Python stack, and the sample that it is loading."""

import inspect
import reprlib
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType

_MAX_FRAMES = 25


def frames_of(innermost: FrameType | None) -> list[FrameType]:
    """The whole stack, outermost first."""
    return [frame for frame, _ in traceback.walk_stack(innermost)][::-1] if innermost else []


def runs_in(frames: list[FrameType], *modules: str) -> bool:
    """Whether any of the frames belongs to one of these modules or packages."""
    prefixes = tuple(f"{module}." for module in modules)
    return any(f"{frame.f_globals.get('__name__')}.".startswith(prefixes) for frame in frames)


def describe(who: str, frames: list[FrameType]) -> str:
    sample = _sample_in(frames)
    stack = "".join(traceback.format_stack(frames[-1], _MAX_FRAMES)).rstrip() if frames else ""
    return f"{who} is {f'loading {sample}, ' if sample else ''}here:\n{stack}"


def _sample_in(frames: list[FrameType]) -> str | None:
    """Read from the arguments of the data set's `__getitem__`, so that loading pays nothing for it."""
    is_loading = False
    for frame in frames:
        if runs_in([frame], "treadle._data", "torch.utils.data"):
            is_loading = True
        elif is_loading and frame.f_code.co_name in ("__getitem__", "__getitems__"):
            arguments = inspect.getargvalues(frame)
            if len(arguments.args) >= 2:
                dataset, index = (arguments.locals.get(name) for name in arguments.args[:2])
                return f"sample {reprlib.repr(index)} of {type(dataset).__name__}{_file_of(dataset, index)}"
    return None


def _file_of(dataset: object, index: object) -> str:
    with suppress(Exception):  # a name must not cost the report
        if hasattr(dataset, "sample_name"):
            return f" ({dataset.sample_name(index)})"
        if isinstance(path := vars(dataset)["samples"][index][0], (str, Path)):  # torchvision's folders
            return f" ({path})"
    return ""
