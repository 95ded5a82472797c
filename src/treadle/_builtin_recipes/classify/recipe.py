"""The `classify` recipe: image classification, from reading the data to export and prediction."""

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
from treadle.recipes import Classifying, ClassTask, DataToScore, ExportSpec, MakeLoader, Pictures
from treadle.recipes.files import images_to_predict, natural_order
from treadle.recipes.outputs import brief_list, evenly_spaced_indices, score_table
from treadle.vision import ImageRecipe, learn_bands
from treadle.vision.drawing import contact_sheet
from treadle.vision.networks import takes_only_squares

from .dataset import Images, centre_crop_area, choose_input_size, decoded_side, decoded_size, input_size
from .explainer import ClassifyExplainer
from .facts import ClassifyFacts
from .listing import LabelledImage, list_digits, list_samples
from .network import Classifier, LinearProbe
from .outputs import NO_LABEL, LabelWriter, captions_of
from .settings import ClassifySettings, is_digits
from .targets import UNKNOWN_LABEL, SigmoidObjective
from .video import ClassifyVideo

_MAX_CLASSES_IN_CONFUSION_MATRIX = 100
_MAX_CLASSES_TO_RANK = 100
"""A ranking metric holds every output of an epoch, also in checkpoints."""
_NUM_PREVIEWS = 12
_PREVIEW_COLUMNS = 6


