"""The `classify` recipe: image classification with cross-entropy, from reading the data to export and prediction."""

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from treadle import metrics
from treadle.callbacks import Callback
from treadle.errors import DataError, SettingError
from treadle.recipes import ExportSpec, Forward, MakeLoader, Pictures
from treadle.recipes.files import images_to_predict, natural_order
from treadle.recipes.outputs import brief_list, evenly_spaced_indices, score_table
from treadle.vision import ImageRecipe, learn_bands
from treadle.vision.drawing import contact_sheet
from treadle.vision.networks import takes_only_squares

from .dataset import UNKNOWN_LABEL, Images, centre_crop_area, choose_input_size, decoded_side, decoded_size, input_size
from .facts import ClassifyFacts
from .listing import LabelledImage, list_digits, list_samples
from .network import Classifier, LinearProbe
from .outputs import LabelWriter
from .settings import ClassifySettings, is_digits

_MAX_CLASSES_IN_CONFUSION_MATRIX = 100
_NUM_PREVIEWS = 12
_PREVIEW_COLUMNS = 6


class Classify(ImageRecipe[ClassifySettings, LabelledImage]):
    """Gives each image one class. `ImageRecipe` checks, splits and caches the files, and calls these methods."""

    Settings = ClassifySettings
    facts: ClassifyFacts
    HEADLINE = ("accuracy", "f1")

    # Reading the data

    def list_samples(self, data: str) -> list[LabelledImage]:
        """Return the images and their labels, without opening them."""
        if is_digits(data):
            return list_digits()
        notes: list[str] = []
        samples = list_samples(
            Path(data),
            notes,
            known=self.facts.get("classes", ()),
            spelling=self.settings.spelling,
            group=self.settings.group,
            basic_tables=self.settings.tables == "basic",
        )
        for note in notes:
            self.say(note)
        return samples

    def learn_file_format(self, listed: Sequence[LabelledImage], data: str) -> None:
        """Learn the images' bands (their channels) and the size of the model's input."""
        settings = self.settings
        train = [sample for sample in listed if sample.split in (None, "train")]
        files = [sample.image for sample in train if isinstance(sample.image, Path)]
        if settings.reader == "bands" and files:
            self.facts.update(learn_bands(files))
        if settings.framing == "whole":
            needs_square = not settings.uses_transformer() and takes_only_squares(settings.model)
            if needs_square and settings.aspect not in (None, 1):
                raise SettingError(f"model={settings.model} takes only squares, so it does not go with aspect.")
            data_aspect = 1 if needs_square else self.median_aspect(files)
            self.facts["size"] = choose_input_size(settings.image_size, data_aspect, settings.aspect)

    def open_image(self, sample: LabelledImage) -> np.ndarray:
        """Return the sample's decoded image."""
        dataset = Images([sample], self.facts, self.cache, self.settings, augment=False)
        return dataset.image(0)

    def learn_facts(self, train: Sequence[LabelledImage], data: str) -> None:
        """Learn the classes from the training split."""
        counts = Counter(sample.label for sample in train)
        if len(counts) < 2:
            raise DataError(f"{data} needs training images of two classes or more, and has {list(counts) or 'none'}.")
        classes = sorted(counts, key=natural_order)
        self.facts["classes"] = classes
        self.facts["commonest"] = max(classes, key=lambda name: counts[name])

    def make_dataset(self, samples: Sequence[LabelledImage], *, augment: bool) -> Images:
        """Return one split's data set. Raise a `DataError` for a label that no training image has."""
        dataset = Images(samples, self.facts, self.cache, self.settings, augment=augment)
        if UNKNOWN_LABEL in dataset.labels:
            sample = samples[dataset.labels.index(UNKNOWN_LABEL)]
            raise DataError(
                f"{sample.image} is labelled {sample.label!r}, which is no class of the training images: "
                f"{', '.join(self.facts['classes'][:20])}."
            )
        return dataset

    # Describing the data

    def describe_facts(self) -> str:
        """Return the classes and the bands in a few words."""
        classes = self.facts["classes"]
        return f"{len(classes)} classes ({brief_list(classes)}){self.describe_bands()}"

    def balance_table(self, splits: Mapping[str, Sequence[LabelledImage]]) -> str:
        """Return a table of each class's number of images in each split."""
        counts = {split: Counter(sample.label for sample in samples) for split, samples in splits.items()}
        rows = {}
        for name in self.facts["classes"]:
            rows[name] = {split: counts[split][name] for split in splits}
        return score_table(rows, list(splits), "images")

    def draw_sample(self, sample: LabelledImage, item: tuple[Tensor, int]) -> tuple[np.ndarray, str | None]:
        """Return a data set's item as a picture, and its caption."""
        image, _ = item
        return image.numpy(), sample.label

    # Training and scoring

    def build_model(self, *, pretrained: bool) -> nn.Module:
        """Return the classifier, with one output for each class."""
        if self.settings.uses_transformer():
            return LinearProbe(
                self.settings, len(self.facts["classes"]), self.facts.get("bands", 3), pretrained=pretrained
            )
        return Classifier(
            self.settings.model,
            num_classes=len(self.facts["classes"]),
            image_size=min(input_size(self.facts, self.settings)),
            bands=self.facts.get("bands", 3),
            pretrained=pretrained,
        )

    def scoring(self) -> dict[str, Any]:
        """Return the Trainer's loss and metrics."""
        classes = self.facts["classes"]
        named_metrics: dict[str, metrics.Metric] = {
            "accuracy": metrics.Accuracy(),
            "f1": metrics.F1(classes),
            "precision": metrics.Precision(classes),
            "recall": metrics.Recall(classes),
        }
        if len(classes) <= _MAX_CLASSES_IN_CONFUSION_MATRIX:
            named_metrics["confusion"] = metrics.ConfusionMatrix(classes)
        return {"loss": nn.CrossEntropyLoss(label_smoothing=self.settings.label_smoothing), "metrics": named_metrics}

    def callbacks(self, val: Images, make_loader: MakeLoader) -> list[Callback]:
        """Return a callback that draws a few validation images with their predictions."""
        samples = [val.samples[index] for index in evenly_spaced_indices(len(val), _NUM_PREVIEWS)]
        previews = self.make_dataset(samples, augment=False)

        def draw(probabilities: Tensor) -> dict[str, Image.Image]:
            captions = [self._caption(row, label) for row, label in zip(probabilities, previews.labels, strict=True)]
            images = [previews[index][0].numpy() for index in range(len(previews))]
            return {"predictions": contact_sheet(images, captions, columns=min(len(images), _PREVIEW_COLUMNS))}

        return [Pictures(make_loader(previews), _predict_batch, draw)]

    def _caption(self, probabilities: Tensor, label: int) -> str:
        classes = self.facts["classes"]
        predicted = int(probabilities.argmax())
        caption = f"{probabilities.max():.0%} {classes[predicted]}"
        if predicted != label:
            caption += f", but is {classes[label]}"
        return caption

    def trivial_baseline(self, dataset: Images) -> tuple[str, dict[str, float]]:
        """Return the name and the scores of always predicting the commonest training class."""
        classes = self.facts["classes"]
        commonest = self.facts["commonest"]
        labels = torch.tensor(dataset.labels)
        predictions = torch.full_like(labels, classes.index(commonest))
        scores = {"accuracy": metrics.Accuracy()(predictions, labels), "f1": metrics.F1(classes)(predictions, labels)}
        return f"always {commonest}", scores

    # Export and prediction

    def export_spec(self) -> ExportSpec:
        """Describe the exported model: uint8 images in, and the classes' probabilities out."""
        return self.image_export_spec(
            _probabilities,
            size=input_size(self.facts, self.settings),
            outputs={"probabilities": "(batch, classes), in the order of classes."},
            metadata={"classes": self.facts["classes"]},
            preprocessing=self._describe_resizing(),
        )

    def _describe_resizing(self) -> dict[str, object]:
        """Return how a program that uses the exported model must crop and resize its images."""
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
            "crop_share": centre_crop_area(self.settings) ** 0.5,
            "size": self.settings.image_size,
        }

    def unlabelled(self, inputs: Sequence[Path]) -> Images:
        """Return the data set of the images to predict."""
        samples = []
        for source in inputs:
            samples += _list_unlabelled(str(source))
        samples = self.usable_samples(samples)
        return Images(samples, self.facts, self.cache, self.settings, augment=False)

    def prediction_forward(self, dataset: Images) -> Forward:
        return _predict_batch

    def prediction_writer(self, out: Path) -> LabelWriter:
        return LabelWriter(self, out)


def _probabilities(model: nn.Module, images: Tensor) -> Tensor:
    return model(images).float().softmax(1)


def _predict_batch(model: nn.Module, batch: Sequence[Tensor]) -> Tensor:
    return _probabilities(model, batch[0])


def _list_unlabelled(source: str) -> list[LabelledImage]:
    if is_digits(source):
        return [sample for sample in list_digits() if sample.split == "test"]
    return [LabelledImage(str(file), file, label="") for file in images_to_predict(source)]
