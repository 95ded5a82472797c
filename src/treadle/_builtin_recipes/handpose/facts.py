"""What `handpose` learns from its training data and stores with a run, as JSON."""

from collections.abc import Sequence
from typing import TypedDict


class HandposeFacts(TypedDict, total=False):
    """`list_samples` learns the joints, `learn_file_format` the camera and the cube, and `learn_facts` the rest."""

    joints: Sequence[str]
    """The joints' names, in the order of the model's outputs."""
    camera: Sequence[float]
    """The first frame's fx, fy, cx and cy. A frame to predict gets them if it has no camera of its own."""
    cube: float
    """The side of the first frame's cube in mm, which is the default for frames to predict."""
    mean_pose: list[list[float]]
    """Each joint's mean x, y and z from the crop's centre in the training frames, in mm. The baseline predicts it."""