class Classify(ImageRecipe[ClassifySettings, LabelledImage], Classifying):
    """Gives each image one class, or any number of labels.

    `ImageRecipe` checks, splits and caches the files, and calls these methods. `Classifying` calibrates and decides.
    """

    Settings = ClassifySettings
    Explainer = ClassifyExplainer
    VideoPredictor = ClassifyVideo
    facts: ClassifyFacts

    # Reading the data

    def list_samples(self, data: str) -> list[LabelledImage]:
        """Return the images and their labels, without opening them."""
        if is_digits(data):
            if self.settings.multilabel:
                raise SettingError("Each of the digits has one label, so leave multilabel out.")
            return list_digits()
        settings = self.settings
        known = self.facts.get("classes", ())
        notes: list[str] = []
        samples = list_samples(
            Path(data),
            notes,
            spelling=settings.spelling,
            group=settings.group,
            basic_tables=settings.tables == "basic",
            multilabel=self._is_multilabel if known else settings.multilabel,
            separator=settings.label_separator,
            columns=settings.label_columns,
            known=known,
        )
        for note in notes:
            self.say(note)
        return samples

    def learn_file_format(self, listed: Sequence[LabelledImage], data: str) -> None:
        """Learn the images' bands (their channels) and the size of the model's input."""
        settings = self.settings
        train = [sample for sample in listed if sample.split in (None, "train")]
        if settings.folds:  # a class that only the held-out fold has keeps its output
            labels = {label for sample in train for label in sample.all_labels}
            self.facts["classes"] = sorted(labels, key=natural_order)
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
        counts = Counter(label for sample in train for label in sample.all_labels)
        if len(counts) < 2:
            raise DataError(f"{data} needs training images of two classes or more, and has {list(counts) or 'none'}.")
        classes = self.facts.get("classes") or sorted(counts, key=natural_order)
        self.facts["classes"] = classes
        self.facts["shares"] = [counts[name] / len(train) for name in classes]
        self.facts["commonest"] = max(classes, key=lambda name: counts[name])
        if train[0].labels is not None:
            self.facts["multilabel"] = True

    def make_dataset(self, samples: Sequence[LabelledImage], *, augment: bool) -> Images:
        """Return one split's data set. Raise a `DataError` for a class that no training image has."""
        dataset = Images(samples, self.facts, self.cache, self.settings, augment=augment)
        if isinstance(dataset.labels, list) and UNKNOWN_LABEL in dataset.labels:
            sample = samples[dataset.labels.index(UNKNOWN_LABEL)]
            raise DataError(
                f"{sample.image} is labelled {sample.label!r}, which is no class of the training images: "
                f"{', '.join(self.facts['classes'][:20])}."
            )
        return dataset

    def validate_datasets(self, datasets: Mapping[str, Images], data: str) -> None:
        """Refuse a split without labels, and a positive class or a threshold that does not fit the classes."""
        for split, dataset in datasets.items():
            self._check_labels(dataset, f"The {split} split of {data}")
        self.decision_rule()

    def read_to_score(self, data: Path, split: str | None) -> DataToScore:
        to_score = super().read_to_score(data, split)
        self._check_labels(to_score.dataset, f"The {to_score.split} split of {data}")
        return to_score

    def _check_labels(self, dataset: Images, subject: str) -> None:
        """Among several labels, one that no training image has cannot be scored. The others still can."""
        labels = {label for sample in dataset.samples for label in sample.all_labels}
        classes = self.facts["classes"]
        if labels.isdisjoint(classes):
            raise DataError(f"{subject} has none of the labels {brief_list(classes)}. Is it yet to be labelled?")
        if unknown := sorted(labels.difference(classes), key=natural_order):
            self.add_finding(f"These labels are on no training image, and are not scored: {brief_list(unknown)}.")

    @property
    def _is_multilabel(self) -> bool:
        return self.facts.get("multilabel", False)

    # Describing the data

    def describe_facts(self) -> str:
        """Return the classes and the bands in a few words."""
        classes = self.facts["classes"]
        noun = "labels" if self._is_multilabel else "classes"
        return f"{len(classes)} {noun} ({brief_list(classes)}){self.describe_bands()}"

    def balance_table(self, splits: Mapping[str, Sequence[LabelledImage]]) -> str:
        """Return a table of each class's number of images in each split."""
        counts = {}
        for split, samples in splits.items():
            counts[split] = Counter(label for sample in samples for label in sample.all_labels or [NO_LABEL])
        rows = {}
        for name in [*self.facts["classes"], *([NO_LABEL] if self._is_multilabel else [])]:
            rows[name] = {split: counts[split][name] for split in splits}
        return score_table(rows, list(splits), "images")

    def draw_sample(self, sample: LabelledImage, item: tuple[Tensor, object]) -> tuple[np.ndarray, str | None]:
        """Return a data set's item as a picture, and its caption."""
        image, _ = item
        return image.numpy(), sample.label or NO_LABEL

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

    def class_task(self) -> ClassTask:
        return ClassTask(self.facts["classes"], self.facts.get("shares"), multilabel=self._is_multilabel)

    def headline(self) -> Sequence[str]:
        """The first needs no threshold where one matters: accuracy would favour weights that ignore a rare class."""
        if self._is_multilabel:
            return "auprc", "auroc", "f1"
        if self._ranks_rare_classes():
            return "auroc", "auprc", "accuracy", "f1"
        return ("f1", "accuracy") if self.class_task().has_rare_classes() else ("accuracy", "f1")

    def _ranks_rare_classes(self) -> bool:
        return self.class_task().has_rare_classes() and len(self.facts["classes"]) <= _MAX_CLASSES_TO_RANK

    def scoring(self) -> dict[str, Any]:
        """Return the Trainer's loss and metrics."""
        classes = self.facts["classes"]
        counted: dict[str, metrics.Metric] = {
            "f1": metrics.F1(classes, multilabel=self._is_multilabel),
            "precision": metrics.Precision(classes, multilabel=self._is_multilabel),
            "recall": metrics.Recall(classes, multilabel=self._is_multilabel),
        }
        if self._is_multilabel:
            ranked = {"auprc": metrics.AveragePrecision(classes), "auroc": metrics.AUROC(classes)}
            objective = SigmoidObjective(self.facts["shares"], self.settings.label_smoothing)
            return {"objective": objective, "metrics": {**ranked, **counted}}

        named_metrics = {"accuracy": metrics.Accuracy(), **counted}
        if self._ranks_rare_classes():
            named_metrics["auroc"] = metrics.AUROC()
        if len(classes) <= _MAX_CLASSES_IN_CONFUSION_MATRIX:
            named_metrics["confusion"] = metrics.ConfusionMatrix(classes)
        return {"loss": nn.CrossEntropyLoss(label_smoothing=self.settings.label_smoothing), "metrics": named_metrics}

    def callbacks(self, val: Images, make_loader: MakeLoader) -> list[Callback]:
        """Return a callback that draws a few validation images with their predictions."""
        samples = [val.samples[index] for index in evenly_spaced_indices(len(val), _NUM_PREVIEWS)]
        previews = self.make_dataset(samples, augment=False)

        def draw(probabilities: Tensor) -> dict[str, Image.Image]:
            captions = captions_of(self.decision_rule(), probabilities, [sample.label for sample in samples])
            images = [previews[index][0].numpy() for index in range(len(previews))]
            return {"predictions": contact_sheet(images, captions, columns=min(len(images), _PREVIEW_COLUMNS))}

        return [Pictures(make_loader(previews), self.prediction_forward(previews), draw)]

    def trivial_baseline(self, dataset: Images) -> tuple[str, dict[str, float]]:
        """Return the name and the scores of giving every image the training images' shares as its probabilities."""
        classes = self.facts["classes"]
        commonest = self.facts["commonest"]
        shares = self.facts.get("shares", [float(name == commonest) for name in classes])
        probabilities = torch.tensor(shares).expand(len(dataset), -1)
        scores = self.baseline_scores(probabilities, torch.as_tensor(dataset.labels), use_rule=False)
        return "the labels' shares" if self._is_multilabel else f"always {commonest}", scores

    # Export and prediction

    def export_spec(self) -> ExportSpec:
        """Describe the exported model: uint8 images in, and the classes' probabilities out."""
        spec = self.image_export_spec(
            lambda model, images: model(images),
            size=input_size(self.facts, self.settings),
            outputs={"logits": "(batch, classes)."},
            metadata={},
            preprocessing=self._describe_resizing(),
        )
        return self.with_decisions(spec)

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

    def prediction_writer(self, out: Path) -> LabelWriter:
        return LabelWriter(self, out)


def _list_unlabelled(source: str) -> list[LabelledImage]:
    if is_digits(source):
        return [sample for sample in list_digits() if sample.split == "test"]
    return [LabelledImage(str(file), file, label="") for file in images_to_predict(source)]
