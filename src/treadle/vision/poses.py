"""Reading the poses of animals from SLEAP and DeepLabCut projects."""

from treadle._recipes.poses.projects import pose_files, read_poses, split_of_labels
from treadle._vision.poses.boxes import animal_boxes
from treadle._vision.poses.labels import Animal, PoseFrame, Poses

__all__ = ["Animal", "PoseFrame", "Poses", "animal_boxes", "pose_files", "read_poses", "split_of_labels"]
