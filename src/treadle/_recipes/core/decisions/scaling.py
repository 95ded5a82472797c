"""Temperature scaling, with a bias for each class that needs one. For two classes with a bias it is Platt scaling.

A scale alone changes no predicted class, so classes that are about equally common get biases only on strong evidence.
Two things keep the fit finite and modest on a validation split that is tiny or perfectly separated. The targets are
smoothed by one sample's worth, and the logarithm of the scale has a standard normal prior.
"""

from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.special import chdtrc, log_softmax

from treadle._recipes.core.decisions.task import are_rare

_SIGNIFICANCE = 0.001
_MAX_LOG_SCALE = 6
_MAX_LOGIT_GAP = 100
"""A logit that lies further below its row's highest counts as lying this far. It may be minus infinity."""


class Scaling(NamedTuple):
    """The calibrated logits are `scale * logits + biases`."""

    scale: float
    biases: np.ndarray


def expected_shares(counts: np.ndarray, training_shares: np.ndarray) -> np.ndarray:
    """Return the classes' shares in new data: those of training, unless the validation counts are plainly others."""
    if not counts.all():
        return training_shares
    expected = counts.sum() * training_shares
    excess = np.maximum(np.abs(counts - expected) - 1, 0)  # a stratified split rounds each class up
    chi_squared = (excess**2 / np.maximum(expected, 1e-9)).sum()
    if chdtrc(len(counts) - 1, chi_squared) < _SIGNIFICANCE:
        return counts / counts.sum()
    return training_shares


def fit_scaling(logits: np.ndarray, targets: np.ndarray, shares: np.ndarray) -> Scaling:
    """Return the scaling under which the validation targets are likeliest.

    Args:
        logits: the validation logits, (samples, classes).
        targets: each sample's class.
        shares: the classes' shares in the data that the probabilities are to hold for.
    """
    biases = np.zeros(len(shares))
    present, targets = np.unique(targets, return_inverse=True)
    if len(present) < 2:
        return Scaling(1.0, biases)

    likelihood = _Likelihood(logits[:, present], targets, shares[present])
    may_have_bias = np.arange(len(present)) != likelihood.reference
    is_rare = np.array(are_rare(shares.tolist()))[present] & may_have_bias
    scaling, loss = likelihood.maximise(is_rare)
    if num_further_biases := may_have_bias.sum() - is_rare.sum():
        full_scaling, full_loss = likelihood.maximise(may_have_bias)
        if chdtrc(num_further_biases, 2 * max(loss - full_loss, 0)) < _SIGNIFICANCE:  # a likelihood-ratio test
            scaling = full_scaling
    biases[present] = scaling.biases
    return Scaling(scaling.scale, biases)


class _Likelihood:
    """The likelihood of the validation targets, among which every class occurs."""

    def __init__(self, logits: np.ndarray, targets: np.ndarray, shares: np.ndarray) -> None:
        self.reference = int(shares.argmax())
        """The commonest class, whose bias stays 0."""
        logits = np.maximum(logits - logits.max(1, keepdims=True), -_MAX_LOGIT_GAP)
        self._logits = logits - logits[:, [self.reference]]

        num_samples = len(targets)
        observed_shares = np.bincount(targets) / num_samples
        # The split may hold more of a class than its share, by rounding or by chance. The biases must not learn that.
        self._offsets = np.log(observed_shares / np.maximum(shares, 1e-9))
        # Towards the shares, and not as Platt does towards a half: that would give a plain negative as high a
        # probability as a rare class's share, which is its threshold.
        smoothing = 1 / (num_samples + 1)
        self._targets = np.tile(smoothing * observed_shares, (num_samples, 1))
        self._targets[np.arange(num_samples), targets] += 1 - smoothing

    def maximise(self, has_bias: np.ndarray) -> tuple[Scaling, float]:
        """Return the best scaling with biases for these classes, and its negative log posterior."""
        means = self._logits.mean(0) * has_bias
        centred = self._logits - means  # so that the scale and the biases can be found apart

        def unpack(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            biases = np.zeros(len(has_bias))
            biases[has_bias] = parameters[1:]
            return float(np.exp(parameters[0])), biases

        def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            log_scale = parameters[0]
            scale, biases = unpack(parameters)
            log_probabilities = log_softmax(scale * centred + biases + self._offsets, axis=1)
            loss = log_scale**2 / 2 - (self._targets * log_probabilities).sum()
            residuals = np.exp(log_probabilities) - self._targets
            scale_gradient = log_scale + scale * (residuals * centred).sum()
            return loss, np.append(scale_gradient, residuals.sum(0)[has_bias])

        start = np.append(0.0, means[has_bias])
        bounds = [(-_MAX_LOG_SCALE, _MAX_LOG_SCALE), *[(None, None)] * int(has_bias.sum())]
        result = minimize(loss_and_gradient, start, jac=True, method="L-BFGS-B", bounds=bounds)
        scale, biases = unpack(result.x)
        return Scaling(scale, biases - scale * means), float(result.fun)
