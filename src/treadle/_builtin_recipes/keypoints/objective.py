"""The heatmap loss (KL divergence or mean squared error), and predicting points, with the flip test."""

import math

import torch
from torch import Tensor, nn

import treadle

from . import heatmaps, joints
from .dataset import Crop
from .facts import KeypointsFacts
from .settings import KeypointsSettings


class Objective:
    """A weighted mean over the joints that are labelled and inside the crop. The metrics get the predicted points."""

    def __init__(self, facts: KeypointsFacts, settings: KeypointsSettings) -> None:
        self._joint_weights = torch.tensor(joints.joint_loss_weights(facts["joints"], settings.joint_weights))
        self._mirror = torch.tensor(facts["mirror"]) if settings.flip_test and facts["mirror"] else None
        self._sigma = settings.sigma or max(1.0, settings.image_size / 128)
        self._is_softmax = settings.loss == "softmax"

    def __call__(self, model: nn.Module, batch: Crop) -> treadle.Result:
        if self._joint_weights.device != batch.image.device:
            self._joint_weights = self._joint_weights.to(batch.image.device)
        outputs = self._run_model(model, batch.image)
        height, width = batch.image.shape[1:3]
        x, y = batch.points.unbind(2)
        is_inside = (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)  # false for NaN
        losses = self._joint_losses(outputs, batch.points.where(is_inside[..., None], 0))
        weights = is_inside * self._joint_weights
        total_weight = weights.sum()
        loss = (losses * weights).sum() / total_weight.clamp(min=1e-12)
        per_sample = (losses.detach() * weights).sum(1) / weights.sum(1).clamp(min=1e-12)
        points = _points_in_image(self._to_heatmaps(outputs.detach()), batch.view)
        return treadle.Result(loss, points, batch.truth, total_weight, per_sample=per_sample)

    def predict(self, model: nn.Module, batch: Crop) -> tuple[Tensor, Tensor]:
        """Return the points in the image's pixels with their peaks, (N, J, 3), and the heatmaps."""
        maps = self._to_heatmaps(self._run_model(model, batch.image))
        return _points_in_image(maps, batch.view), maps

    def predict_in_crops(self, model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return what `predict` does, but in the crops' pixels."""
        maps = self._to_heatmaps(self._run_model(model, images))
        points, peaks = heatmaps.decode(maps)
        return torch.cat([points, peaks[..., None]], 2), maps

    def _joint_losses(self, outputs: Tensor, points: Tensor) -> Tensor:
        """Return the loss of each joint's map, (N, J)."""
        target = heatmaps.encode(points, outputs.shape[2:], self._sigma).flatten(2)
        if self._is_softmax:  # the Kullback-Leibler divergence
            target = target.where(target > 1e-12, 0) / target.sum(2, keepdim=True)  # tiny floats are slow on a CPU
            return (target.xlogy(target) - target * outputs.flatten(2).log_softmax(2)).sum(2)
        return (outputs.flatten(2) - target).square().mean(2)

    def _run_model(self, model: nn.Module, images: Tensor) -> Tensor:
        """Return the model's outputs. In the flip test they are averaged with those for the mirrored images."""
        outputs = model(images).float()
        if model.training or self._mirror is None:
            return outputs
        flipped_back = model(images.flip(2)).float().flip(3)[:, self._mirror.to(outputs.device)]
        return (outputs + flipped_back) / 2

    def _to_heatmaps(self, outputs: Tensor) -> Tensor:
        """Return the outputs on the scale on which a confident joint has a peak of about 1."""
        if not self._is_softmax:
            return outputs
        return outputs.flatten(2).softmax(2).view_as(outputs) * (2 * math.pi * self._sigma**2)


def _points_in_image(maps: Tensor, view: Tensor) -> Tensor:
    """Return x and y in the image's pixels and the peak, (N, J, 3)."""
    points, peaks = heatmaps.decode(maps)
    in_image = (points[:, :, None] * view[:, None, :, :2]).sum(3) + view[:, None, :, 2]  # a matmul may be in bf16
    return torch.cat([in_image, peaks[..., None]], 2)
