"""The `handpose` recipe: 3D hand pose estimation from depth frames."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from treadle.callbacks import Callback, Loop
from treadle.errors import SettingError
from treadle.recipes import ExportInput, ExportSpec, Forward, MakeLoader, Pictures
from treadle.recipes.outputs import brief_list, evenly_spaced_indices, score_table
from treadle.recipes.tables import label_key
from treadle.vision import ImageRecipe, drawing
from treadle.vision.drawing import Colour, contact_sheet, shortened_name

from . import network, pictures
from .dataset import Crop, Crops
from .explainer import HandposeExplainer
from .facts import HandposeFacts
from .folds import HandposeFolds
from .frame import Camera, Frame
from .listing import list_frames, list_frames_to_predict
from .objective import UVD_AND_XYZ, objective, predict_joints
from .outputs import JointWriter
from .scores import JointError, Success
from .settings import HandposeSettings

_NUM_PREVIEWS = 5


class Handpose(ImageRecipe[HandposeSettings, Frame], HandposeFolds):
    """Crops a cube around the hand in each frame, and finds the joints in it with TriHorn-Net."""

    Settings = HandposeSettings
    Explainer = HandposeExplainer
    SAMPLES = "Frames"

    facts: HandposeFacts

    def list_samples(self, data: str) -> list[Frame]:
        joints, frames = list_frames(Path(data), self.settings, self.report_files, self.facts.get("joints", ()))
        self.facts.setdefault("joints", joints)
        return frames

    def learn_file_format(self, listed: Sequence[Frame], data: str) -> None:
        """Check `test_subject`, and keep a camera and a cube for the frames to predict."""
        subjects = list(dict.fromkeys(frame.group or "none" for frame in listed))
        if self.settings.test_subject and label_key(self.settings.test_subject) not in map(label_key, subjects):
            raise SettingError(f"test_subject={self.settings.test_subject} is none of {brief_list(subjects)}.")
        self.facts["camera"] = listed[0].camera
        self.facts["cube"] = listed[0].cube

    def open_image(self, sample: Frame) -> np.ndarray:
        """Return a picture of the whole frame, shaded over the depth of its cube."""
        crops = self.make_dataset([sample], augment=False)
        depth = crops.depth(0)
        centre_depth = crops.centre(0)[2]
        scaled = ((depth - centre_depth) * 2 / sample.cube).clip(-1, 1)
        return pictures.shade_depth(np.where(depth, scaled, 1))

    def image_size_of(self, sample: Frame) -> tuple[int, int]:
        height, width = self.make_dataset([sample], augment=False).depth(0).shape
        return width, height

    def learn_facts(self, train: Sequence[Frame], data: str) -> None:
        """Learn the mean pose, and report the frames whose cube misses some joints."""
        offsets = _joints_xyz(train) - _centres_xyz(self.make_dataset(train, augment=False))[:, None]
        self.facts["mean_pose"] = (np.nansum(offsets, 0) / np.maximum(np.isfinite(offsets).sum(0), 1)).tolist()
        lines = []
        for frame, frame_offsets in zip(train, offsets, strict=True):
            if num_outside := (np.abs(frame_offsets) > frame.cube / 2).any(1).sum():
                lines.append(f"{frame.image}: {num_outside} joints")
        self.report_files(
            "training frame(s) have joints outside the cube; is the hand found, and the camera right?", lines
        )

    def describe_facts(self) -> str:
        return f"{len(self.facts['joints'])} joints ({brief_list(self.facts['joints'])})"

    def make_dataset(self, samples: Sequence[Frame], *, augment: bool) -> Crops:
        return Crops(samples, self.cache, self.settings, augment=augment)

    def balance_table(self, splits: Mapping[str, Sequence[Frame]]) -> str:
        counts = {split: np.sum([frame.labelled for frame in splits[split]], 0).tolist() for split in splits}
        rows = {}
        for index, joint in enumerate(self.facts["joints"]):
            rows[joint] = {split: counts[split][index] for split in splits}
        return score_table(rows, list(splits), "times labelled")

    def draw_sample(self, sample: Frame, item: Crop) -> tuple[np.ndarray, str | None]:
        return pictures.draw_hand(item.depth.numpy(), item.joints.numpy(), self.facts["joints"]), None

    def legend_colours(self) -> dict[str, Colour]:
        joints = self.facts["joints"]
        return dict(zip(joints, drawing.distinct_colours(len(joints)), strict=True))

    def build_model(self, *, pretrained: bool) -> nn.Module:
        width = network.WIDTHS[self.settings.model]
        return network.TriHorn(len(self.facts["joints"]), width, self.settings.image_size)

    def headline(self) -> Sequence[str]:
        return "error_mm", "success/20mm", "success/40mm"

    def scoring(self) -> dict[str, Any]:
        return {
            "objective": objective,
            "metrics": {"error_mm": JointError(self.facts["joints"]), "success": Success()},
        }

    def reported_scores(self, scores: dict[str, Any]) -> dict[str, Any]:
        if self.settings.centre == "labels":
            return scores | {"centre_from_labels": 1}
        return scores

    def explain_scores(self) -> str:
        if self.settings.centre != "labels":
            return ""
        return "The crops' centres were taken from the labels, which makes these scores look better than they are."

    def callbacks(self, val: Crops, loader: MakeLoader) -> list[Callback]:
        frames = [val.samples[index] for index in evenly_spaced_indices(len(val), _NUM_PREVIEWS)]
        crops = self.make_dataset(frames, augment=False)

        def draw(predictions: Tensor) -> dict[str, Image.Image]:
            cells = [self.draw_sample(frame, crops[index])[0] for index, frame in enumerate(frames)]
            cells += pictures.draw_predictions(crops, predictions, self.facts["joints"])
            captions = [shortened_name(frame.name, 26) for frame in frames] + ["predicted"] * len(frames)
            sheet = contact_sheet(
                cells, captions, side=pictures.CELL_SIDE, columns=len(frames), key=self.legend_colours()
            )
            return {"hands": sheet}

        return [Pictures(loader(crops), lambda model, batch: model(batch.depth), draw), _SuccessCurve()]

    def trivial_baseline(self, dataset: Crops) -> tuple[str, dict[str, float]]:
        """Score a model that puts the mean training pose at the centre of every crop."""
        truth = _joints_xyz(dataset.samples)
        predicted = _centres_xyz(dataset)[:, None] + self.facts["mean_pose"]
        scores = {"error_mm": JointError(self.facts["joints"])(predicted, truth)}
        for threshold, success_rate in Success()(predicted, truth).items():
            scores[f"success/{threshold}"] = success_rate
        return "the mean pose", scores

    def export_spec(self) -> ExportSpec:
        size = self.settings.image_size
        preprocessing = {
            "steps": "Take the square of the depth image that a cube of cube_mm around the hand's centre covers, and "
            "resize it to size, by the nearest pixel. Scale depth from -1 at the cube's front to 1 at its back. What "
            "is missing or outside is 1.",
            "size": size,
            "cube_mm": self.facts["cube"],
            "camera": dict(zip(Camera._fields, self.facts["camera"], strict=True)),
        }
        inputs = {"crops": ExportInput(torch.float32, ("batch", size, size), "Depth from -1 to 1.")}
        outputs = {"points": "(batch, joints, 3): x and y in the crop's pixels, and depth on the crop's scale."}
        return ExportSpec(nn.Module.__call__, inputs, outputs, {"joints": self.facts["joints"]}, preprocessing)

    def unlabelled(self, inputs: Sequence[Path]) -> Crops:
        if self.settings.centre == "labels":
            raise SettingError("This run took its crops' centres from the labels. To predict, give centre=depth.")
        frames = list_frames_to_predict(list(map(str, inputs)), self.settings, self.facts)
        return self.make_dataset(self.usable_samples(frames), augment=False)

    def prediction_forward(self, dataset: Crops) -> Forward:
        return lambda model, batch: predict_joints(model, batch)[..., UVD_AND_XYZ]

    def prediction_writer(self, out: Path) -> JointWriter:
        return JointWriter(self, out)


def _joints_xyz(frames: Sequence[Frame]) -> np.ndarray:
    """Return the labelled joints in mm, (frames, joints, 3)."""
    return np.array([frame.camera.to_xyz(frame.uvd) for frame in frames])


def _centres_xyz(crops: Crops) -> np.ndarray:
    """Return the crops' centres in mm, (frames, 3)."""
    return np.array([frame.camera.to_xyz(crops.centre(index)) for index, frame in enumerate(crops.samples)])


class _SuccessCurve(Callback):
    """Logs a plot of the success rate after each validation."""

    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if "val/loss" in scores:
            trainer.add_picture("success", pictures.success_curve(scores, "val/"))
