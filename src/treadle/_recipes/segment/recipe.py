"""The `segment` recipe."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from treadle._logging.terminal import score_table
from treadle._recipes.core.export_spec import ExportSpec, depth_of_bands, pixels
from treadle._recipes.core.mixins import Forward, MakeLoader
from treadle._recipes.core.previews import Pictures
from treadle._recipes.core.splits import lacking
from treadle._recipes.core.wording import few
from treadle._recipes.image.recipe import ImageRecipe
from treadle._recipes.image.samples import Sample
from treadle._recipes.segment import pictures, prediction, windows
from treadle._recipes.segment.dataset import Crops, Files, Wholes
from treadle._recipes.segment.listing import is_isprs, list_pairs
from treadle._recipes.segment.masks import IGNORED, Legend
from treadle._recipes.segment.naming import class_named, name_classes
from treadle._recipes.segment.network import Segmenter
from treadle._recipes.segment.objective import Objective
from treadle._recipes.segment.outputs import MaskWriter
from treadle._recipes.segment.pair import Pair
from treadle._recipes.segment.scores import segment_metrics
from treadle._recipes.segment.settings import SegmentSettings
from treadle._recipes.segment.survey import Survey
from treadle._vision import drawing
from treadle._vision.bands import learn_bands
from treadle._vision.cache import try_each
from treadle._vision.decoding import upright_size
from treadle._vision.pyramid import MULTIPLE
from treadle._vision.sheet import Colour
from treadle.errors import DataError, SettingError

_THICK_ENOUGH = 32


class Segment(ImageRecipe[SegmentSettings, Pair]):
    Settings = SegmentSettings
    HEADLINE = ("miou", "f1", "accuracy")

    def listing(self, data: str) -> list[Pair]:
        return list_pairs(Path(data), self.settings, self.report)

    def prepare(self, listed: Sequence[Pair], data: str) -> None:
        train = [pair for pair in listed if pair.split in (None, "train")]
        survey, is_known = Survey(listed, self.settings), is_isprs(listed, self.settings)
        self.facts |= name_classes(survey, self.settings, Path(data), self.say, is_isprs=is_known)
        if survey.lossy:
            self.add_finding("Masks were saved as JPEG, or in another lossy format, so their edges are not exact.")
        if share := survey.no_data_share:
            self.add_finding(f"{share:.1%} of the pixels have no data, as their files declare, and are ignored.")
        self.facts |= learn_bands([pair.image for pair in train])
        self.facts["scale"] = self.settings.scale or 1.0
        if not (self.settings.scale or self.settings.max_side or is_known):
            self._choose_scale(train, survey)

    def open(self, sample: Sample) -> np.ndarray:
        return self._files().both(sample)[0] if isinstance(sample, Pair) else self._files().image(sample.image)

    def label_content(self, sample: Pair) -> bytes:
        return self._files().classes(sample).tobytes()

    def split_lone_image(self, samples: Sequence[Pair]) -> list[Pair]:
        train = [pair for pair in samples if pair.split in (None, "train")]
        dealt, right = [pair for pair in samples if pair is not train[0]], 1.0
        for split, share in lacking({pair.split for pair in dealt}, self.settings).items():
            dealt.append(replace(train[0], split=split, columns=(right * (1 - share), right)))
            right *= 1 - share
            self.say(f"There is one image to train on, so a strip on its right is held out as {split}.")
        return [replace(train[0], split="train", columns=(0.0, right)), *dealt]

    def learn(self, train: Sequence[Pair], data: str) -> None:
        pixels = self._pixels(train)[: len(self.facts["classes"])]
        if np.count_nonzero(pixels) < 2:
            raise DataError(f"The training masks of {data} hold fewer than two classes.")
        self.facts["shares"] = (pixels / pixels.sum()).tolist()
        if absent := [name for name, count in zip(self.facts["classes"], pixels, strict=True) if not count]:
            self.add_finding(f"No training mask has {few(absent)}.")
        if not any(self._class_weights()):
            raise SettingError("class_weights are all 0.")

    def found(self) -> str:
        bands = f", in {self.facts['bands']} bands" if self.facts["bands"] != 3 else ""
        return f"{len(self.facts['classes'])} classes ({few(self.facts['classes'])}){bands}"

    def dataset(self, samples: Sequence[Pair], *, augment: bool) -> Crops | Wholes:
        if augment:
            return Crops(samples, self._files(), self.facts["shares"], self.settings)
        return Wholes(samples, self._files())

    def loader_options(self, dataset: Any, usual: dict[str, Any]) -> dict[str, Any]:
        """Whole images differ in size. Each worker holds several, and one may be a tile."""
        return usual if usual["shuffle"] else usual | {"batch_size": 1, "num_workers": min(usual["num_workers"], 2)}

    def balance(self, splits: Mapping[str, Sequence[Pair]]) -> str:
        shares = {split: (pixels := self._pixels(own)) / pixels.sum() for split, own in splits.items()}
        numbers = {name: number for number, name in enumerate(self.facts["classes"])} | {"(ignored)": IGNORED}
        rows = {name: {split: float(own[number]) for split, own in shares.items()} for name, number in numbers.items()}
        return score_table(rows, list(splits), "share of the pixels")

    def drawn(self, sample: Pair, item: Any) -> tuple[np.ndarray, str | None]:
        return drawing.overlay(drawing.fitted(item[0].numpy(), 256), item[1].numpy(), [*self.colours().values()]), None

    def colours(self) -> dict[str, Colour]:
        return pictures.class_colours(self.facts)

    def build_model(self, *, pretrained: bool) -> nn.Module:
        return Segmenter(self.settings, len(self.facts["classes"]), self.facts["bands"], pretrained=pretrained)

    def scoring(self) -> dict[str, Any]:
        return {
            "objective": Objective(self._class_weights(), self.settings),
            "metrics": segment_metrics(self.facts["classes"], self.facts["mean_without"]),
        }

    def callbacks(self, val: Wholes, loader: MakeLoader) -> list[Any]:
        comparison = pictures.Comparison(val, self.colours(), self.settings)
        return [Pictures(loader(comparison.images), comparison.forward, comparison.draw)]

    def trivial_baseline(self, dataset: Wholes) -> tuple[str, dict[str, float]]:
        classes, commonest = self.facts["classes"], int(np.argmax(self.facts["shares"]))
        confusion = torch.zeros(len(classes), len(classes), dtype=torch.int64)
        confusion[:, commonest] = torch.from_numpy(self._pixels(dataset.samples)[: len(classes)])
        scores = segment_metrics(classes, self.facts["mean_without"])
        return f"always {classes[commonest]}", {name: scores[name](confusion, None) for name in self.HEADLINE}

    def export_spec(self) -> ExportSpec:
        settings = self.settings
        preprocessing = {
            "steps": "Turn the image upright by its EXIF. Resize it by scale, or further if its longer side would be "
            "over max_side. Mirror its right and bottom edges out to the next multiple.",
            "scale": self.facts["scale"],
            "max_side": settings.max_side,
            "multiple": MULTIPLE,
            **depth_of_bands(self.facts),
        }
        return ExportSpec(
            partial(windows.batch_logits, flip_test=settings.flip_test),
            pixels("height", "width", self.facts["bands"]),
            {"logits": "(batch, classes, height, width). A pixel's class is that of its highest."},
            {"classes": self.facts["classes"]},
            preprocessing,
            dict.fromkeys(("height", "width"), settings.image_size),
            MULTIPLE,
        )

    def unlabelled(self, inputs: Sequence[Path]) -> prediction.Unlabelled:
        samples: Any = prediction.to_predict(list(map(str, inputs)), self.report)
        images = prediction.Unlabelled(self.usable(samples), self._files())
        return images

    def prediction_forward(self, dataset: prediction.Unlabelled) -> Forward:
        return lambda model, batch: torch.from_numpy(dataset.classes(model, batch, self.settings))[None]

    def prediction_writer(self, out: Path) -> MaskWriter:
        return MaskWriter(self, out)

    def _choose_scale(self, train: Sequence[Pair], survey: Survey) -> None:
        """A model sees more at once, and sooner, of smaller images. But thin classes must survive, and a crop fit."""
        sizes = [size for size in try_each(upright_size, [pair.image for pair in train]) if isinstance(size, tuple)]
        filling = self.settings.image_size / statistics.median(map(min, sizes)) if sizes else 1
        thickness = survey.thickness(Legend.stored(self.facts), {pair.mask for pair in train})
        scale = min(max(min(_THICK_ENOUGH / thickness, 1), filling), 4)
        if not 0.8 < scale < 1.25:
            self.facts["scale"] = float(f"{scale:.2g}")
            self.say(f"Images are resized by {self.facts['scale']} for the model; scale=1 would keep their size.")

    def _files(self) -> Files:
        return Files(self.cache, self.facts, self.settings)

    def _pixels(self, pairs: Sequence[Pair]) -> np.ndarray:
        files = self._files()
        return np.array([Image.fromarray(files.classes(pair)).histogram() for pair in pairs], np.int64).sum(0)

    def _class_weights(self) -> list[float]:
        given, classes = self.settings.class_weights, self.facts["classes"]
        if given == "balanced":
            return [1 / math.log(1.12 + share) for share in self.facts["shares"]]
        if isinstance(given, list):
            if len(given) != len(classes):
                raise SettingError(
                    f"class_weights has {len(given)} numbers for {len(classes)} classes: {few(classes)}."
                )
            return given
        by_name = given if isinstance(given, dict) else {}
        weights = {class_named(name, classes, "class_weights"): weight for name, weight in by_name.items()}
        return [weights.get(name, 1.0) for name in classes]
