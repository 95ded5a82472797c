"""The search space of a hyperparameter search: reading `--over`, and choosing a grid or random draws from it."""

import itertools
import math
import random
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from treadle._commands.config import check_url_setting, parse_yaml
from treadle.errors import SettingError

MAX_TRIALS = 1000
_MAX_ATTEMPTS_PER_DRAW = 50
_MAX_RANGE_END = 1e18
_RANGE = re.compile(r"([-+]?\d[\d.]*?(?:e[-+]?\d+)?)\.\.([-+]?\d[\d.]*(?:e[-+]?\d+)?)", re.IGNORECASE)


class Range(NamedTuple):
    """The numbers from `low` to `high`, both included."""

    low: float
    high: float

    @property
    def is_of_integers(self) -> bool:
        return isinstance(self.low, int) and isinstance(self.high, int)


Choices = list[object] | Range
"""The values that one setting may take."""
Combination = dict[str, object]
"""A value for each setting that is varied."""


def parse_choices(argument: str) -> tuple[str, Choices]:
    """Return the key and the choices of one `--over key=a,b,c` or `--over key=low..high`."""
    key, _, values = argument.partition("=")
    key = key.replace("-", "_")
    for value in values.split(","):
        check_url_setting(key, value.strip(" '\""))
    if ends := _RANGE.fullmatch(values):
        low, high = (parse_yaml(end, argument) for end in ends.groups())
        are_numbers = isinstance(low, (int, float)) and isinstance(high, (int, float))
        if not (are_numbers and -_MAX_RANGE_END < low < high < _MAX_RANGE_END):
            raise SettingError(f"--over {argument}: a range goes from a lower number to a higher one, under 1e18.")
        return key, Range(low, high)
    if not key or not (listed := parse_yaml(f"[{values}]", f"--over {argument}")):
        raise SettingError(f"--over {argument} must be key=a,b,c or key=low..high.")
    return key, listed


def grid(space: Mapping[str, Choices]) -> list[Combination]:
    """Return every combination, for a grid search."""
    axes: list[Sequence[object]] = []
    for choices in space.values():
        if not isinstance(choices, Range):
            axes.append(choices)
        elif choices.is_of_integers:
            axes.append(range(int(choices.low), int(choices.high) + 1))
        else:
            raise SettingError("A range of fractions needs --random N, the number of runs to draw.")
    count = math.prod(map(len, axes))
    if count > MAX_TRIALS:
        raise SettingError(f"That is a grid of {count:,} runs. Draw some of them with --random N.")
    return [dict(zip(space, values, strict=True)) for values in itertools.product(*axes)]


def random_draws(space: Mapping[str, Choices], count: int) -> list[Combination]:
    """Return up to `count` different combinations, for a random search. A higher count begins with the same ones."""
    if not 1 <= count <= MAX_TRIALS:
        raise SettingError(f"--random {count} must be from 1 to {MAX_TRIALS}.")
    rng = random.Random(0)
    combinations: list[Combination] = []
    for _ in range(_MAX_ATTEMPTS_PER_DRAW * count):
        combination = {key: _value_at(choices, rng.random()) for key, choices in space.items()}
        if combination not in combinations:
            combinations.append(combination)
        if len(combinations) == count:
            break
    return combinations


def _value_at(choices: Choices, quantile: float) -> object:
    """Return the value at a quantile from 0 to 1. A range that spans a factor of ten or more is log-uniform."""
    if not isinstance(choices, Range):
        return choices[int(quantile * len(choices))]
    low, high = choices
    is_log_uniform = 0 < 10 * low <= high
    value = low * (high / low) ** quantile if is_log_uniform else low + quantile * (high - low)
    return round(value) if choices.is_of_integers else float(f"{value:.3g}")
