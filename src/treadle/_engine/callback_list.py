"""The callbacks and learning-rate schedules of a run: checking them, calling their hooks, and saving their state."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Protocol, get_args

from treadle._engine.callback_state import CallbackState
from treadle.callbacks import Callback, Loop
from treadle.errors import SettingError
from treadle.schedules._schedule import Schedule

Hook = Literal["on_start", "on_batch", "on_gradients", "on_step", "on_eval", "on_end", "on_exit"]

_HOOKS: tuple[Hook, ...] = get_args(Hook)
_NO_HOOK = "loop"
"""Stands for the body of the caller's loop over `fit_steps`. It goes into the seed of a `predict` there."""


class _Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> None: ...


class CallbackList:
    """Calls the schedules, which are callbacks too, and then the callbacks, each in the order given."""

    def __init__(self, schedules: Sequence[Schedule], callbacks: Iterable[object]) -> None:
        self.named: dict[str, Any] = {}
        """Each by its class's name or as `schedule`, with a number from the second of that name on."""
        self.running_hook: str = _NO_HOOK
        """The hook that is being called."""
        self.running_callback: str | None = None
        """The name of the callback whose hook is being called."""
        self.after_each_hook: Callable[[], None] = lambda: None
        self._schedule_names: set[str] = set()

        counts: Counter[str] = Counter()
        for callback in [*schedules, *callbacks]:
            is_schedule = any(callback is schedule for schedule in schedules)
            if not is_schedule:
                _check_callback(callback)
            stem = "schedule" if is_schedule else type(callback).__name__
            counts[stem] += 1
            name = stem if counts[stem] == 1 else f"{stem} {counts[stem]}"
            self.named[name] = callback
            if is_schedule:
                self._schedule_names.add(name)

        self._methods_by_hook = {hook: self._methods(hook) for hook in _HOOKS}
        self._states: dict[str, _Stateful] = {
            name: callback if hasattr(callback, "state_dict") else CallbackState(name, callback)
            for name, callback in self.named.items()
        }

    def call(self, hook: Hook, *arguments: object, only: Callable[[str], bool] | None = None) -> None:
        """Call `hook` of every callback that has it, or only of those whose names `only` accepts."""
        self.running_hook = hook
        try:
            for name, method in self._methods_by_hook[hook]:
                if only is None or only(name):
                    self._call_method(name, method, *arguments)
        finally:
            self.running_hook = _NO_HOOK

    def has_hook(self, hook: Hook) -> bool:
        """Return whether any callback has `hook`."""
        return bool(self._methods_by_hook[hook])

    def catch_up(self, trainer: Loop) -> None:
        """Let the experiment trackers send what they still lack of a run that ended before this `fit`."""
        for callback in self.named.values():
            if hasattr(callback, "_catch_up"):
                callback._catch_up(trainer)

    def forget_scores(self) -> None:
        """Have Treadle's callbacks forget the scores so far. A branch's are not comparable with its parent's."""
        for callback in self.named.values():
            if hasattr(callback, "_forget_scores"):
                callback._forget_scores()

    @property
    def may_read_loss(self) -> bool:
        """Whether a callback of the user's has a hook in which `trainer.loss` exists."""
        methods = self._methods_by_hook["on_gradients"] + self._methods_by_hook["on_step"]
        return any(not str(getattr(method, "__module__", "")).startswith("treadle.") for _, method in methods)

    @property
    def needs_outputs(self) -> bool:
        """Whether a callback asks for `trainer.outputs` also of a batch that is split into micro-batches."""
        return any(getattr(callback, "needs_outputs", False) for callback in self.named.values())

    @property
    def adds_to_rows(self) -> bool:
        """Whether any callback adds values to the rows of the history."""
        return any(_overrides(callback, "row_values") for callback in self.named.values())

    def row_values(self, trainer: Loop) -> dict[str, Any]:
        """Return the values that the callbacks add to a row of the history."""
        values = {}
        for name, method in self._methods("row_values"):
            values.update(self._call_method(name, method, trainer))
        return values

    def watched_names(self) -> list[str]:
        """Return the names of the history's values that the callbacks read."""
        names: list[str] = []
        for _, watches in self._methods("watches"):
            names.extend(watches())
        return names

    def callback_settings(self) -> dict[str, dict[str, Any]]:
        """Return the settings of each callback that declares any, which a resume compares."""
        methods = self._methods("settings")
        return {name: dict(settings()) for name, settings in methods if name not in self._schedule_names}

    def state_dict(self) -> dict[str, Any]:
        return {self.stored_key(name): state.state_dict() for name, state in self._states.items()}

    def load_state_dict(self, saved: Mapping[str, Any], *, skip: type | tuple[()] = ()) -> None:
        """Restore the callbacks that `saved` knows, except for the instances of `skip`."""
        for name, state in self._states.items():
            key = self.stored_key(name)
            if key in saved and not isinstance(self.named[name], skip):
                state.load_state_dict(saved[key])

    def stored_key(self, name: str) -> str:
        """Return a callback's key in a checkpoint.

        It names the class, so that a callback that was added or removed does not shift the others' state.
        """
        if name in self._schedule_names:
            return f"{name} ({type(self.named[name]).__name__.lstrip('_')})"
        return name

    def _methods(self, method_name: str) -> list[tuple[str, Callable[..., Any]]]:
        """Return the name and the bound method of each callback that has a method of this name."""
        return [
            (name, getattr(callback, method_name))
            for name, callback in self.named.items()
            if _overrides(callback, method_name)
        ]

    def _call_method(self, name: str, method: Callable[..., Any], *arguments: object) -> Any:
        self.running_callback = name
        try:
            return method(*arguments)
        finally:
            self.running_callback = None
            self.after_each_hook()


def _overrides(callback: object, method_name: str) -> bool:
    """Return whether the callback has this method, other than the empty one of `Callback`."""
    method = getattr(callback, method_name, None)
    return callable(method) and getattr(method, "__func__", None) is not getattr(Callback, method_name)


def _check_callback(callback: object) -> None:
    """Raise unless this is a callback, all of whose hooks will be called."""
    if isinstance(callback, type) or not any(hasattr(callback, hook) for hook in (*_HOOKS, "row_values")):
        raise SettingError(f"{callback!r} is no callback. Pass an instance of a treadle.callbacks.Callback subclass.")
    if isinstance(callback, Schedule):
        raise SettingError("A schedule goes in schedule=, not in callbacks=.")
    class_name = type(callback).__name__
    for method_name in dir(type(callback)):
        if method_name.startswith("on_") and method_name not in _HOOKS:
            raise SettingError(f"{class_name}.{method_name} would never be called. The hooks are {', '.join(_HOOKS)}.")
    if hasattr(callback, "state_dict") != hasattr(callback, "load_state_dict"):
        raise SettingError(f"{class_name} needs both state_dict and load_state_dict, or neither.")
