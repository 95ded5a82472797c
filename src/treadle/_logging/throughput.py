"""Throughput: samples and tokens a second, the utilisation of a GPU's FLOPs (MFU), and peak memory.

These depend on the machine, so they go to `timing.jsonl` and `run.json`, and never into the exact logs.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from treadle._run.text import format_amount

SPEED_NAMES = ("samples_per_s", "tokens_per_s", "mfu", "peak_memory_bytes")

Speed = dict[str, float]
"""Those values of `SPEED_NAMES` that are known."""


class Workload(Protocol):
    """What the engine knows of the batches, the model and the device."""

    local_tokens: int
    """The tokens in this process's batches so far. It stays 0 if they hold none."""
    local_samples: int
    """The samples that those tokens were in."""

    def utilisation(self, samples_per_second: float, tokens_per_second: float | None) -> float | None:
        """Return the share of the job's peak FLOPs that this speed uses, if that is known."""

    def peak_memory(self) -> int | None:
        """Return the most bytes that this process has held on its device, if that is known."""


class Totals(NamedTuple):
    """The work of an attempt up to some moment."""

    seconds: float = 0.0
    """The time spent on data and compute, without validation and saving."""
    samples: int = 0
    """The samples of all processes."""
    local_tokens: int = 0
    local_samples: int = 0


def speed_between(start: Totals, end: Totals, workload: Workload | None) -> Speed:
    """Return the whole job's speed between two moments, or nothing if no time lies between them."""
    seconds = end.seconds - start.seconds
    if seconds <= 0:
        return {}
    speed = {"samples_per_s": (end.samples - start.samples) / seconds}
    if end.local_samples:
        # Batches are seen a few steps before they are counted, so the span may have seen none.
        since = start if end.local_samples > start.local_samples else Totals()
        tokens_per_sample = (end.local_tokens - since.local_tokens) / (end.local_samples - since.local_samples)
        speed["tokens_per_s"] = speed["samples_per_s"] * tokens_per_sample
    if workload and (mfu := workload.utilisation(speed["samples_per_s"], speed.get("tokens_per_s"))):
        speed["mfu"] = mfu
    speed = {name: float(f"{value:.5g}") for name, value in speed.items()}
    if workload and (memory := workload.peak_memory()):
        speed["peak_memory_bytes"] = memory
    return speed


def speed_in(entry: object) -> Speed:
    """Return the speed in a line of `timing.jsonl` or in an attempt's `speed`, without values that are damaged."""
    if not isinstance(entry, dict):
        return {}
    numbers = {name: entry[name] for name in SPEED_NAMES if type(entry.get(name)) in (int, float)}
    return {name: value for name, value in numbers.items() if 0 <= value < 1e30}


def format_speed(speed: Mapping[str, float]) -> dict[str, str]:
    """Return each value as text, by its label: `samples/s`, `tokens/s`, `MFU` and `peak memory`."""
    texts = {}
    if "samples_per_s" in speed:
        texts["samples/s"] = _format_rate(speed["samples_per_s"])
    if "tokens_per_s" in speed:
        texts["tokens/s"] = _format_rate(speed["tokens_per_s"])
    if "mfu" in speed:
        texts["MFU"] = f"{speed['mfu']:.1%}"
    if "peak_memory_bytes" in speed:
        texts["peak memory"] = f"{format_amount(speed['peak_memory_bytes'])}B"
    return texts


def speed_phrases(speed: Mapping[str, float]) -> list[str]:
    """Return phrases such as `1,204 samples/s` and `2.1GB peak memory`."""
    return [f"{text} {label}" for label, text in format_speed(speed).items()]


def _format_rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"
