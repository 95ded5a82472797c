"""Callbacks: hooks into the training loop, whose state is saved in every checkpoint.

Subclass `Callback` to write one. The built-in ones do early stopping (`EarlyStop`, `StopIfWorse`), layer freezing
(`Freeze`), keeping the weights of chosen epochs (`KeepWeights`), sparsity for channel pruning (`Sparsity`), profiling
(`Profile`) and experiment tracking (`MLflow`, `WandB`).
"""

from treadle.callbacks._batchnorm_sparsity import Sparsity
from treadle.callbacks._early_stopping import EarlyStop, StopIfWorse
from treadle.callbacks._hooks import Callback, Loop
from treadle.callbacks._keep_weights import KeepWeights
from treadle.callbacks._layer_freezing import Freeze
from treadle.callbacks._profiler import Profile
from treadle.callbacks._trackers.mlflow_tracker import MLflow
from treadle.callbacks._trackers.wandb_tracker import WandB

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
