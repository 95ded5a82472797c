"""The `detect` recipe: object detection, from images with labelled boxes to a box and a class for every object."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import nn

from treadle.callbacks import Callback
from treadle.errors import DataError
from treadle.recipes import ExportSpec, Forward, MakeLoader, Pictures
from treadle.recipes.outputs import brief_list, evenly_spaced_indices, score_table
from treadle.vision import ImageRecipe, learn_bands
from treadle.vision.decoding import map_catching_data_errors, upright_size
from treadle.vision.drawing import Colour
from treadle.vision.framing import check_framing
from treadle.vision.networks import MapNetwork

from . import export, pictures
from .dataset import Crops, Item, SceneReader, Wholes, collate_crops, collate_wholes
from .explainer import DetectExplainer
from .facts import DetectFacts
from .folds import DetectFolds
from .listing import list_scenes, scenes_to_predict
from .network import Detector
from .objective import Objective
from .outputs import DetectionWriter
from .scene import Scene
from .scores import describe_metrics, detection_metrics
from .settings import DetectSettings
from .sizing import learn_sizes
from .strips import cut_into_strips
from .threshold import ThresholdTuning
from .video import DetectVideo

_COCO_MAX_DETECTIONS = 100
_MOST_OBJECTS_FOR_COCOS_LIMIT = 75
"""With more in one image, a few false alarms would push true detections past that limit."""
_DETECTIONS_PER_OBJECT = 2
_NUM_PREVIEWS = 6


class Detect(ImageRecipe[DetectSettings, Scene], ThresholdTuning, DetectFolds):
    """Trains on random crops, and scores and predicts whole images, in overlapping tiles if they are large."""

    Settings = DetectSettings
    Explainer = DetectExplainer
    VideoPredictor = DetectVideo

    facts: DetectFacts

    def list_samples(self, data: str) -> list[Scene]:
        known = self.facts if "classes" in self.facts else None
        listing = list_scenes(Path(data), self.settings, self.report_files, self.add_finding, known)
        if known is None:
            self.facts["classes"] = listing.classes
            self.facts["class_ids"] = listing.class_ids
            self.facts["format"] = listing.format
        return _with_rarest_classes(listing.scenes)

    def learn_file_format(self, listed: Sequence[Scene], data: str) -> None:
        """Learn the images' bands, the scale at which the model sees them, and how many objects they have at most."""
        files = [scene.image for scene in listed if scene.split in (None, "train")]
        outcomes = dict(zip(files, map_catching_data_errors(upright_size, files), strict=True))
        sizes = {path: size for path, size in outcomes.items() if isinstance(size, tuple)}
        if files and not sizes:
            raise DataError(str(outcomes[files[0]]))
        train = [scene for scene in listed if scene.image in sizes]
        _require_objects(train, data)
        self.facts |= learn_bands(files)
        self.facts |= learn_sizes(train, sizes, self.settings)
        most_objects = max(len(scene.boxes) for scene in listed)
        is_crowded = most_objects > _MOST_OBJECTS_FOR_COCOS_LIMIT
        self.facts["max_detections"] = _DETECTIONS_PER_OBJECT * most_objects if is_crowded else _COCO_MAX_DETECTIONS
        if long_side := self.facts["input_size"]:
            self.say(f"The model sees each image with a longer side of {long_side} pixels; long_side changes that.")
        else:
            self.say(f"The model sees each image at {self.facts['scale']:g} times its size; scale changes that.")

    def open_image(self, sample: Scene) -> np.ndarray:
        reader = self._reader()
        return reader.image(sample, min(reader.scale(sample), 1.0))[0]

    def split_lone_image(self, samples: Sequence[Scene], shares: Mapping[str, float]) -> list[Scene]:
        """Cut a strip off the right of the only training image for each split that the data lacks."""
        lone = next(scene for scene in samples if scene.split in (None, "train"))
        if self.settings.folds:
            raise DataError(f"{lone.image} is the only image to train on. Cut it into tiles, or leave folds out.")
        strips = cut_into_strips(lone, self._reader().size(lone), shares)
        self.say(f"There is one image to train on, so a strip on its right is held out as {' and '.join(shares)}.")
        return [*strips, *(scene for scene in samples if scene is not lone)]

    def learn_facts(self, train: Sequence[Scene], data: str) -> None:
        _require_objects(train, data)
        counts = _count_objects(train)
        if absent := [name for name in self.facts["classes"] if not counts[name]]:
            self.add_finding(f"No training image has {brief_list(absent)}.")

    def describe_facts(self) -> str:
        classes = self.facts["classes"]
        return f"{len(classes)} class(es) ({brief_list(classes)}){self.describe_bands()}"

    def make_dataset(self, samples: Sequence[Scene], *, augment: bool) -> Crops | Wholes:
        if augment:
            width, height = self.facts["tile"]
            return Crops(samples, self._reader(), (width, height), self.settings)
        check_framing(samples, self.facts, self.settings)
        return Wholes(samples, self._reader())

    def loader_options(self, dataset: object, options: dict[str, Any]) -> dict[str, Any]:
        if isinstance(dataset, Crops):
            return options | {"collate_fn": collate_crops}
        # Whole images differ in size. Each worker holds several in memory, and one may be huge.
        return options | {"collate_fn": collate_wholes, "batch_size": 1, "num_workers": min(options["num_workers"], 2)}

    def balance_table(self, splits: Mapping[str, Sequence[Scene]]) -> str:
        counts = {split: _count_objects(scenes) for split, scenes in splits.items()}
        rows = {name: {split: counts[split][name] for split in splits} for name in self.facts["classes"]}
        rows["(images with none)"] = {split: sum(not scene.boxes for scene in splits[split]) for split in splits}
        return score_table(rows, list(splits), "objects")

    def draw_sample(self, sample: Scene, item: Item) -> tuple[np.ndarray, str | None]:
        return pictures.draw_labels(item, self.facts), None

    def legend_colours(self) -> dict[str, Colour]:
        return pictures.class_colours(self.facts)

    def build_model(self, *, pretrained: bool) -> nn.Module:
        return Detector(self.settings, len(self.facts["classes"]), self.facts["bands"], pretrained=pretrained)

    def headline(self) -> Sequence[str]:
        return "ap", "ap50", "f1", "precision", "recall", "false_alarms", "count_error"

    def scoring(self) -> dict[str, Any]:
        metrics = detection_metrics(self.facts, self.threshold_to_score())
        return {"objective": Objective(self.facts, self.settings), "metrics": metrics}

    def explain_scores(self) -> str:
        return f"{describe_metrics(self.facts, self.threshold_to_score())} {self.describe_threshold()}"

    def callbacks(self, val: Wholes, make_loader: MakeLoader) -> list[Callback]:
        scenes = [val.samples[index] for index in evenly_spaced_indices(len(val), _NUM_PREVIEWS)]
        previews = Wholes(scenes, self._reader())
        draw = partial(pictures.draw_preview, previews, facts=self.facts, threshold=self.settings.confidence)
        return [Pictures(make_loader(previews), self.prediction_forward(previews), draw)]

    def export_spec(self) -> ExportSpec:
        settings = self.settings
        metadata = {
            "classes": self.facts["classes"],
            "class_ids": self.facts["class_ids"],
            "confidence": self.confidence_threshold(),
            "nms_iou": settings.nms_iou,
        }
        forward = partial(export.forward, flip_test=settings.flip_test)
        preprocessing = export.preprocessing(self.facts, settings)
        spec = self.image_export_spec(forward, ("width", "height"), export.OUTPUTS, metadata, preprocessing)
        width, height = self.facts["tile"]
        return spec._replace(typical_sizes={"height": height, "width": width}, size_multiple=MapNetwork.SIZE_MULTIPLE)

    def unlabelled(self, inputs: Sequence[Path]) -> Wholes:
        scenes = scenes_to_predict(inputs, self.settings, self.report_files)
        check_framing(scenes, self.facts, self.settings)
        return Wholes(self.usable_samples(scenes), self._reader())

    def prediction_writer(self, out: Path) -> DetectionWriter:
        return DetectionWriter(self, out)

    def prediction_forward(self, dataset: Crops | Wholes) -> Forward:
        return Objective(self.facts, self.settings).predict

    def _reader(self) -> SceneReader:
        return SceneReader(self.cache, self.facts, self.settings)


def _with_rarest_classes(scenes: list[Scene]) -> list[Scene]:
    """Return the scenes with the class by which they are stratified, so that each split gets the rare ones too."""
    classes = [sorted(_count_objects([scene])) for scene in scenes]
    num_images = Counter(name for names in classes for name in names)
    if len(num_images) < 2:
        return scenes
    rarest = [min(names, key=num_images.__getitem__, default="") for names in classes]
    return [replace(scene, rarest_class=name) for scene, name in zip(scenes, rarest, strict=True)]


def _count_objects(scenes: Sequence[Scene]) -> Counter[str]:
    return Counter(box.label for scene in scenes for box in scene.boxes if box.kind == "object")


def _require_objects(train: Sequence[Scene], data: str) -> None:
    if not _count_objects(train):
        raise DataError(f"No training image of {data} has a labelled object.")
