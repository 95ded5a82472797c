"""Cross-entropy and Dice, with the confusion matrix as the output for the metrics."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

import treadle
from treadle import metrics
from treadle._recipes.segment import windows
from treadle._recipes.segment.masks import IGNORED
from treadle._recipes.segment.settings import SegmentSettings

_PIXELS_AT_ONCE = 2**20


class _Sums(NamedTuple):
    """Each (images, classes), over the labelled pixels."""

    surprise: Tensor
    actual: Tensor
    hits: Tensor
    predicted: Tensor


class Objective:
    """Dice is taken per image, over the classes in it, so that no sample's loss depends on its batch."""

    def __init__(self, weights: Sequence[float], settings: SegmentSettings) -> None:
        self._weights, self._settings = torch.tensor(weights), settings
        self._confusion = metrics.ConfusionMatrix(len(weights), ignore_index=IGNORED)

    def __call__(self, model: nn.Module, batch: Sequence[Tensor]) -> treadle.Result:
        images, classes = batch
        if self._weights.device != images.device:
            self._weights = self._weights.to(images.device)
        if model.training:
            logits = model(images).float()
            sums, confusion = self._sums(logits, classes), self._count(windows.likeliest(logits.detach()), classes)
        else:
            sums, confusion = self._whole(model, images[0], classes[0])
        weight, is_present = (sums.actual * self._weights).sum(), sums.actual > 0
        terms = {"loss/cross_entropy": (sums.surprise * self._weights).sum() / weight.clamp(min=1e-12)}
        weights = {"loss/cross_entropy": weight}
        if self._settings.dice:
            misses = (1 - (2 * sums.hits + 1) / (sums.actual + sums.predicted + 1)) * is_present
            weights["loss/dice"] = is_present.sum()
            terms["loss/dice"] = self._settings.dice * misses.sum() / weights["loss/dice"].clamp(min=1)
        each = sums.surprise.detach().sum(1) / sums.actual.sum(1).clamp(min=1)
        if len(terms) == 1:
            return treadle.Result(terms["loss/cross_entropy"], confusion, None, weight, per_sample=each)
        return treadle.Result(terms, confusion, None, weights, per_sample=each)

    def _whole(self, model: nn.Module, image: Tensor, classes: Tensor) -> tuple[_Sums, Tensor]:
        """The loss is taken at the model's scale, and the scores at the mask's."""
        rows, columns = (
            ((torch.arange(own, device=image.device) + 0.5) * (full / own)).long()
            for own, full in zip(image.shape, classes.shape, strict=False)
        )
        parts, guesses = [], []
        for span, logits in windows.strips(model, image, self._settings):
            parts.append(torch.stack(self._sums(logits[None], classes[rows[span]][None, :, columns])))
            guesses.append(windows.likeliest(logits))
        guess = torch.cat(guesses)
        if guess.shape != classes.shape:
            guess = torch.from_numpy(windows.at_size(guess.cpu().numpy(), (classes.shape[1], len(classes)))).to(
                image.device
            )
        pieces = (each.flatten().split(_PIXELS_AT_ONCE) for each in (guess, classes))
        return _Sums(*torch.stack(parts).sum(0)), torch.stack(list(map(self._count, *pieces))).sum(0)

    def _sums(self, logits: Tensor, classes: Tensor) -> _Sums:
        """Summed by hand: torch's cross-entropy over maps has no deterministic CUDA kernel."""
        log_p, classes = logits.log_softmax(1).flatten(2), classes.flatten(1)[:, None]
        is_own = (classes == torch.arange(logits.shape[1], device=logits.device, dtype=classes.dtype)[:, None]).float()
        own = log_p.gather(1, classes.long().clamp(max=logits.shape[1] - 1))
        with torch.autocast(logits.device.type, enabled=False):
            surprise, hits = (is_own @ torch.cat([-own, own.exp()], 1).mT).unbind(2)
            predicted = (log_p.exp() @ (classes != IGNORED).float().mT)[..., 0] if self._settings.dice else hits
        return _Sums(surprise, is_own.sum(2), hits, predicted)

    def _count(self, guess: Tensor, classes: Tensor) -> Tensor:
        return self._confusion.sums(guess.flatten(), classes.flatten())["counts"]
