"""The loss on the heatmaps, with the points that they give as the output for the metrics."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import treadle
from treadle._recipes.keypoints import heatmaps, joints
from treadle._recipes.keypoints.dataset import Crop
from treadle._recipes.keypoints.settings import KeypointsSettings


class Objective:
    """A mean over the joints that are labelled and inside the crop, each by its weight."""

    def __init__(self, facts: Mapping[str, Any], settings: KeypointsSettings) -> None:
        self._weights = torch.tensor(joints.weights_of(facts["joints"], settings.joint_weights))
        self._mirror = torch.tensor(facts["mirror"]) if settings.flip_test and facts["mirror"] else None
        self._sigma, self._is_softmax = (
            settings.sigma or max(1.0, settings.image_size / 128),
            settings.loss == "softmax",
        )

    def __call__(self, model: nn.Module, batch: Crop) -> treadle.Result:
        if self._weights.device != batch.image.device:
            self._weights = self._weights.to(batch.image.device)
        maps, (height, width) = self._maps(model, batch.image), batch.image.shape[1:3]
        x, y = batch.points.unbind(2)
        is_inside = (x >= -0.5) & (x <= width - 0.5) & (y >= -0.5) & (y <= height - 0.5)
        target = heatmaps.encode(batch.points.where(is_inside[..., None], 0), maps.shape[2:], self._sigma).flatten(2)
        if self._is_softmax:  # the Kullback-Leibler divergence
            target = target.where(target > 1e-12, 0) / target.sum(2, keepdim=True)  # tiny floats are slow on a CPU
            losses = (target.xlogy(target) - target * maps.flatten(2).log_softmax(2)).sum(2)
        else:
            losses = (maps.flatten(2) - target).square().mean(2)
        weights = is_inside * self._weights
        total = weights.sum()
        loss = (losses * weights).sum() / total.clamp(min=1e-12)
        each = (losses.detach() * weights).sum(1) / weights.sum(1).clamp(min=1e-12)
        points = self._points(self._heat(maps.detach()), batch.view)
        return treadle.Result(loss, points, batch.truth, total, per_sample=each)

    def look(self, model: nn.Module, batch: Crop) -> tuple[Tensor, Tensor]:
        """The points with their peaks, (N, J, 3), in the image's pixels; and the heatmaps."""
        heat = self._heat(self._maps(model, batch.image))
        return self._points(heat, batch.view), heat

    def in_crops(self, model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        """As `look`, in the crops' pixels."""
        heat = self._heat(self._maps(model, images))
        points, peaks = heatmaps.decode(heat)
        return torch.cat([points, peaks[..., None]], 2), heat

    def _maps(self, model: nn.Module, images: Tensor) -> Tensor:
        maps = model(images).float()
        if model.training or self._mirror is None:
            return maps
        return (maps + model(images.flip(2)).float().flip(3)[:, self._mirror.to(maps.device)]) / 2

    def _heat(self, maps: Tensor) -> Tensor:
        """On the scale on which a sure joint has a peak of about 1."""
        return maps.flatten(2).softmax(2).view_as(maps) * (2 * math.pi * self._sigma**2) if self._is_softmax else maps

    def _points(self, heat: Tensor, view: Tensor) -> Tensor:
        points, peaks = heatmaps.decode(heat)
        in_image = (points[:, :, None] * view[:, None, :, :2]).sum(3) + view[:, None, :, 2]  # a matmul may be in bf16
        return torch.cat([in_image, peaks[..., None]], 2)
