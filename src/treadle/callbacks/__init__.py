"""Callbacks: a few hooks into the loop, whose state is saved with the run."""

from treadle.callbacks._hooks import Callback, Loop
from treadle.callbacks._layers import Freeze, Sparsity
from treadle.callbacks._profile import Profile
from treadle.callbacks._scores import EarlyStop, KeepWeights, StopIfWorse
from treadle.callbacks._trackers import MLflow, WandB

__all__ = [
    "Callback",
    "EarlyStop",
    "Freeze",
    "KeepWeights",
    "Loop",
    "MLflow",
    "Profile",
    "Sparsity",
    "StopIfWorse",
    "WandB",
]
