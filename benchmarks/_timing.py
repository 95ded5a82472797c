"""Timing for the benchmarks. Contenders take turns, so that a busy moment slows them alike."""

import statistics

import torch


def in_turns(contenders, rounds, *, warm=True):
    """Return the measurements of each contender, a function that takes one.

    With `warm`, a round comes first that does not count.
    """
    measurements = {name: [] for name in contenders}
    for _ in range(rounds + warm):
        for name, measure in contenders.items():
            measurements[name].append(measure())
    return {name: values[warm:] for name, values in measurements.items()}


def show(title, measurements, unit):
    """Print the median with the range, and the median of each round's ratio to the first contender."""
    print(f"\n{title}")
    base = next(iter(measurements.values()))
    for name, values in measurements.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(values, base, strict=True))
        spread = f"({min(values):,.4g} to {max(values):,.4g})"
        print(f"  {name:<44}{statistics.median(values):>9,.4g} {unit}  {spread:<22}{ratio:6.2f} times", flush=True)


def synchronize(device):
    if device == "cuda":
        torch.cuda.synchronize()
