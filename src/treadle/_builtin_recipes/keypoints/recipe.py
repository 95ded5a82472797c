"""The `keypoints` recipe: top-down 2D pose estimation of people or animals, with a heatmap for each joint."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import nn

from treadle.callbacks import Callback
from treadle.errors import DataError
from treadle.recipes import ExportSpec, Forward, MakeLoader, Pictures
from treadle.recipes.outputs import brief_list, evenly_spaced_indices, score_table
from treadle.vision import ImageRecipe, learn_bands
from treadle.vision.decoding import map_catching_data_errors, upright_size
from treadle.vision.drawing import Colour
from treadle.vision.networks import MapNetwork
from treadle.vision.warp import FILL_GREY, crop_size

from . import joints, pictures, prediction
from .dataset import Crop, Crops, Truth, image_number
from .explainer import KeypointsExplainer
from .facts import KeypointsFacts
from .figure import Figure, box_around
from .folds import KeypointsFolds
from .listing import list_figures, reorder_joints
from .network import PoseNetwork
from .objective import Objective
from .outputs import KeypointWriter
from .scores import keypoint_metrics, pck_alpha
from .settings import KeypointsSettings
from .video import KeypointsVideo

_NUM_PREVIEWS = 4
_MIN_FIGURE_PIXELS = 32
_MIN_FIGURES_TO_CHECK_SCALE = 5
_MAX_SHARE_BEYOND_IMAGE = 1 / 3

_ImageSizes = Mapping[Path, tuple[int, int]]
"""The width and height of each image that can be read."""


class Keypoints(ImageRecipe[KeypointsSettings, Figure], KeypointsFolds):
    """A sample is a figure: one person or animal, cropped by its box."""

    Settings = KeypointsSettings
    Explainer = KeypointsExplainer
    VideoPredictor = KeypointsVideo
    SAMPLES = "Figures"

    facts: KeypointsFacts

    def __init__(
        self, settings: KeypointsSettings, facts: Mapping[str, Any] | None = None, say: Callable[[str], None] = print
    ) -> None:
        super().__init__(settings, facts, say)
        self._bystanders: dict[int, Sequence[Figure]] = {}
        """The crowds and unlabelled people by `image_number`. `dataset` fills it in, and the AP metric reads it."""

    def list_samples(self, data: str) -> list[Figure]:
        """Return the labelled figures, with their points in the order of the run's joints."""
        known_joints = self.facts.get("joints", ())
        labels = list_figures(Path(data), self.settings.joints, self.report_files, self._reading(), known_joints)
        if "joints" not in self.facts:
            self.facts["joints"] = list(labels.joints)
            self.facts["limbs"] = labels.limbs
            self.facts["format"] = labels.format
            self.facts["mirror_pairs"] = labels.mirror_pairs
            self.facts["has_animal_boxes"] = any(figure.individual for figure in labels.figures)
        run_joints = self.facts["joints"]
        if not set(labels.joints) & set(run_joints):
            raise DataError(f"{data} has the joints {brief_list(labels.joints)}, and the run {brief_list(run_joints)}.")
        self.report_files("joint(s) are unknown to the run", [name for name in labels.joints if name not in run_joints])
        if count := sum(figure.is_box_from_points for figure in labels.figures):
            self.add_finding(
                f"{count:,} figure(s) have no box, and are cropped around their labelled joints. That flatters the "
                "scores. To predict on new images, give their boxes, as from a detect run."
            )
        return reorder_joints(labels.figures, labels.joints, run_joints)

    def learn_file_format(self, listed: Sequence[Figure], data: str) -> None:
        """Learn the bands, the crops' size and the flip pairs, and check that the points fit their images."""
        settings = self.settings
        train = [figure for figure in listed if figure.split in (None, "train")]
        images = _distinct_images(listed)
        outcomes = zip(images, map_catching_data_errors(upright_size, images), strict=True)
        sizes = {image: size for image, size in outcomes if isinstance(size, tuple)}
        aspect = settings.aspect or (1 if self.facts["has_animal_boxes"] else _typical_aspect(train, sizes))

        self.facts |= learn_bands(_distinct_images(train))
        self.facts["size"] = crop_size(settings.image_size, aspect, MapNetwork.SIZE_MULTIPLE)
        self.facts["mirror"] = joints.mirror_order(
            self.facts["joints"], settings.flip_pairs, self.facts["mirror_pairs"]
        )
        self.facts["has_heads"] = any(math.isfinite(figure.head) for figure in listed)
        self.facts["category"] = listed[0].category_id
        self.facts["categories"] = list(dict.fromkeys(figure.category_id for figure in listed))
        self.facts["several_in_an_image"] = len(images) < len(listed)

        self.scoring()  # refuses settings that name no joint
        if settings.coordinates == "auto":
            _refuse_labels_at_other_scale(listed, sizes)
        self._report_points_outside(listed, sizes)
        if settings.flip or settings.flip_test:
            self._describe_flip_pairs()

    def open_image(self, sample: Figure) -> np.ndarray:
        return Crops([sample], self.cache, self.facts, self.settings, augment=False).image(0)

    def learn_facts(self, train: Sequence[Figure], data: str) -> None:
        """Learn the mean pose, and tell of joints that are never labelled and of figures that are too small."""
        boxes = _collate_truth(self.make_dataset(train, augment=False)).box.numpy()
        points = np.array([figure.points for figure in train])
        points_in_box = (points - boxes[:, None, :2]) / boxes[:, None, 2:]
        counts = np.isfinite(points_in_box).sum(0)
        means = np.nansum(points_in_box, 0) / np.maximum(counts, 1)
        self.facts["mean_pose"] = np.where(counts, means, 0.5).tolist()
        self.report_files("joint(s) are labelled in no training image", self._joint_names(counts[:, 0] == 0))
        self._warn_of_small_figures(train, boxes)

    def describe_facts(self) -> str:
        return f"{len(self.facts['joints'])} joints ({brief_list(self.facts['joints'])})"

    def make_dataset(self, samples: Sequence[Figure], *, augment: bool) -> Crops:
        self._bystanders.update({image_number(figure): figure.bystanders for figure in samples if figure.bystanders})
        return Crops(samples, self.cache, self.facts, self.settings, augment=augment)

    def balance_table(self, splits: Mapping[str, Sequence[Figure]]) -> str:
        counts = {split: np.sum([figure.labelled for figure in splits[split]], 0).tolist() for split in splits}
        rows = {}
        for index, joint in enumerate(self.facts["joints"]):
            rows[joint] = {split: counts[split][index] for split in splits}
        return score_table(rows, list(splits), "times labelled")

    def draw_sample(self, sample: Figure, item: Crop) -> tuple[np.ndarray, str | None]:
        return pictures.draw_labels(item, self.facts), None

    def legend_colours(self) -> dict[str, Colour]:
        return pictures.joint_colours(self.facts)

    def build_model(self, *, pretrained: bool) -> nn.Module:
        return PoseNetwork(self.settings, len(self.facts["joints"]), self.facts["bands"], pretrained=pretrained)

    def headline(self) -> Sequence[str]:
        return "pck", "pckh", "ap", "error_px"

    def scoring(self) -> dict[str, Any]:
        return {
            "objective": Objective(self.facts, self.settings),
            "metrics": keypoint_metrics(self.facts, self.settings, self._bystanders),
        }

    def explain_scores(self) -> str:
        unit = " to ".join(self.settings.pck_joints) if self.settings.pck_joints else "the box's longer side"
        text = f"pck is the share of the joints within {pck_alpha(self.settings):g} of {unit}."
        if self.settings.flip_test and not self.facts["mirror"]:
            text += " flip_test did nothing: the joints have no pairs."
        return text

    def callbacks(self, val: Crops, loader: MakeLoader) -> list[Callback]:
        crops = self.make_dataset(
            [val.samples[index] for index in evenly_spaced_indices(len(val), _NUM_PREVIEWS)], augment=False
        )
        predict = Objective(self.facts, self.settings).predict
        return [Pictures(loader(crops), predict, lambda outputs: pictures.draw_preview(crops, outputs, self.facts))]

    def trivial_baseline(self, dataset: Crops) -> tuple[str, dict[str, float]]:
        """Score a model that stretches the mean training pose over every box."""
        truth = _collate_truth(dataset)
        metrics = self.scoring()["metrics"]
        points = truth.box[:, None, :2] + torch.tensor(self.facts["mean_pose"]) * truth.box[:, None, 2:]
        peaks = torch.ones_like(points[..., :1])
        output = torch.cat([points, peaks], 2)
        return "the mean pose", {name: metrics[name](output, truth) for name in self.headline() if name in metrics}

    def export_spec(self) -> ExportSpec:
        width, height = self.facts["size"]
        forward = Objective(self.facts, self.settings).predict_in_crops
        outputs = {
            "points": "(batch, joints, 3): x and y in the crop, with pixel centres at whole numbers, and the peak.",
            "heatmaps": "(batch, joints, height / 4, width / 4).",
        }
        preprocessing = {
            "steps": "Turn the image upright by its EXIF. Widen the figure's box, or the whole image, about its centre "
            "to the shape of size (width, height), and a box also by box_scale. Resize that to size, with the grey "
            "fill beyond the image.",
            "size": [width, height],
            "box_scale": self.settings.box_scale,
            "fill": FILL_GREY,
        }
        return self.image_export_spec(
            forward, (width, height), outputs, {"joints": self.facts["joints"]}, preprocessing
        )

    def unlabelled(self, inputs: Sequence[Path]) -> Crops:
        figures = self.usable_samples(prediction.list_figures_to_predict(inputs, self._reading(), self.facts))
        if any(figure.box is None for figure in figures):
            if self.facts["several_in_an_image"]:
                self.say("This run learnt from images with several figures. Without boxes, it finds one in each image.")
            elif self.facts.get("has_animal_boxes"):
                self.say("This run learnt from crops of animals. Without boxes, it takes each whole image for one.")
        return self.make_dataset(figures, augment=False)

    def prediction_forward(self, dataset: Crops) -> Forward:
        predict = Objective(self.facts, self.settings).predict
        return lambda model, batch: predict(model, batch)[0]

    def prediction_writer(self, out: Path) -> KeypointWriter:
        return KeypointWriter(self, out)

    def _reading(self) -> KeypointsSettings:
        """Return the settings for reading labels. A run that learnt from crops gets a lone animal cropped too."""
        if self.facts.get("has_animal_boxes") and self.settings.identity is None:
            return self.settings.model_copy(update={"identity": False})
        return self.settings

    def _joint_names(self, is_chosen: ArrayLike) -> list[str]:
        return [self.facts["joints"][index] for index in np.flatnonzero(is_chosen)]

    def _report_points_outside(self, figures: Sequence[Figure], sizes: _ImageSizes) -> None:
        lines = []
        for figure in figures:
            size = sizes.get(figure.image)
            if size is None or figure.stated_size not in (None, size):
                continue  # it is reported when it is opened
            is_outside = ((figure.points < -0.5) | (figure.points > size)).any(1)
            if is_outside.any():
                lines.append(f"{figure.image}: {brief_list(self._joint_names(is_outside))}")
        self.report_files("figure(s) have points outside their image, which are kept", lines)

    def _describe_flip_pairs(self) -> None:
        names = self.facts["joints"]
        mirror = self.facts["mirror"]
        if not mirror:
            self.say("The joints' names do not pair left with right, so nothing is mirrored. flip_pairs can say how.")
            return
        pairs = [f"{names[first]} and {names[second]}" for first, second in enumerate(mirror) if first < second]
        self.say(f"In a mirror these swap, and no others: {'; '.join(pairs) or 'none'}.")

    def _warn_of_small_figures(self, figures: Sequence[Figure], boxes: np.ndarray) -> None:
        shares_of_box = [
            max(box_around(figure.points)[2:]) / max(box[2:])
            for figure, box in zip(figures, boxes, strict=True)
            if figure.labelled.sum() > 2
        ]
        if not shares_of_box:
            return
        length = float(np.median(shares_of_box)) * self.settings.image_size
        if length < _MIN_FIGURE_PIXELS:
            self.say(f"To the model a figure is only about {length:.0f} pixels long. A larger image_size would help.")


