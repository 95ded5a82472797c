"""The `handpose` recipe."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from treadle._formats.labels import label_key
from treadle._recipes.core.export_spec import ExportInput, ExportSpec
from treadle._recipes.core.mixins import Forward, MakeLoader
from treadle._recipes.core.previews import Pictures, spread
from treadle._recipes.core.wording import few
from treadle._recipes.handpose import network, pictures
from treadle._recipes.handpose.dataset import Crops
from treadle._recipes.handpose.frame import Camera, Frame
from treadle._recipes.handpose.listing import list_frames, to_predict
from treadle._recipes.handpose.network import joints_of
from treadle._recipes.handpose.outputs import JointWriter
from treadle._recipes.handpose.scores import JointError, Success
from treadle._recipes.handpose.settings import HandposeSettings
from treadle._recipes.image.recipe import ImageRecipe, joints_table
from treadle._vision import drawing
from treadle._vision.sheet import Colour, contact_sheet, tail
from treadle.callbacks import Callback, Loop
from treadle.errors import SettingError


class Handpose(ImageRecipe[HandposeSettings, Frame]):
    Settings = HandposeSettings
    HEADLINE = ("error_mm", "success/20mm", "success/40mm")
    SAMPLES = "Frames"

    def listing(self, data: str) -> list[Frame]:
        joints, frames = list_frames(Path(data), self.settings, self.report, self.facts.get("joints", ()))
        self.facts.setdefault("joints", joints)
        return frames

    def prepare(self, listed: Sequence[Frame], data: str) -> None:
        subjects = list(dict.fromkeys(frame.group or "none" for frame in listed))
        if self.settings.test_subject and label_key(self.settings.test_subject) not in map(label_key, subjects):
            raise SettingError(f"test_subject={self.settings.test_subject} is none of {few(subjects)}.")
        self.facts |= {"camera": listed[0].camera, "cube": listed[0].cube}

    def open(self, sample: Frame) -> np.ndarray:
        crops = self.dataset([sample], augment=False)
        depth, middle = crops.depth(0), crops.centre(0)[2]
        return pictures.shaded(np.where(depth, ((depth - middle) * 2 / sample.cube).clip(-1, 1), 1))

    def size_of(self, sample: Frame) -> tuple[int, int]:
        height, width = self.dataset([sample], augment=False).depth(0).shape
        return width, height

    def learn(self, train: Sequence[Frame], data: str) -> None:
        crops = self.dataset(train, augment=False)
        offsets = np.array([frame.camera.to_xyz(frame.uvd) for frame in train]) - self._centres(crops)[:, None]
        self.facts["mean_pose"] = (np.nansum(offsets, 0) / np.maximum(np.isfinite(offsets).sum(0), 1)).tolist()
        is_out = (np.abs(offsets) > np.array([frame.cube / 2 for frame in train])[:, None, None]).any(2)
        strays = [f"{frame.image}: {own.sum()} joints" for frame, own in zip(train, is_out, strict=True) if own.any()]
        self.report("training frame(s) have joints outside the cube; is the hand found, and the camera right?", strays)

    def found(self) -> str:
        return f"{len(self.facts['joints'])} joints ({few(self.facts['joints'])})"

    def dataset(self, samples: Sequence[Frame], *, augment: bool) -> Crops:
        return Crops(samples, self.cache, self.settings, augment=augment)

    def balance(self, splits: Mapping[str, Sequence[Frame]]) -> str:
        labelled = {split: [frame.labelled for frame in own] for split, own in splits.items()}
        return joints_table(self.facts["joints"], labelled)

    def drawn(self, sample: Frame, item: Any) -> tuple[np.ndarray, str | None]:
        return pictures.posed(item.depth.numpy(), item.joints.numpy(), self.facts["joints"]), None

    def colours(self) -> dict[str, Colour]:
        return drawing.colours_of(self.facts["joints"])

    def build_model(self, *, pretrained: bool) -> nn.Module:
        return network.TriHorn(len(self.facts["joints"]), network.WIDTHS[self.settings.model], self.settings.image_size)

    def scoring(self) -> dict[str, Any]:
        return {
            "objective": network.objective,
            "metrics": {"error_mm": JointError(self.facts["joints"]), "success": Success()},
        }

    def reported_scores(self, scores: dict[str, Any]) -> dict[str, Any]:
        return scores | ({"centre_from_labels": 1} if self.settings.centre == "labels" else {})

    def explain_scores(self) -> str:
        flatters = "The crops' centres were taken from the labels, which makes these scores look better than they are."
        return flatters if self.settings.centre == "labels" else ""

    def callbacks(self, val: Crops, loader: MakeLoader) -> list[Any]:
        crops = self.dataset([val.samples[index] for index in spread(len(val), 5)], augment=False)

        def draw(found: Tensor) -> dict[str, Image.Image]:
            cells = [self.drawn(own, crops[n])[0] for n, own in enumerate(crops.samples)] + self.posed(crops, found)
            captions = [tail(frame.name, 26) for frame in crops.samples] + ["predicted"] * len(crops)
            return {"hands": contact_sheet(cells, captions, side=pictures.SIDE, columns=len(crops), key=self.colours())}

        return [Pictures(loader(crops), lambda model, batch: model(batch.depth), draw), _SuccessCurve()]

    def trivial_baseline(self, dataset: Crops) -> tuple[str, dict[str, float]]:
        truth = np.array([frame.camera.to_xyz(frame.uvd) for frame in dataset.samples])
        guess = self._centres(dataset)[:, None] + self.facts["mean_pose"]
        successes = {f"success/{limit}": share for limit, share in Success()(guess, truth).items()}
        return "the mean pose", {"error_mm": JointError(self.facts["joints"])(guess, truth)} | successes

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
        crops = self.dataset(self.usable(to_predict(list(map(str, inputs)), self.settings, self.facts)), augment=False)
        return crops

    def prediction_forward(self, dataset: Crops) -> Forward:
        return lambda model, batch: joints_of(model, batch)[..., :6]

    def prediction_writer(self, out: Path) -> JointWriter:
        return JointWriter(self, out)

    def posed(self, crops: Crops, joints: Tensor) -> list[np.ndarray]:
        return [
            pictures.posed(crops[n].depth.numpy(), own.numpy(), self.facts["joints"]) for n, own in enumerate(joints)
        ]

    def _centres(self, crops: Crops) -> np.ndarray:
        return np.array([frame.camera.to_xyz(crops.centre(index)) for index, frame in enumerate(crops.samples)])


class _SuccessCurve(Callback):
    def on_eval(self, trainer: Loop, scores: Mapping[str, float]) -> None:
        if "val/loss" in scores:
            trainer.add_picture("success", pictures.success_curve(scores, "val/"))
