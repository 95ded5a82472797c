"""The `keypoints` recipe."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from treadle._recipes.core.export_spec import ExportSpec, depth_of_bands, pixels
from treadle._recipes.core.mixins import Forward, MakeLoader
from treadle._recipes.core.previews import Pictures, spread
from treadle._recipes.core.wording import few
from treadle._recipes.image.recipe import ImageRecipe, crop_size, joints_table
from treadle._recipes.image.samples import Say
from treadle._recipes.keypoints import joints, pictures, prediction
from treadle._recipes.keypoints.dataset import GREY, Crops, Truth, image_number
from treadle._recipes.keypoints.deeplabcut import refuse_tables_without_csv
from treadle._recipes.keypoints.figure import Figure, box_around
from treadle._recipes.keypoints.listing import list_figures, reordered
from treadle._recipes.keypoints.network import PoseNetwork
from treadle._recipes.keypoints.objective import Objective
from treadle._recipes.keypoints.outputs import KeypointWriter
from treadle._recipes.keypoints.scores import keypoint_metrics, pck_alpha
from treadle._recipes.keypoints.settings import KeypointsSettings
from treadle._vision.bands import learn_bands
from treadle._vision.cache import try_each
from treadle._vision.decoding import upright_size
from treadle._vision.drawing import colours_of
from treadle._vision.pyramid import MULTIPLE
from treadle._vision.sheet import Colour
from treadle.errors import DataError

_PICTURED, _SMALLEST_FIGURE = 4, 32
_LEAST_TO_JUDGE, _MOST_OUTSIDE = 5, 1 / 3


class Keypoints(ImageRecipe[KeypointsSettings, Figure]):
    Settings = KeypointsSettings
    HEADLINE = ("pck", "pckh", "ap", "error_px")
    SAMPLES = "Figures"

    def __init__(self, settings: KeypointsSettings, facts: Mapping[str, Any] | None = None, say: Say = print) -> None:
        super().__init__(settings, facts, say)
        self._bystanders: dict[int, Sequence[Figure]] = {}

    def listing(self, data: str) -> list[Figure]:
        known = self.facts.get("joints", ())
        if not known and not self.settings.skip_bad:
            refuse_tables_without_csv(Path(data))
        labels = list_figures(Path(data), self.settings.joints, self.report, self.settings, known)
        if "joints" not in self.facts:
            self.facts |= {"joints": list(labels.joints), "limbs": labels.limbs, "format": labels.format}
        if not set(labels.joints) & set(self.facts["joints"]):
            raise DataError(f"{data} has the joints {few(labels.joints)}, and the run {few(self.facts['joints'])}.")
        self.report(
            "joint(s) are unknown to the run", [name for name in labels.joints if name not in self.facts["joints"]]
        )
        if count := sum(figure.is_box_from_points for figure in labels.figures):
            self.add_finding(
                f"{count:,} figure(s) have no box, and are cropped around their labelled joints. That flatters the "
                "scores. To predict on images with several figures, give their boxes."
            )
        return reordered(labels.figures, labels.joints, self.facts["joints"])

    def prepare(self, listed: Sequence[Figure], data: str) -> None:
        settings, train = self.settings, [figure for figure in listed if figure.split in (None, "train")]
        files = list(dict.fromkeys(figure.image for figure in listed))
        sizes = {
            file: size
            for file, size in zip(files, try_each(upright_size, files), strict=True)
            if isinstance(size, tuple)
        }
        boxes = [figure.box[2:] if figure.box else sizes.get(figure.image, (1, 1)) for figure in train]
        aspect = settings.aspect or float(np.clip(np.percentile([w / h for w, h in boxes], 60), 0.5, 2))
        self.facts |= learn_bands(list(dict.fromkeys(figure.image for figure in train))) | {
            "size": crop_size(settings.image_size, aspect, MULTIPLE),
            "mirror": joints.mirror_order(self.facts["joints"], settings.flip_pairs),
            "has_heads": any(math.isfinite(figure.head) for figure in listed),
            "category": listed[0].category_id,
            "categories": list(dict.fromkeys(figure.category_id for figure in listed)),
            "several_in_an_image": len(files) < len(listed),
        }
        self.scoring()  # refuses settings that name no joint
        outside = [
            f"{figure.image}: {few([self.facts['joints'][joint] for joint in np.flatnonzero(is_out)])}"
            for figure in listed
            if figure.image in sizes and figure.stated_size in (None, sizes[figure.image])
            if (is_out := ((figure.points < -0.5) | (figure.points > sizes[figure.image])).any(1)).any()
        ]
        if settings.coordinates == "auto":
            _refuse_other_scale(listed, sizes)
        self.report("figure(s) have points outside their image, which are kept", outside)
        names, mirror = self.facts["joints"], self.facts["mirror"]
        if (settings.flip or settings.flip_test) and not mirror:
            self.say("The joints' names do not pair left with right, so nothing is mirrored. flip_pairs can say how.")
        elif settings.flip or settings.flip_test:
            pairs = [f"{names[one]} and {names[other]}" for one, other in enumerate(mirror) if one < other]
            self.say(f"In a mirror these swap, and no others: {'; '.join(pairs) or 'none'}.")

    def open(self, sample: Figure) -> np.ndarray:
        return Crops([sample], self.cache, self.facts, self.settings, augment=False).image(0)

    def learn(self, train: Sequence[Figure], data: str) -> None:
        boxes = self._truth(self.dataset(train, augment=False)).box.numpy()
        places = (np.array([figure.points for figure in train]) - boxes[:, None, :2]) / boxes[:, None, 2:]
        counts = np.isfinite(places).sum(0)
        self.facts["mean_pose"] = np.where(counts, np.nansum(places, 0) / np.maximum(counts, 1), 0.5).tolist()
        self.report(
            "joint(s) are labelled in no training image",
            [self.facts["joints"][j] for j in np.flatnonzero(counts[:, 0] == 0)],
        )
        spans = [
            max(box_around(f.points)[2:]) / max(box[2:])
            for f, box in zip(train, boxes, strict=True)
            if f.labelled.sum() > 2
        ]
        if spans and (usual := float(np.median(spans)) * self.settings.image_size) < _SMALLEST_FIGURE:
            self.say(f"To the model a figure is only about {usual:.0f} pixels long. A larger image_size would help.")

    def found(self) -> str:
        return f"{len(self.facts['joints'])} joints ({few(self.facts['joints'])})"

    def dataset(self, samples: Sequence[Figure], *, augment: bool) -> Crops:
        self._bystanders.update({image_number(figure): figure.bystanders for figure in samples if figure.bystanders})
        return Crops(samples, self.cache, self.facts, self.settings, augment=augment)

    def balance(self, splits: Mapping[str, Sequence[Figure]]) -> str:
        return joints_table(self.facts["joints"], {split: [f.labelled for f in own] for split, own in splits.items()})

    def drawn(self, sample: Figure, item: Any) -> tuple[np.ndarray, str | None]:
        return pictures.labelled(item, self.facts), None

    def colours(self) -> dict[str, Colour]:
        return colours_of(self.facts["joints"])

    def build_model(self, *, pretrained: bool) -> nn.Module:
        return PoseNetwork(self.settings, len(self.facts["joints"]), self.facts["bands"], pretrained=pretrained)

    def scoring(self) -> dict[str, Any]:
        return {
            "objective": Objective(self.facts, self.settings),
            "metrics": keypoint_metrics(self.facts, self.settings, self._bystanders),
        }

    def explain_scores(self) -> str:
        unit = " to ".join(self.settings.pck_joints) if self.settings.pck_joints else "the box's longer side"
        idle = " flip_test did nothing: the joints have no pairs." * (
            self.settings.flip_test and not self.facts["mirror"]
        )
        return f"pck is the share of the joints within {pck_alpha(self.settings):g} of {unit}.{idle}"

    def callbacks(self, val: Crops, loader: MakeLoader) -> list[Any]:
        crops = self.dataset([val.samples[index] for index in spread(len(val), _PICTURED)], augment=False)
        look = Objective(self.facts, self.settings).look
        return [Pictures(loader(crops), look, lambda looks: pictures.comparison(crops, looks, self.facts))]

    def trivial_baseline(self, dataset: Crops) -> tuple[str, dict[str, float]]:
        truth, scores = self._truth(dataset), self.scoring()["metrics"]
        points = truth.box[:, None, :2] + torch.tensor(self.facts["mean_pose"]) * truth.box[:, None, 2:]
        found = torch.cat([points, torch.ones_like(points[..., :1])], 2)
        return "the mean pose", {name: scores[name](found, truth) for name in self.HEADLINE if name in scores}

    def export_spec(self) -> ExportSpec:
        width, height = self.facts["size"]
        preprocessing = {
            "steps": "Turn the image upright by its EXIF. Widen the figure's box, or the whole image, about its centre "
            "to the shape of size (width, height), and a box also by box_scale. Resize that to size, with the grey "
            "fill beyond the image.",
            "size": [width, height],
            "box_scale": self.settings.box_scale,
            "fill": GREY,
            **depth_of_bands(self.facts),
        }
        outputs = {
            "points": "(batch, joints, 3): x and y in the crop, with pixel centres at whole numbers, and the peak.",
            "heatmaps": "(batch, joints, height / 4, width / 4).",
        }
        answer, inputs = Objective(self.facts, self.settings).in_crops, pixels(height, width, self.facts["bands"])
        return ExportSpec(answer, inputs, outputs, {"joints": self.facts["joints"]}, preprocessing)

    def unlabelled(self, inputs: Sequence[Path]) -> Crops:
        figures = self.usable(prediction.to_predict(list(map(str, inputs)), self.settings, self.facts))
        if self.facts.get("several_in_an_image") and any(figure.box is None for figure in figures):
            self.say("This run learnt from images with several figures. Without boxes, it finds one in each image.")
        return self.dataset(figures, augment=False)

    def prediction_forward(self, dataset: Crops) -> Forward:
        look = Objective(self.facts, self.settings).look
        return lambda model, batch: look(model, batch)[0]

    def prediction_writer(self, out: Path) -> KeypointWriter:
        return KeypointWriter(self, out)

    def _truth(self, crops: Crops) -> Truth:
        return torch.utils.data.default_collate([crops.truth(index) for index in range(len(crops))])


def _refuse_other_scale(figures: Sequence[Figure], sizes: Mapping[Path, tuple[int, int]]) -> None:
    """A folder's images may have been shrunk after they were labelled. A stated size is compared elsewhere."""
    by_folder = defaultdict(list)
    for figure in figures:
        if figure.image in sizes and figure.stated_size is None:
            by_folder[figure.image.parent].append(figure.points[figure.labelled] / sizes[figure.image])
    for folder, shares in by_folder.items():
        is_beyond = (np.concatenate(shares) > 1).any(1)
        if len(shares) >= _LEAST_TO_JUDGE and is_beyond.mean() > _MOST_OUTSIDE:
            raise DataError(
                f"{is_beyond.mean():.0%} of the points in {folder} lie beyond their image's right or lower edge. "
                "Were the images shrunk, cropped or turned after they were labelled? Give the images as they were, "
                "or pass coordinates=pixels to keep the points as they are."
            )
