"""Contenders take turns, so that a busy moment slows them alike."""

import statistics

import torch


def in_turns(contenders, rounds, *, warm=True):
    """Each is a function that gives one figure. With `warm`, a round comes first that does not count."""
    figures = {name: [] for name in contenders}
    for _ in range(rounds + warm):
        for name, measure in contenders.items():
            figures[name].append(measure())
    return {name: own[warm:] for name, own in figures.items()}


def show(title, figures, unit):
    """The median with the range, and the median of each round's ratio to the first contender."""
    print(f"\n{title}")
    base = next(iter(figures.values()))
    for name, own in figures.items():
        ratio = statistics.median(ours / theirs for ours, theirs in zip(own, base, strict=True))
        spread = f"({min(own):,.4g} to {max(own):,.4g})"
        print(f"  {name:<44}{statistics.median(own):>9,.4g} {unit}  {spread:<22}{ratio:6.2f} times", flush=True)


def settle(device):
    if device == "cuda":
        torch.cuda.synchronize()
