"""Linear layers that are fitted without gradient descent: ridge regression, and whitening within classes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_RIDGE_STRENGTHS = torch.logspace(-3, 2, 21, dtype=torch.float64)
"""As shares of the features' mean variance, per sample."""
_LOGIT_SCALES = torch.logspace(0, 2, 25)
_MAX_ROWS_FOR_SCALE = 4096
_MAX_WHITENED_AXES = 256


class ClosedForm(NamedTuple):
    """How a network's head starts from a fit to the training set's features."""

    features: Callable[[Any, Any], tuple[Tensor, Tensor]]
    """From the model and a batch to each sample's features and targets."""
    fit: Callable[[Tensor, Tensor], None]
    """Sets the head's weights from those of all samples."""
    max_samples: int
    """Of a larger training set, only so many are used."""
    has_weights: bool
    """Whether the head has loaded weights. They are kept if they are for the same classes."""


def fit_ridge(features: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """Return the weight and the bias of a ridge regression, whose strength generalised cross-validation chooses.

    Args:
        features: Of shape (samples, features).
        targets: Of shape (samples, outputs).
    """
    count = len(features)
    feature_mean = features.mean(0)
    target_mean = targets.mean(0)
    centred = features - feature_mean
    variances, axes = _principal_axes(centred)
    covariance = axes.T @ (centred.T @ (targets - target_mean)).double() / count

    mean_variance = variances.sum().clamp(min=1e-12) / features.shape[1]
    shrunk = variances + _RIDGE_STRENGTHS[:, None] * mean_variance  # (strengths, axes)
    explained = (2 / shrunk - variances / shrunk**2) @ covariance.square().sum(1)
    residuals = ((targets - target_mean).double().square().sum() / count - explained).clamp(min=1e-6)
    free_shares = 1 - (1 + (variances / shrunk).sum(1)) / count
    best = (residuals / free_shares.clamp(min=1e-12) ** 2).argmin()
    weight = (axes @ (covariance / shrunk[best, :, None])).T.float()
    return weight, target_mean - weight @ feature_mean


@torch.no_grad()
def fit_classifier(
    layer: nn.Linear | nn.Conv2d,
    features: Tensor,
    targets: Tensor,
    loss: Callable[[Tensor, Tensor], Tensor],
    gain: float,
) -> None:
    """Set a layer to a ridge regression, scaled so that its outputs are logits.

    Args:
        layer: A linear layer, or a 1 x 1 convolution.
        features: Of shape (samples, features).
        targets: Each class's share of each sample, from 0 to 1, of shape (samples, classes).
        loss: Of logits and targets. It chooses the scale.
        gain: What the network multiplies the layer's outputs by.
    """
    weight, bias = fit_ridge(features, targets)
    bias = bias - 0.5  # a half is the logit 0, for a class that has a sigmoid of its own
    stride = len(features) // _MAX_ROWS_FOR_SCALE + 1
    outputs = features[::stride] @ weight.T + bias
    scale = min(_LOGIT_SCALES, key=lambda scale: float(loss(outputs * scale, targets[::stride])))
    layer.weight.copy_((weight * scale / gain).view_as(layer.weight))
    layer.get_parameter("bias").copy_(bias * scale / gain)


class Whitening(nn.Module):
    """Centres features, and damps the directions in which the samples of one class differ. It starts as the identity.

    Args:
        num_features: The width of its input and output.
        shrinkage: Directions of less than this many times the mean variance are hardly damped.
    """

    mean: Tensor
    axes: Tensor
    damping: Tensor

    def __init__(self, num_features: int, shrinkage: float = 5) -> None:
        super().__init__()
        self._shrinkage = shrinkage
        num_axes = min(num_features, _MAX_WHITENED_AXES)
        self.register_buffer("mean", torch.zeros(num_features))
        self.register_buffer("axes", torch.zeros(num_features, num_axes))
        self.register_buffer("damping", torch.zeros(num_axes))

    def forward(self, features: Tensor) -> Tensor:
        """Return the whitened features, in fp32.

        Args:
            features: Of shape (samples, features).
        """
        with torch.autocast(features.device.type, enabled=False):
            centred = features.float() - self.mean
            return centred - (centred @ self.axes * self.damping) @ self.axes.T

    def fit(self, features: Tensor, labels: Tensor) -> None:
        """Find the directions.

        Args:
            features: Of shape (samples, features).
            labels: Each sample's class.
        """
        _, classes, counts = labels.unique(return_inverse=True, return_counts=True)
        sums = features.new_zeros(len(counts), features.shape[1]).index_add_(0, classes, features)
        variances, axes = _principal_axes(features - (sums / counts[:, None])[classes])
        mean_variance = variances.sum().clamp(min=1e-12) / features.shape[1]
        count = min(len(variances), len(self.damping))
        self.mean.copy_(features.mean(0))
        self.damping.zero_()
        self.axes[:, :count] = axes[:, :count]
        self.damping[:count] = 1 - (1 + variances[:count] / (self._shrinkage * mean_variance)).rsqrt()


def _principal_axes(centred: Tensor) -> tuple[Tensor, Tensor]:
    """Return the variances, largest first, and their axes as columns, in fp64. Those of no variance are left out."""
    count, width = centred.shape
    is_wide = count < width  # then the samples' products are the smaller matrix, with the same eigenvalues
    products = centred @ centred.T if is_wide else centred.T @ centred
    values, vectors = torch.linalg.eigh(products.double())
    is_kept = values > 1e-6 * values[-1].clamp(min=1e-12)
    values = values[is_kept].flip(0)
    vectors = vectors[:, is_kept].flip(1)
    return values / count, centred.double().T @ vectors / values.sqrt() if is_wide else vectors
