"""The L1 loss of `handpose`, and predicting joints in the coordinates of the frame and of the camera."""

import torch
from torch import Tensor, nn

import treadle

from .dataset import Crop

# The columns of what `predict_joints` returns.
UVD = slice(0, 3)
UVD_AND_XYZ = slice(0, 6)
IN_CROP = slice(6, 9)


def objective(model: nn.Module, batch: Crop) -> treadle.Result:
    """Return the mean absolute error, of u and v in the crop's pixels and of d in mm. The metrics get x, y and z."""
    joints = model(batch.depth)
    is_labelled = ~batch.joints.isnan()
    num_labelled = is_labelled.sum()
    errors = (joints - batch.joints.nan_to_num()).abs() * is_labelled
    pixel_errors = errors[..., :2]
    mm_per_depth_unit = batch.back[:, 2, 2:3]
    depth_errors = errors[..., 2] * mm_per_depth_unit
    loss = (pixel_errors.sum() + depth_errors.sum()) / num_labelled.clamp(min=1)
    sample_errors = pixel_errors.detach().sum((1, 2)) + depth_errors.detach().sum(1)
    per_sample = sample_errors / is_labelled.sum((1, 2)).clamp(min=1)
    xyz = _to_xyz(_to_frame(joints.detach(), batch), batch.camera)
    return treadle.Result(loss, xyz, batch.truth, num_labelled, per_sample=per_sample)


def predict_joints(model: nn.Module, batch: Crop) -> Tensor:
    """Return (N, J, 9): u, v and d in the frame; x, y and z; and the model's own output, in the crop."""
    joints = model(batch.depth)
    uvd = _to_frame(joints, batch)
    return torch.cat([uvd, _to_xyz(uvd, batch.camera), joints], 2)


def _to_frame(joints: Tensor, batch: Crop) -> Tensor:
    """Return the u, v and d in the frame of joints in the crop."""
    return (joints[:, :, None] * batch.back[:, None, :, :3]).sum(3) + batch.back[:, None, :, 3]


def _to_xyz(uvd: Tensor, cameras: Tensor) -> Tensor:
    """Do what `Camera.to_xyz` does, with a camera for each sample of a batch."""
    focal_lengths = cameras[:, None, :2]
    principal_points = cameras[:, None, 2:]
    depth = uvd[..., 2:]
    return torch.cat([(uvd[..., :2] - principal_points) * depth / focal_lengths, depth], 2)
