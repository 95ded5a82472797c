"""Stack traces for a stalled run: where a thread is, and which sample it is loading."""

import inspect
import reprlib
import traceback
from contextlib import suppress
from pathlib import Path
from types import FrameType

_MAX_FRAMES = 25


def frames_of(innermost: FrameType | None) -> list[FrameType]:
    """Return the whole stack, outermost first."""
    if innermost is None:
        return []
    frames = [frame for frame, _ in traceback.walk_stack(innermost)]
    return frames[::-1]


def runs_in(frames: list[FrameType], *modules: str) -> bool:
    """Return whether any of the frames belongs to one of these modules or packages."""
    prefixes = tuple(f"{module}." for module in modules)
    return any(f"{frame.f_globals.get('__name__')}.".startswith(prefixes) for frame in frames)


def describe(who: str, frames: list[FrameType]) -> str:
    """Return a message such as `Worker 2 is loading sample 7 of Photos, here:`, followed by the stack trace."""
    sample = _sample_being_loaded(frames)
    activity = f"loading {sample}, " if sample else ""
    stack = "".join(traceback.format_stack(frames[-1], _MAX_FRAMES)).rstrip() if frames else ""
    return f"{who} is {activity}here:\n{stack}"


def _sample_being_loaded(frames: list[FrameType]) -> str | None:
    """Name the sample from the arguments of the data set's `__getitem__`, so that loading pays nothing for it."""
    is_loading = False
    for frame in frames:
        if runs_in([frame], "treadle._data", "torch.utils.data"):
            is_loading = True
        elif is_loading and frame.f_code.co_name in ("__getitem__", "__getitems__"):
            arguments = inspect.getargvalues(frame)
            if len(arguments.args) >= 2:
                dataset = arguments.locals.get(arguments.args[0])
                index = arguments.locals.get(arguments.args[1])
                return f"sample {reprlib.repr(index)} of {type(dataset).__name__}{_name_in_brackets(dataset, index)}"
    return None


def _name_in_brackets(dataset: object, index: object) -> str:
    """Return the sample's name or file, as in ` (cats/7.jpg)`, or nothing if the data set does not tell."""
    with suppress(Exception):  # a name must not cost the report
        if hasattr(dataset, "sample_name"):
            return f" ({dataset.sample_name(index)})"
        path = vars(dataset)["samples"][index][0]  # torchvision's folders
        if isinstance(path, (str, Path)):
            return f" ({path})"
    return ""