def _distinct_images(figures: Sequence[Figure]) -> list[Path]:
    return list(dict.fromkeys(figure.image for figure in figures))


def _typical_aspect(figures: Sequence[Figure], sizes: _ImageSizes) -> float:
    """Return a width over height, from 0.5 to 2, that suits most of the boxes."""
    box_sizes = [figure.box[2:] if figure.box else sizes.get(figure.image, (1, 1)) for figure in figures]
    aspects = [width / height for width, height in box_sizes]
    return float(np.clip(np.percentile(aspects, 60), 0.5, 2))


def _collate_truth(crops: Crops) -> Truth:
    """Return the labels of a whole data set as one batch, without decoding its images."""
    return torch.utils.data.default_collate([crops.truth(index) for index in range(len(crops))])


def _refuse_labels_at_other_scale(figures: Sequence[Figure], sizes: _ImageSizes) -> None:
    """Raise if a folder's images seem to have been shrunk after they were labelled.

    Labels that state their image's size are left aside: `Crops.image` compares that.
    """
    by_folder = defaultdict(list)
    for figure in figures:
        if figure.image in sizes and figure.stated_size is None:
            by_folder[figure.image.parent].append(figure.points[figure.labelled] / sizes[figure.image])
    for folder, relative_points in by_folder.items():
        if len(relative_points) < _MIN_FIGURES_TO_CHECK_SCALE:
            continue
        share_beyond = (np.concatenate(relative_points) > 1).any(1).mean()
        if share_beyond > _MAX_SHARE_BEYOND_IMAGE:
            raise DataError(
                f"{share_beyond:.0%} of the points in {folder} lie beyond their image's right or lower edge. "
                "Were the images shrunk, cropped or turned after they were labelled? Give the images as they were, "
                "or pass coordinates=pixels to keep the points as they are."
            )
