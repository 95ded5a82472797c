"""The `segment` recipe: semantic segmentation, from images and their masks to a class for every pixel."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from treadle.callbacks import Callback
from treadle.errors import DataError, SettingError
from treadle.recipes import ExportSpec, Forward, MakeLoader, Pictures
from treadle.recipes.outputs import brief_list, score_table
from treadle.vision import ImageRecipe, Sample, drawing, learn_bands
from treadle.vision.decoding import map_catching_data_errors, upright_size
from treadle.vision.drawing import Colour
from treadle.vision.framing import check_framing
from treadle.vision.maps import check_same_place
from treadle.vision.networks import MapNetwork
from treadle.vision.warp import Size

from . import drawn_labels, pictures, windows
from . import unlabelled as prediction
from .class_names import class_named, name_classes
from .dataset import Crops, PairReader, Wholes
from .explainer import SegmentExplainer
from .facts import SegmentFacts
from .folds import SegmentFolds
from .framing import learn_framing
from .listing import is_isprs, list_pairs
from .masks import IGNORED, Legend
from .network import PixelClassifier, Segmenter
from .objective import Objective
from .outputs import MaskWriter
from .pair import Pair
from .pictures import overlay
from .scores import segment_metrics
from .settings import SegmentSettings
from .survey import Survey
from .video import SegmentVideo

_MIN_THICKNESS = 32
"""Images are shrunk no further than leaves thin classes this many pixels thick."""
_MAX_SCALE = 4


class Segment(ImageRecipe[SegmentSettings, Pair], SegmentFolds):
    """Trains on random crops, and scores and predicts whole images through overlapping windows."""

    Settings = SegmentSettings
    Explainer = SegmentExplainer
    VideoPredictor = SegmentVideo

    facts: SegmentFacts

    def list_samples(self, data: str) -> list[Pair]:
        return list_pairs(Path(data), self.settings, self.report_files)

    def learn_file_format(self, listed: Sequence[Pair], data: str) -> None:
        """Learn the classes, the images' bands, and the scale at which the model sees the images."""
        settings = self.settings
        train = [pair for pair in listed if pair.split in (None, "train")]
        is_benchmark = is_isprs(listed, settings)
        if listed[0].drawn:
            thickness = drawn_labels.learn(self, listed, train)
        else:
            thickness = self._learn_from_masks(listed, train, data, is_benchmark=is_benchmark)
        self.facts.update(learn_bands([pair.image for pair in train]))
        self.facts |= {"scale": settings.scale or 1.0, "input_size": 0, "usual_sides": None}
        has_tiny_samples = self.facts.get("is_sparse", False) and drawn_labels.least_scale(thickness, 1) > 0
        if settings.per_pixel or (settings.per_pixel is None and has_tiny_samples and self.facts["bands"] > 3):
            self.facts["per_pixel"] = True
            self.say("Each pixel is classified by its own bands. per_pixel=false lets a model see its surroundings.")
        elif not (settings.scale or settings.max_side or is_benchmark):
            self._choose_resizing(train, thickness)

    def open_image(self, sample: Sample) -> np.ndarray:
        """Return a sample's image. Its mask, if it has one, is read too, so that a bad mask is reported."""
        if isinstance(sample, Pair):
            image, _ = self._files().image_and_classes(sample)
            if self.settings.check_place and not sample.drawn:
                check_same_place(sample.image, sample.mask)
            return image
        return self._files().image(sample.image)

    def label_content(self, sample: Pair) -> bytes:
        return self._files().classes(sample).tobytes()

    def split_lone_image(self, samples: Sequence[Pair], shares: Mapping[str, float]) -> list[Pair]:
        """Cut a strip off the right of the only training image for each split that the data lacks."""
        lone = next(pair for pair in samples if pair.split in (None, "train"))
        held_out = [pair for pair in samples if pair is not lone]
        if self.settings.folds and not (lone.drawn and self.facts.get("is_sparse")):
            raise DataError(
                f"{lone.image} is the only image to train on. folds takes several images, or one with sparse "
                "polygons. Cut it into tiles, or leave folds out."
            )
        if "labels" in self.facts:
            return [*drawn_labels.split_lone_image(self, lone, shares), *held_out]
        right = 1.0
        for split, share in shares.items():
            left = right * (1 - share)
            held_out.append(replace(lone, split=split, columns=(left, right)))
            right = left
            self.say(f"There is one image to train on, so a strip on its right is held out as {split}.")
        return [replace(lone, split="train", columns=(0.0, right)), *held_out]

    def learn_facts(self, train: Sequence[Pair], data: str) -> None:
        """Learn each class's share of the training pixels."""
        classes = self.facts["classes"]
        counts = self._count_pixels(train)[: len(classes)]
        if np.count_nonzero(counts) < 2:
            raise DataError(f"The training masks of {data} hold fewer than two classes.")
        self.facts["shares"] = (counts / counts.sum()).tolist()
        if absent := [name for name, count in zip(classes, counts, strict=True) if not count]:
            self.add_finding(f"No training mask has {brief_list(absent)}.")
        if not any(self._class_weights()):
            raise SettingError("class_weights are all 0.")

    def describe_facts(self) -> str:
        bands = f", in {self.facts['bands']} bands" if self.facts["bands"] != 3 else ""
        return f"{len(self.facts['classes'])} classes ({brief_list(self.facts['classes'])}){bands}"

    def make_dataset(self, samples: Sequence[Pair], *, augment: bool) -> Crops | Wholes:
        files = self._files()
        if samples and samples[0].drawn:
            samples = drawn_labels.samples_of(self, samples, files, is_training=augment)
        if augment:
            settings = self.settings
            if self.facts.get("per_pixel"):  # a pixel's values are all that tells its class
                settings = settings.model_copy(update={"colour": 0.0, "zoom": 1.0})
            return Crops(samples, files, self.facts["shares"], settings)
        check_framing(samples, self.facts, self.settings)
        return Wholes(samples, files)

    def loader_options(self, dataset: object, usual: dict[str, Any]) -> dict[str, Any]:
        if usual["shuffle"]:
            return usual
        # Whole images differ in size. Each worker holds several in memory, and one may be a huge tile.
        return usual | {"batch_size": 1, "num_workers": min(usual["num_workers"], 2)}

    def balance_table(self, splits: Mapping[str, Sequence[Pair]]) -> str:
        indices = {name: index for index, name in enumerate(self.facts["classes"])} | {"(ignored)": IGNORED}
        rows: dict[str, dict[str, float]] = {name: {} for name in indices}
        for split, pairs in splits.items():
            counts = self._count_pixels(drawn_labels.without_trained_ground(self, pairs))
            shares = counts / counts.sum()
            for name, index in indices.items():
                rows[name][split] = float(shares[index])
        return score_table(rows, list(splits), "share of the pixels")

    def draw_sample(self, sample: Pair, item: Sequence[Tensor]) -> tuple[np.ndarray, str | None]:
        image, classes = item
        picture = drawing.as_picture(image.numpy(), 256)
        return overlay(picture, classes.numpy(), list(self.legend_colours().values())), None

    def legend_colours(self) -> dict[str, Colour]:
        return pictures.class_colours(self.facts)

    def build_model(self, *, pretrained: bool) -> nn.Module:
        if self.facts.get("per_pixel"):
            return PixelClassifier(len(self.facts["classes"]), self.facts["bands"], self.settings.width)
        return Segmenter(self.settings, len(self.facts["classes"]), self.facts["bands"], pretrained=pretrained)

    def headline(self) -> Sequence[str]:
        return "miou", "f1", "accuracy"

    def scoring(self) -> dict[str, Any]:
        return {
            "objective": Objective(self._class_weights(), self.settings),
            "metrics": segment_metrics(self.facts["classes"], self.facts["mean_without"]),
        }

    def callbacks(self, val: Wholes, loader: MakeLoader) -> list[Callback]:
        preview = pictures.MaskPreview(val, self.legend_colours(), self.settings)
        return [Pictures(loader(preview.images), preview.forward, preview.draw)]

    def trivial_baseline(self, dataset: Wholes) -> tuple[str, dict[str, float]]:
        """Score a model that gives every pixel the commonest class of the training masks."""
        classes = self.facts["classes"]
        commonest = int(np.argmax(self.facts["shares"]))
        confusion = torch.zeros(len(classes), len(classes), dtype=torch.int64)
        confusion[:, commonest] = torch.from_numpy(self._count_pixels(dataset.samples)[: len(classes)])
        metrics = segment_metrics(classes, self.facts["mean_without"])
        return f"always {classes[commonest]}", {name: metrics[name](confusion, None) for name in self.headline()}

    def export_spec(self) -> ExportSpec:
        settings = self.settings
        forward = partial(windows.batch_logits, flip_test=settings.flip_test)
        outputs = {"logits": "(batch, classes, height, width). A pixel's class is that of its highest."}
        preprocessing = {
            "steps": "Turn the image upright by its EXIF. Resize it so that its longer side is long_side, or by scale "
            "if long_side is null. Shrink it further if its longer side would be over max_side. Mirror its right and "
            "bottom edges out to the next multiple.",
            "long_side": None if settings.scale else settings.long_side or self.facts["input_size"] or None,
            "scale": settings.scale or self.facts["scale"],
            "max_side": settings.max_side,
            "multiple": MapNetwork.SIZE_MULTIPLE,
        }
        names = {"classes": self.facts["classes"]}
        typical_sizes = {"height": settings.image_size, "width": settings.image_size}
        spec = self.image_export_spec(forward, ("width", "height"), outputs, names, preprocessing)
        return spec._replace(typical_sizes=typical_sizes, size_multiple=MapNetwork.SIZE_MULTIPLE)

    def unlabelled(self, inputs: Sequence[Path]) -> prediction.Unlabelled:
        samples: Any = prediction.to_predict(list(map(str, inputs)), self.report_files)  # without masks, so not `Pair`s
        check_framing(samples, self.facts, self.settings)
        return prediction.Unlabelled(self.usable_samples(samples), self._files())

    def prediction_forward(self, dataset: prediction.Unlabelled) -> Forward:
        return lambda model, batch: torch.from_numpy(dataset.classes(model, batch, self.settings))[None]

    def prediction_writer(self, out: Path) -> MaskWriter:
        return MaskWriter(self, out)

    def _learn_from_masks(
        self, listed: Sequence[Pair], train: Sequence[Pair], data: str, *, is_benchmark: bool
    ) -> float:
        """Learn the classes, and return how many pixels thick they are."""
        settings = self.settings
        survey = Survey(listed, settings)
        self.facts |= cast(SegmentFacts, name_classes(survey, settings, Path(data), self.say, is_isprs=is_benchmark))
        if survey.lossy_mask:
            self.add_finding("Masks were saved as JPEG, or in another lossy format, so their edges are not exact.")
        if share := survey.no_data_share:
            self.add_finding(f"{share:.1%} of the pixels have no data or are transparent, and are ignored.")
        return survey.thickness(Legend.from_facts(self.facts), {pair.mask for pair in train})

    def _choose_resizing(self, train: Sequence[Pair], thickness: float) -> None:
        paths = [pair.image for pair in train]
        results = zip(paths, map_catching_data_errors(upright_size, paths), strict=True)
        sizes = {path: size for path, size in results if isinstance(size, tuple)}
        if not sizes:  # the files are reported when they are opened
            return
        scale = self.facts["scale"] = self._best_scale(list(sizes.values()), thickness)
        self.facts |= learn_framing(train, sizes, self._files(), scale, self.settings)
        if long_side := self.facts["input_size"]:
            self.say(f"The model sees each image with a longer side of {long_side:.0f} pixels; long_side changes that.")
        elif scale != 1:
            self.say(f"Images are resized by {scale} for the model; scale=1 would keep their size.")

    def _best_scale(self, sizes: Sequence[Size], thickness: float) -> float:
        """Return the least scale that keeps thin classes visible and lets a crop fit into a typical image.

        Of a smaller image the model sees more at once, and sooner.
        """
        scale_to_fit_crop = self.settings.image_size / statistics.median(map(min, sizes))
        scale_to_keep_thin = min(_MIN_THICKNESS / thickness, 1)
        scale = min(max(scale_to_keep_thin, scale_to_fit_crop), _MAX_SCALE)
        if self.facts.get("is_sparse"):
            scale = max(scale, drawn_labels.least_scale(thickness, max(map(math.prod, sizes))))
        return 1.0 if 0.8 < scale < 1.25 else float(f"{scale:.2g}")

    def _files(self) -> PairReader:
        return PairReader(self.cache, self.facts, self.settings)

    def _count_pixels(self, pairs: Sequence[Pair]) -> np.ndarray:
        """Return the number of pixels in these masks for each class index from 0 to 255, which is `IGNORED`."""
        files = self._files()
        return np.array([Image.fromarray(files.classes(pair)).histogram() for pair in pairs], np.int64).sum(0)

    def _class_weights(self) -> list[float]:
        """Return each class's weight in the cross-entropy, from the setting `class_weights`."""
        setting = self.settings.class_weights
        classes = self.facts["classes"]
        if setting == "balanced":
            return [1 / math.log(1.12 + share) for share in self.facts["shares"]]
        if isinstance(setting, list):
            if len(setting) != len(classes):
                raise SettingError(
                    f"class_weights has {len(setting)} numbers for {len(classes)} classes: {brief_list(classes)}."
                )
            return setting
        if isinstance(setting, dict):
            weights = {class_named(name, classes, "class_weights"): weight for name, weight in setting.items()}
            return [weights.get(name, 1.0) for name in classes]
        return [1.0] * len(classes)
