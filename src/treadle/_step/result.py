"""What an objective returns (`Result`), and its validated form (`ForwardOutput`)."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treadle import _nest
from treadle.errors import SettingError

Weight = Tensor | float
"""What a loss term is a mean over: a count of samples, pixels or tokens, or a sum of class weights."""


@dataclass(frozen=True)
class Result:
    """What an objective returns when a bare loss is not enough.

    Args:
        loss: One loss, or a dict of named terms, which are summed. A `val_objective` may leave it out.
        output: The model's output, which the metrics are given.
        target: The target, which the metrics are given.
        weight: What the loss is a mean over, such as the number of valid pixels; or a dict with one such number for
            each term. By default it is the number of samples. Treadle weights each batch by it, so the epoch's mean
            loss and accumulated gradients match one large batch.
        logs: Other scalars or vectors to record. Each is averaged over the samples, or by its entry in `weight`.
        per_sample: Each sample's loss, by which the report names the hardest samples. It is not trained on.
    """

    loss: Tensor | Mapping[str, Tensor] | None = None
    output: Any = None
    target: Any = None
    weight: Weight | Mapping[str, Weight] | None = None
    logs: Mapping[str, Tensor | float] | None = None
    per_sample: Tensor | None = field(default=None, kw_only=True)


class ForwardOutput(NamedTuple):
    """A `Result` that has been validated, with its defaults filled in."""

    terms: dict[str, Tensor]
    """The loss terms by name. A bare loss is the term whose name is empty."""
    logs: dict[str, Tensor]
    weights: dict[str, Weight]
    """One for each term and log. It is a tensor only if it is on a GPU, where reading it would mean a wait."""
    has_per_term_weights: bool
    """Whether the objective gave a dict of weights."""
    output: Any
    target: Any
    per_sample: Tensor | None


def validate_result(returned: Any, num_samples: int) -> ForwardOutput:
    """Convert an objective's loss, dict of loss terms or `Result`. Raise `SettingError` if it is malformed."""
    if isinstance(returned, Mapping) and "loss" in returned and len(returned) > 1:
        raise SettingError(
            f"A dict's terms are summed, and this one has 'loss' among them: {', '.join(map(str, returned))}. "
            "To train on it alone and record the others, return treadle.Result(loss, logs={...})."
        )
    result = returned if isinstance(returned, Result) else Result(returned)
    raw_terms = result.loss if isinstance(result.loss, Mapping) else {"": result.loss}
    return _to_forward_output(result, raw_terms, num_samples)


def validate_val_result(returned: Any, num_samples: int) -> ForwardOutput:
    """Convert what a `val_objective` returned: a loss, a dict of scores, or a `Result`, which needs no loss."""
    if isinstance(returned, Mapping):  # summing them, as an objective's terms are, would make a loss of any score
        scores = {name: value for name, value in returned.items() if name != "loss"}
        returned = Result(returned.get("loss"), logs=scores)
    if isinstance(returned, Result) and returned.loss is None:
        return _to_forward_output(returned, None, num_samples)
    return validate_result(returned, num_samples)


def _to_forward_output(result: Result, raw_terms: Mapping[str, object] | None, num_samples: int) -> ForwardOutput:
    """`raw_terms` is None for a result that has no loss."""
    terms = {name: _validate_term(name, term) for name, term in (raw_terms or {}).items()}
    logs = {name: torch.as_tensor(value).detach().clone() for name, value in (result.logs or {}).items()}

    raw_weights = result.weight if isinstance(result.weight, Mapping) else dict.fromkeys(terms or logs, result.weight)
    names = [*terms, *logs]
    lacks_terms = raw_terms is not None and not terms
    if lacks_terms or len(set(names)) < len(names) or not raw_weights.keys() <= set(names):
        raise SettingError(
            f"The objective gave the terms {list(terms)}, the logs {list(logs)} and weights for {list(raw_weights)}. "
            "It needs a term, a different name for each, and weights only for those names."
        )
    return ForwardOutput(
        terms=terms,
        logs=logs,
        weights={name: _validate_weight(raw_weights.get(name), num_samples) for name in names},
        has_per_term_weights=isinstance(result.weight, Mapping),
        output=_nest.map_tensors(Tensor.detach, result.output),
        target=result.target,
        per_sample=_validate_per_sample(result.per_sample, num_samples),
    )


def _validate_term(name: str, term: object) -> Tensor:
    """Return the loss term as a scalar tensor."""
    if isinstance(term, (int, float)):
        return torch.tensor(float(term))
    if not isinstance(term, Tensor) or term.numel() != 1:
        subject = f"The loss term {name!r}" if name else "The loss"
        actual = f"a tensor of shape {tuple(term.shape)}" if isinstance(term, Tensor) else f"a {type(term).__name__}"
        raise SettingError(
            f"{subject} is {actual}, but must be a single number in a tensor. "
            "To return more, use treadle.Result(loss, output=..., target=...)."
        )
    return term.reshape(()) if term.ndim else term


def _validate_weight(weight: Any, num_samples: int) -> Weight:
    """Return the weight as a Python number, or as a scalar tensor if it is on a GPU."""
    if weight is None or not num_samples:
        return num_samples
    if type(weight) is int and weight >= 0:
        return weight
    if isinstance(weight, Tensor) and weight.numel() == 1 and not weight.is_cpu:
        return weight.detach().reshape(())
    is_array_of_one = hasattr(weight, "item") and not any(size > 1 for size in weight.shape)
    number = weight.item() if is_array_of_one else weight
    if not isinstance(number, (int, float)) or not number >= 0:
        raise SettingError(f"A Result's weight is one number, 0 or more, such as mask.sum(). This one is {weight!r}.")
    return number


def _validate_per_sample(losses: object, num_samples: int) -> Tensor | None:
    if losses is None or not num_samples:
        return None
    if not isinstance(losses, Tensor) or losses.shape != (num_samples,):
        raise SettingError(
            f"A Result's per_sample must be a tensor with one loss for each of the {num_samples} samples."
        )
    return losses.detach().clone()
