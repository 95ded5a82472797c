"""The `classify` job."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader

import treadle
from treadle import metrics
from treadle._recipes.classify.dataset import Images, fingerprint, with_validation
from treadle._recipes.classify.listing import Sample, list_digits, list_samples
from treadle._recipes.classify.network import Classifier
from treadle._recipes.classify.settings import ClassifySettings, is_digits
from treadle._recipes.job import Job
from treadle._run.files import replacing, writing
from treadle._run.text import csv_lines
from treadle._vision.cache import ImageCache
from treadle._vision.files import images_under, natural_order
from treadle._vision.sheet import contact_sheet
from treadle.errors import DataError, SettingError

_SHOWN, _PICTURED = 10, 48


class Classify(Job[ClassifySettings]):
    HEADLINE = ("accuracy", "f1")

    def read(self, data: str, *, check: bool) -> dict[str, Any]:
        listed = self._list(data)
        if check:
            bad = self._unreadable(listed)
            self.facts["skipped"] = [sample.name for sample in listed if sample in bad]
        samples = self._split(listed)
        counts = Counter(sample.label for sample in samples if sample.split == "train")
        if len(counts) < 2:
            raise DataError(f"{data} needs training images of two classes or more, and has {list(counts) or 'none'}.")
        classes = sorted(counts, key=natural_order)
        self.facts |= {
            "classes": classes,
            "commonest": max(classes, key=counts.__getitem__),
            "data": fingerprint(listed),
        }
        splits = {name: [sample for sample in samples if sample.split == name] for name in ("train", "val", "test")}
        sets = {name: self._images(own, augment=name == "train") for name, own in splits.items() if own}
        held_out = "" if any(sample.split == "val" for sample in listed) else " (held out from train)"
        sizes = ", ".join(f"{len(own):,} {name}{held_out if name == 'val' else ''}" for name, own in sets.items())
        names = ", ".join(classes[:12]) + (", ..." if classes[12:] else "")
        skipped = f" {len(self.facts['skipped'])} unreadable, skipped." if self.facts["skipped"] else ""
        self.say(f"Found {len(classes)} classes ({names}). Images: {sizes}.{skipped}")
        return sets

    def read_to_score(self, data: str, split: str | None) -> tuple[str, Any]:
        samples = self._list(data)
        if fingerprint(samples) == self.facts["data"]:  # the run's own data, split as it was
            samples = self._split(samples)
        present = [name for name in ("test", "val", "train") if any(sample.split == name for sample in samples)]
        if present and split not in (None, *present):
            raise SettingError(f"{data} has no {split} split. It has {', '.join(present)}.")
        if present:
            split = split or present[0]
            samples = [sample for sample in samples if sample.split == split]
        elif split not in (None, "test"):
            raise SettingError(
                f"{data} is not the run's data and has no {split} split. Leave --split out to score it all."
            )
        return split or "all", self._images(self._readable(samples), augment=False)

    def model(self, *, pretrained: bool) -> nn.Module:
        return Classifier(
            self.settings.model, len(self.facts["classes"]), self.settings.image_size, pretrained=pretrained
        )

    def head(self, model: nn.Module) -> nn.Module:
        assert isinstance(model, Classifier)
        return model.head()

    def load_initial(self, trainer: treadle.Trainer, source: Path) -> None:
        assert isinstance(trainer.model, Classifier)
        try:
            super().load_initial(trainer, source)
        except SettingError:  # not a run's weights, but the bare network's, as timm publishes them
            super().load_initial(treadle.Trainer(trainer.model.network, device=trainer.device), source)

    def scoring(self) -> dict[str, Any]:
        by_class = {"f1": metrics.F1, "precision": metrics.Precision, "recall": metrics.Recall}
        return {
            "loss": nn.CrossEntropyLoss(label_smoothing=self.settings.label_smoothing),
            "metrics": {"accuracy": metrics.Accuracy()}
            | {n: kind(self.facts["classes"]) for n, kind in by_class.items()},
        }

    def trivial(self, dataset: Images) -> tuple[str, dict[str, float]]:
        classes, labels = self.facts["classes"], torch.tensor(dataset.labels)
        guess = torch.full_like(labels, classes.index(self.facts["commonest"]))
        scores = {"accuracy": metrics.Accuracy()(guess, labels), "f1": metrics.F1(classes)(guess, labels)}
        return f"always {self.facts['commonest']}", scores

    def predict(
        self, trainer: treadle.Trainer, loader: Callable[[Any], DataLoader], inputs: Sequence[str], out: Path
    ) -> None:
        table = out if out.suffix and not out.is_dir() else out / "predictions.csv"
        if table.suffix.lower() != ".csv":
            raise SettingError(f"--out {out} must be a .csv file or a folder.")
        sheet, classes = table.with_name(f"{table.stem}-sheet.jpg"), self.facts["classes"]
        samples = [sample for source in inputs for sample in _unlabelled(source, sheet)]
        images = Images(self._readable(samples), classes, self._cache, self.settings, augment=False)
        probabilities = trainer.predict(loader(images)).softmax(1)
        if not trainer.is_main:
            return
        rows = [
            (sample.name, classes[int(row.argmax())], *(round(p, 6) for p in row.tolist()))
            for sample, row in zip(images.samples, probabilities, strict=True)
        ]
        with writing(table):
            table.parent.mkdir(parents=True, exist_ok=True)
        with replacing(table) as file:
            file.write(csv_lines([("file", "label", *(f"p_{name}" for name in classes)), *rows]))
        pictured = range(len(rows))[:: -(-len(rows) // _PICTURED)]
        captions = [f"{max(rows[index][2:]):.0%} {rows[index][1]}" for index in pictured]
        with replacing(sheet) as file:
            contact_sheet([images.image(index) for index in pictured], captions).save(file, "JPEG", quality=90)
        for name, label, *shares in rows[:_SHOWN]:
            self.say(f"{name}  {label}  {max(shares):.1%}")
        self.say(f"{len(rows):,} prediction(s) in {table}, with pictures in {sheet}")

    @cached_property
    def _cache(self) -> ImageCache:
        return ImageCache(self.settings.image_size * 3 // 2, self.settings.cache_mb)  # a small crop stays sharp

    def _list(self, data: str) -> list[Sample]:
        notes: list[str] = []
        samples = list_digits() if is_digits(data) else list_samples(Path(data), notes)
        for note in notes:
            self.say(note)
        return samples

    def _split(self, listed: Sequence[Sample]) -> list[Sample]:
        """What was skipped at the start stays skipped, even if it has been mended: a resume needs the same samples."""
        skipped = set(self.facts["skipped"])
        kept = [sample for sample in listed if sample.name not in skipped]
        return with_validation(kept, self.settings.val_share, self.settings.seed)

    def _images(self, samples: Sequence[Sample], *, augment: bool) -> Images:
        images = Images(samples, self.facts["classes"], self._cache, self.settings, augment=augment)
        if -1 in images.labels:
            stray = samples[images.labels.index(-1)]
            raise DataError(
                f"{stray.image} is labelled {stray.label!r}, which is no class of the training images: "
                f"{', '.join(self.facts['classes'][:20])}."
            )
        return images

    def _readable(self, samples: Sequence[Sample]) -> list[Sample]:
        bad = self._unreadable(samples)
        if len(bad) == len(set(samples)):
            raise DataError("None of the images can be read.")
        return [sample for sample in samples if sample not in bad]

    def _unreadable(self, samples: Sequence[Sample]) -> set[Sample]:
        problems = self._cache.check(sample.image for sample in samples if isinstance(sample.image, Path))
        listing = "\n".join([*problems.values()][:_SHOWN]) + ("\n..." if len(problems) > _SHOWN else "")
        if problems and not self.settings.skip_bad:
            raise DataError(
                f"{listing}\nMend or remove the {len(problems)} file(s), or pass skip_bad=true to go on without."
            )
        if problems:
            self.say(f"Skipping {len(problems)} unreadable image(s):\n{listing}")
        return {sample for sample in samples if isinstance(sample.image, Path) and sample.image in problems}


def _unlabelled(source: str, own_sheet: Path) -> list[Sample]:
    if is_digits(source):
        return [sample for sample in list_digits() if sample.split == "test"]
    path = Path(source)
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    found = [file for file in images_under(path) if file.resolve() != own_sheet.resolve()] if path.is_dir() else [path]
    if not found:
        raise DataError(f"{path} holds no images.")
    return [Sample(str(file), file, "") for file in found]


JOB = Classify
