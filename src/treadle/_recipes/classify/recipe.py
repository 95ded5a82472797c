"""The `classify` recipe."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

from treadle import metrics
from treadle._logging.terminal import score_table
from treadle._recipes.classify.dataset import Images, centre_area, choose_size, decoded_side, decoded_size, input_size
from treadle._recipes.classify.listing import Labelled, list_digits, list_samples
from treadle._recipes.classify.network import Classifier, takes_only_squares
from treadle._recipes.classify.outputs import LabelWriter
from treadle._recipes.classify.settings import ClassifySettings, is_digits
from treadle._recipes.core.export_spec import ExportSpec, depth_of_bands, pixels
from treadle._recipes.core.mixins import Forward, MakeLoader
from treadle._recipes.core.previews import Pictures, spread
from treadle._recipes.core.wording import few
from treadle._recipes.image.recipe import ImageRecipe
from treadle._recipes.image.samples import bands_in_words, images_to_predict, usual_aspect
from treadle._vision.bands import learn_bands, visible
from treadle._vision.files import natural_order
from treadle._vision.sheet import contact_sheet
from treadle.errors import DataError, SettingError

_MOST_IN_A_MATRIX = 100


class Classify(ImageRecipe[ClassifySettings, Labelled]):
    Settings = ClassifySettings
    HEADLINE = ("accuracy", "f1")

    def listing(self, data: str) -> list[Labelled]:
        if is_digits(data):
            return list_digits()
        notes: list[str] = []
        known = self.facts.get("classes", ())
        settings = self.settings
        samples = list_samples(
            Path(data),
            notes,
            known=known,
            spelling=settings.spelling,
            group=settings.group,
            basic_tables=settings.tables == "basic",
        )
        for note in notes:
            self.say(note)
        return samples

    def prepare(self, listed: Sequence[Labelled], data: str) -> None:
        settings = self.settings
        files = [s.image for s in listed if s.split in (None, "train") and isinstance(s.image, Path)]
        if settings.reader == "bands" and files:
            self.facts |= learn_bands(files)
        if settings.framing == "whole":
            is_square = takes_only_squares(settings.model)
            if is_square and settings.aspect not in (None, 1):
                raise SettingError(f"model={settings.model} takes only squares, so it does not go with aspect.")
            usual = 1 if is_square else usual_aspect(files)
            self.facts["size"] = choose_size(settings.image_size, usual, settings.aspect)

    def open(self, sample: Labelled) -> np.ndarray:
        return Images([sample], self.facts, self.cache, self.settings, augment=False).image(0)

    def learn(self, train: Sequence[Labelled], data: str) -> None:
        counts = Counter(sample.label for sample in train)
        if len(counts) < 2:
            raise DataError(f"{data} needs training images of two classes or more, and has {list(counts) or 'none'}.")
        classes = sorted(counts, key=natural_order)
        self.facts |= {"classes": classes, "commonest": max(classes, key=counts.__getitem__)}

    def found(self) -> str:
        return f"{len(self.facts['classes'])} classes ({few(self.facts['classes'])}){bands_in_words(self.facts)}"

    def dataset(self, samples: Sequence[Labelled], *, augment: bool) -> Images:
        images = Images(samples, self.facts, self.cache, self.settings, augment=augment)
        if -1 in images.labels:
            stray = samples[images.labels.index(-1)]
            raise DataError(
                f"{stray.image} is labelled {stray.label!r}, which is no class of the training images: "
                f"{', '.join(self.facts['classes'][:20])}."
            )
        return images

    def balance(self, splits: Mapping[str, Sequence[Labelled]]) -> str:
        counts = {split: Counter(sample.label for sample in own) for split, own in splits.items()}
        rows = {name: {split: own[name] for split, own in counts.items()} for name in self.facts["classes"]}
        return score_table(rows, list(splits), "images")

    def drawn(self, sample: Labelled, item: Any) -> tuple[np.ndarray, str | None]:
        return visible(item[0].numpy()), sample.label

    def build_model(self, *, pretrained: bool) -> nn.Module:
        classes, bands = len(self.facts["classes"]), self.facts.get("bands", 3)
        side = min(input_size(self.facts, self.settings))
        return Classifier(self.settings.model, classes, side, bands, pretrained=pretrained)

    def scoring(self) -> dict[str, Any]:
        by_class: dict[str, Any] = {"f1": metrics.F1, "precision": metrics.Precision, "recall": metrics.Recall}
        if len(self.facts["classes"]) <= _MOST_IN_A_MATRIX:
            by_class["confusion"] = metrics.ConfusionMatrix
        return {
            "loss": nn.CrossEntropyLoss(label_smoothing=self.settings.label_smoothing),
            "metrics": {"accuracy": metrics.Accuracy()}
            | {n: kind(self.facts["classes"]) for n, kind in by_class.items()},
        }

    def callbacks(self, val: Images, loader: MakeLoader) -> list[Any]:
        images = self.dataset([val.samples[index] for index in spread(len(val), 12)], augment=False)
        classes = self.facts["classes"]

        def draw(probabilities: torch.Tensor) -> dict[str, Image.Image]:
            captions = [
                f"{own.max():.0%} {classes[own.argmax()]}" + f", but is {classes[label]}" * (int(own.argmax()) != label)
                for own, label in zip(probabilities, images.labels, strict=True)
            ]
            cells = [visible(images[index][0].numpy()) for index in range(len(images))]
            return {"predictions": contact_sheet(cells, captions, columns=min(len(cells), 6))}

        return [Pictures(loader(images), lambda model, batch: _probabilities(model, batch[0]), draw)]

    def trivial_baseline(self, dataset: Images) -> tuple[str, dict[str, float]]:
        classes, labels = self.facts["classes"], torch.tensor(dataset.labels)
        guess = torch.full_like(labels, classes.index(self.facts["commonest"]))
        scores = {"accuracy": metrics.Accuracy()(guess, labels), "f1": metrics.F1(classes)(guess, labels)}
        return f"always {self.facts['commonest']}", scores

    def export_spec(self) -> ExportSpec:
        width, height = input_size(self.facts, self.settings)
        inputs = pixels(height, width, self.facts.get("bands", 3))
        outputs = {"probabilities": "(batch, classes), in the order of classes."}
        preprocessing = self._framing() | depth_of_bands(self.facts)
        return ExportSpec(_probabilities, inputs, outputs, {"classes": self.facts["classes"]}, preprocessing)

    def _framing(self) -> dict[str, Any]:
        if self.settings.framing == "whole":
            return {
                "steps": "Turn the image upright by its EXIF. Shrink its width and its height, each by itself, to at "
                "most those of largest, with antialiasing. Resize all of it to size (width, height), bilinearly.",
                "largest": list(decoded_size(self.facts, self.settings)),
                "size": list(input_size(self.facts, self.settings)),
            }
        return {
            "steps": "Turn the image upright by its EXIF. If its shorter side is over shorter_side, shrink it to that. "
            "Resize the middle square, whose side is crop_share of the shorter side, to size.",
            "shorter_side": decoded_side(self.settings),
            "crop_share": centre_area(self.settings) ** 0.5,
            "size": self.settings.image_size,
        }

    def unlabelled(self, inputs: Sequence[Path]) -> Images:
        samples = self.usable([sample for source in map(str, inputs) for sample in _unlabelled(source)])
        images = Images(samples, self.facts, self.cache, self.settings, augment=False)
        return images

    def prediction_forward(self, dataset: Images) -> Forward:
        return lambda model, batch: _probabilities(model, batch[0])

    def prediction_writer(self, out: Path) -> LabelWriter:
        return LabelWriter(self, out)


def _probabilities(model: nn.Module, images: torch.Tensor) -> torch.Tensor:
    return model(images).float().softmax(1)


def _unlabelled(source: str) -> list[Labelled]:
    if is_digits(source):
        return [sample for sample in list_digits() if sample.split == "test"]
    return [Labelled(str(file), file, "") for file in images_to_predict(source)]
