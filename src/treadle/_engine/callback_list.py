"""The callbacks and schedules of a run: checking them, calling them, and gathering their state."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from treadle._engine.callback_state import CallbackState
from treadle.callbacks import Callback
from treadle.errors import SettingError
from treadle.schedules._schedule import Schedule

_HOOKS = ("on_start", "on_batch", "on_gradients", "on_step", "on_eval", "on_end", "on_exit")


class CallbackList:
    def __init__(self, schedules: Sequence[Schedule], callbacks: Iterable[Any]) -> None:
        self.named: dict[str, Any] = {}
        self.running = "loop"
        """The hook that is being called, if any."""
        counts: Counter[str] = Counter()
        for callback in [*schedules, *callbacks]:
            kind = "schedule" if any(callback is each for each in schedules) else _checked(callback)
            counts[kind] += 1
            self.named[kind if counts[kind] == 1 else f"{kind} {counts[kind]}"] = callback
        self._methods = {
            hook: [(name, getattr(each, hook)) for name, each in self.named.items() if _has(each, hook)]
            for hook in _HOOKS
        }
        self.current: str | None = None
        """The name of the callback whose hook is running."""
        self.after_each: Callable[[], None] = lambda: None
        self._keepers = {
            name: c if hasattr(c, "state_dict") else CallbackState(name, c) for name, c in self.named.items()
        }

    def call(self, hook: str, *arguments: Any, only: Callable[[str], bool] | None = None) -> None:
        """`only` chooses among the callbacks by their names."""
        self.running = hook
        try:
            for name, method in self._methods[hook]:
                if only is None or only(name):
                    self._run(name, method, *arguments)
        finally:
            self.running = "loop"

    def catch_up(self, trainer: Any) -> None:
        """Let the trackers send what they still lack of a run that ended before this `fit`."""
        for callback in self.named.values():
            if hasattr(callback, "_catch_up"):
                callback._catch_up(trainer)

    def listens(self, hook: str) -> bool:
        return bool(self._methods[hook])

    def row_values(self, trainer: Any) -> dict[str, Any]:
        values = {}
        for name, callback in self.named.items():
            if _has(callback, "row_values"):
                values.update(self._run(name, callback.row_values, trainer))
        return values

    @property
    def adds_to_rows(self) -> bool:
        return any(_has(callback, "row_values") for callback in self.named.values())

    def watched(self) -> list[str]:
        return [name for callback in self.named.values() if _has(callback, "watches") for name in callback.watches()]

    def describe(self) -> dict[str, Any]:
        """The settings of the schedules, and of the callbacks that declare any."""
        settings = {name: dict(c.settings()) for name, c in self.named.items() if _has(c, "settings")}
        schedules = [settings.pop(name) for name in list(settings) if name.startswith("schedule")]
        return {"schedule": schedules, "callbacks": settings}

    def state_dict(self) -> dict[str, Any]:
        """By name and class, so that a callback that was added or removed does not shift the others' state."""
        return {self.key_of(name): keeper.state_dict() for name, keeper in self._keepers.items()}

    def load_state_dict(self, states: Mapping[str, Any], *, skip: type | tuple[()] = ()) -> None:
        for name, keeper in self._keepers.items():
            if self.key_of(name) in states and not isinstance(self.named[name], skip):
                keeper.load_state_dict(states[self.key_of(name)])

    def key_of(self, name: str) -> str:
        return f"{name} ({type(self.named[name]).__name__.lstrip('_')})" if name.startswith("schedule") else name

    def _run(self, name: str, method: Callable[..., Any], *arguments: Any) -> Any:
        self.current = name
        try:
            return method(*arguments)
        finally:
            self.current = None
            self.after_each()


def _has(callback: Any, name: str) -> bool:
    method = getattr(callback, name, None)
    return callable(method) and getattr(method, "__func__", None) is not getattr(Callback, name)


def _checked(callback: Any) -> str:
    """The callback's name, once it is clear that its hooks will be called."""
    if isinstance(callback, type) or not any(hasattr(callback, hook) for hook in (*_HOOKS, "row_values")):
        raise SettingError(f"{callback!r} is no callback. Pass an instance of a treadle.callbacks.Callback subclass.")
    name = type(callback).__name__
    if isinstance(callback, Schedule):
        raise SettingError("A schedule goes in schedule=, not in callbacks=.")
    for method in dir(type(callback)):
        if method.startswith("on_") and method not in _HOOKS:
            raise SettingError(f"{name}.{method} would never be called. The hooks are {', '.join(_HOOKS)}.")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise SettingError(f"{name} needs both state_dict and load_state_dict, or neither.")
    return name
