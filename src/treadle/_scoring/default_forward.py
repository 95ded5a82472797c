"""How `predict` calls the model on a batch when it is given no `forward` function."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from treadle import _seeding
from treadle._checkpoint.weights import unwrap_model
from treadle.errors import SettingError

_LOSS_KEYS = ("labels", "start_positions", "end_positions", "next_sentence_label")
"""With one of these, a Hugging Face model adds its loss to the outputs."""
_LABEL_KEYS = ("target", "targets", "y", "label_ids")
_IDENTIFIER_WORDS = ("id", "idx", "index")


class _Forward(NamedTuple):
    """The signature of a model's `forward`."""

    names: list[str]
    """Its arguments in order, without `*args` and `**kwargs`."""
    required: list[str]
    takes_any_keyword: bool


class _Arguments(NamedTuple):
    """Which of a dict's keys go to the model, and how."""

    keys: list[Any]
    by_name: bool


class DefaultForward:
    """Calls the model on a batch's input: the batch itself, or its first item if it is a tuple or a list.

    A model may take a dict whole, its entries as keywords, or its one input. A signature such as `forward(x)` does not
    say which, so the first batch is offered whole. What worked for that batch is done with the rest.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._takes_dicts: bool | None = None

    def __call__(self, model: nn.Module, batch: Any) -> Any:
        is_sequence = isinstance(batch, (tuple, list))
        inputs = batch[0] if is_sequence else batch
        if self._takes_dicts or not isinstance(inputs, Mapping):
            return model(inputs)
        forward = _signature_of(unwrap_model(model).forward)
        arguments = _match(forward, inputs)
        dict_error = None
        if self._takes_dicts is None and not _names_the_entries(forward, inputs):
            try:
                with _seeding.preserving_rng(self._device):  # a call that fails must not use up random numbers
                    output = model(inputs)
            except Exception as error:
                if _is_unrelated_to_type(error):
                    raise
                dict_error = error
            else:
                self._takes_dicts = True
                return output
        self._takes_dicts = False

        source = "batch[0]" if is_sequence else "batch"
        if arguments is None:
            raise _refusal(forward, inputs, source, dict_error) from dict_error
        try:
            return _call(model, forward, inputs, arguments)
        except Exception as error:
            error.add_note(f"The model was called as {_as_code(arguments, source)}. For another call, pass forward=.")
            if dict_error is None:
                raise
            error.add_note(f"On the whole dict it had failed too, with {dict_error!r}.")
            raise error from dict_error


def _signature_of(forward: Callable[..., Any]) -> _Forward:
    try:
        parameters = list(inspect.signature(forward).parameters.values())
    except ValueError:  # a builtin function has none
        return _Forward(["input"], ["input"], takes_any_keyword=False)
    named = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
    return _Forward(
        names=[item.name for item in named],
        required=[item.name for item in named if item.default is item.empty],
        takes_any_keyword=any(item.kind is item.VAR_KEYWORD for item in parameters),
    )


def _names_the_entries(forward: _Forward, inputs: Mapping[Any, Any]) -> bool:
    """Return whether the signature alone shows that the model does not take the dict whole."""
    shared_names = [name for name in forward.names if name in inputs]
    return len(forward.required) > 1 or (len(shared_names) > 1 and forward.names[0] in inputs)


def _is_unrelated_to_type(error: Exception) -> bool:
    """Return whether the model did take the dict as one: it has missed a key, or has run out of memory."""
    has_missed_key = isinstance(error, KeyError) and any(isinstance(key, str) for key in error.args)
    return has_missed_key or isinstance(error, torch.OutOfMemoryError)


def _match(forward: _Forward, inputs: Mapping[Any, Any]) -> _Arguments | None:
    """Return the one way to give the dict's entries to `forward`, or None if there is none or several."""
    optional = [name for name in forward.names[1:] if name not in forward.required]
    if any(name in inputs and name not in _LOSS_KEYS and _is_label(name) for name in optional):
        return None  # it may be a condition, as in a diffusion model, or may ask for the loss
    named = [name for name in forward.names if name in inputs and (name in forward.required or name not in _LOSS_KEYS)]
    others = [key for key in inputs if key not in forward.names and not _is_label(key)]
    other_tensors = [
        key for key in others if isinstance(inputs[key], Tensor) and _last_word(key) not in _IDENTIFIER_WORDS
    ]
    if all(name in inputs for name in forward.required) and (named or not forward.names):
        if forward.takes_any_keyword:
            return _Arguments(named + others, by_name=True)
        has_unfilled_argument = any(name not in inputs and name not in _LOSS_KEYS for name in forward.names)
        if named:  # another tensor may be meant for that argument, as `attention_mask` for `mask`
            return None if other_tensors and has_unfilled_argument else _Arguments(named, by_name=True)
    if not named and len(forward.required) <= 1 and len(other_tensors) == 1:
        return _Arguments(other_tensors, by_name=False)
    return None


def _call(model: nn.Module, forward: _Forward, inputs: Mapping[Any, Any], arguments: _Arguments) -> Any:
    if not arguments.by_name:
        return model(inputs[arguments.keys[0]])
    keywords = {key: inputs[key] for key in arguments.keys}
    if "use_cache" in forward.names:  # every batch's attention cache would stay on the device
        keywords.setdefault("use_cache", False)
    return model(**keywords)


def _refusal(forward: _Forward, inputs: Mapping[Any, Any], source: str, dict_error: Exception | None) -> SettingError:
    keys = [key for key in inputs if not _is_label(key)] or list(inputs)
    example = _Arguments(keys[: max(len(forward.required), 1)], by_name=False)
    named = [name for name in forward.names if name in keys]
    if named and set(forward.required) <= set(named):
        example = _Arguments(named, by_name=True)
    message = (
        f"Treadle cannot tell how forward({', '.join(forward.names)}) takes a batch with the keys "
        f"{', '.join(map(str, inputs))}. Say how, as in forward=lambda model, batch: {_as_code(example, source)}."
    )
    if dict_error is not None:
        message += f" On the whole dict the model failed with {dict_error!r}."
    return SettingError(message)


def _as_code(arguments: _Arguments, source: str) -> str:
    items = [f"{key}={source}[{key!r}]" if arguments.by_name else f"{source}[{key!r}]" for key in arguments.keys]
    return f"model({', '.join(items)})"


def _is_label(key: object) -> bool:
    is_plain_label = key in (*_LOSS_KEYS, *_LABEL_KEYS)
    return is_plain_label or _last_word(key) in ("label", "labels")


def _last_word(key: object) -> str:
    return str(key).lower().rpartition("_")[2]
