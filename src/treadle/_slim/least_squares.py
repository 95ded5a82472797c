"""Fitting one layer's weights to targets by least squares."""

import torch
from torch import Tensor, nn

MAX_ROWS = 24_000
"""The number of equations, each from one position in one sample, that a layer is fitted to."""
_MAX_UNKNOWNS = 10_000
"""A layer with more weights for each output channel is left as it is."""


def fit_ridge(layer: nn.Linear | nn.Conv2d, inputs: Tensor, targets: Tensor, row_weights: Tensor | None = None) -> None:
    """Fit by ridge regression towards the present weights, the stronger the fewer rows there are for each unknown.

    Args:
        layer: is changed in place.
        inputs: (rows, unknowns).
        targets: (rows, output channels).
        row_weights: how much each row counts. By default all count alike.
    """
    if inputs.shape[1] > _MAX_UNKNOWNS or len(inputs) != len(targets):
        return
    with torch.autocast(inputs.device.type, enabled=False):
        if row_weights is None:
            input_mean = inputs.mean(0)
            target_mean = targets.mean(0)
            weight = _solve(layer.weight, inputs - input_mean, targets - target_mean, len(inputs))
        else:
            shares = row_weights / row_weights.sum()
            input_mean = shares @ inputs
            target_mean = shares @ targets
            roots = shares.sqrt()[:, None]
            num_effective_rows = 1 / shares.square().sum().item()
            weight = _solve(
                layer.weight, (inputs - input_mean) * roots, (targets - target_mean) * roots, num_effective_rows
            )
        if weight is None:
            return
        layer.weight.copy_(weight.view(layer.weight.shape))
        if layer.bias is not None:  # without one, the BatchNorm that follows takes up the offset
            layer.bias.copy_(target_mean - weight @ input_mean)


def _solve(present: Tensor, inputs: Tensor, targets: Tensor, num_rows: float) -> Tensor | None:
    """Return the weights for centred inputs and targets, or None if there is no finite solution."""
    weight = present.flatten(1).float()
    gram = inputs.T @ inputs
    ridge_strength = max(0.01, 0.3 * inputs.shape[1] / num_rows)
    gram.diagonal().add_(gram.diagonal().mean() * ridge_strength)
    cholesky_factor, has_failed = torch.linalg.cholesky_ex(gram)
    correlations = inputs.T @ (targets - inputs @ weight.T)  # of the inputs with the residuals
    if correlations.is_mps:  # torch 2.11 has no `cholesky_solve` there
        correlations = correlations.cpu()
        cholesky_factor = cholesky_factor.cpu()
    weight = weight + torch.cholesky_solve(correlations, cholesky_factor).T.to(weight.device)
    return None if has_failed or not weight.isfinite().all() else weight
