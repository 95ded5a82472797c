"""The `reid` recipe: metric learning for re-identification, from reading the data to export and prediction."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from pydantic import JsonValue
from torch import Tensor, nn

from treadle.callbacks import Callback
from treadle.errors import DataError, SettingError
from treadle.recipes import ExportSpec, Forward, MakeLoader, Pictures, Tuning
from treadle.recipes.files import images_to_predict, natural_order
from treadle.recipes.outputs import evenly_spaced_indices, score_table
from treadle.vision import ImageRecipe, learn_bands
from treadle.vision.warp import crop_size

from . import ranking
from .dataset import IDENTITY, Sightings
from .explainer import ReidExplainer
from .facts import ReidFacts
from .folds import ReidFolds
from .listing import list_sightings
from .matches import MAX_DRAWN_MATCHES, best_matches, draw_matches
from .network import Embedder, Objective, TransformerEmbedder
from .outputs import MatchWriter
from .sampler import IdentityBatches
from .settings import ReidSettings
from .sighting import QUERY, Sighting
from .thresholds import Thresholds, choose_thresholds, export_metadata
from .video import ReidVideo

_PREVIEW_QUERIES = 6
_PREVIEW_GALLERY_SIZE = 40
_PREVIEW_IMAGES_PER_IDENTITY = 5


class Reid(ImageRecipe[ReidSettings, Sighting], Tuning, ReidFolds):
    """Learns embeddings by which images of one identity find each other. A sample's `group` is its identity.

    `ImageRecipe` checks, splits and caches the files, and calls these methods.
    """

    Settings = ReidSettings
    Explainer = ReidExplainer
    VideoPredictor = ReidVideo
    facts: ReidFacts
    GROUPS = "identities"
    MIN_GROUPS = 2

    # Reading the data

    def list_samples(self, data: str) -> list[Sighting]:
        """Return the images with their identities, cameras and roles, without opening them."""
        samples = list_sightings(
            Path(data),
            self.say,
            known=self.facts.get("identities", ()),
            spelling=self.settings.spelling,
            report=self.report_files,
            basic_tables=self.settings.tables == "basic",
        )
        train_identities = {sample.group for sample in samples if sample.split in (None, "train")}
        val_identities = {sample.group for sample in samples if sample.split == "val"}
        if train_identities & val_identities:
            self.say("The val split has the training identities, so it joins train, and whole identities are held out.")
            return [replace(sample, split="train") if sample.split == "val" else sample for sample in samples]
        return samples

    def learn_file_format(self, listed: Sequence[Sighting], data: str) -> None:
        """Learn the input's size and the images' bands."""
        files = [sample.image for sample in listed if sample.split in (None, "train")]
        aspect = self.settings.aspect or self.median_aspect(files)
        self.facts["size"] = crop_size(self.settings.image_size, aspect, multiple=16)
        if self.settings.reader == "bands":
            self.facts.update(learn_bands(files))

    def open_image(self, sample: Sighting) -> np.ndarray:
        """Return the sample's decoded image."""
        return self.make_dataset([sample], augment=False).image(0)

    def redundant_copies(self, copies: Sequence[Sighting]) -> list[Sighting]:
        """Return the copies of one picture to leave out of a scored split.

        A query would find its own copy, unless that is on its camera, where no match counts.
        """
        if copies[0].camera and all(copy.camera == copies[0].camera for copy in copies):
            return []
        kept = next((copy for copy in copies if copy.role & QUERY), copies[0])
        others = [copy for copy in copies if copy.name != kept.name]
        return [copy for copy in others if not kept.camera or copy.camera != kept.camera]

    def learn_facts(self, train: Sequence[Sighting], data: str) -> None:
        """Learn the identities from the training split."""
        self.facts["identities"] = sorted({sample.group or "" for sample in train}, key=natural_order)
        if len(self.facts["identities"]) < 2:
            raise DataError(f"{data} needs four identities or more: two to train on, and two to validate.")

    def make_dataset(self, samples: Sequence[Sighting], *, augment: bool) -> Sightings:
        """Return one split's data set. Raise a `DataError` for a training identity that the classifier lacks."""
        if augment:
            unknown = {sample.group for sample in samples} - set(self.facts["identities"])
            if unknown:
                identity = min(map(str, unknown))
                raise DataError(f"The identity {identity} was not in the training images when the run began.")
        return Sightings(samples, self.cache, self.facts, self.settings, augment=augment)

    def validate_datasets(self, datasets: Mapping[str, Sightings], data: str) -> None:
        """Raise if the batches do not suit the losses, or if the validation split cannot be scored."""
        settings = self.settings
        if settings.batch_size % settings.per_identity or settings.batch_size < 2 * settings.per_identity:
            raise SettingError(f"batch_size must be 2 or more times per_identity, which is {settings.per_identity}.")
        if settings.triplet and (settings.micro_batch or settings.halve_on_oom):
            raise SettingError(
                "The triplet loss mines the whole batch, so micro_batch and halve_on_oom need triplet=0."
            )
        if not ranking.count_matchable_queries(datasets["val"].tags):
            raise DataError(f"No validation image of {data} has a match: another of its identity, on another camera.")

    def loader_options(self, dataset: Sightings, options: dict[str, Any]) -> dict[str, Any]:
        """Return the `DataLoader`'s arguments. The training loader, which shuffles, gets a batch sampler."""
        if not options["shuffle"]:
            return options
        identities = dataset.tags[:, IDENTITY].tolist()
        identities_at_start = self.training_groups_at_start()
        if len(identities_at_start) == len(identities):
            identities = identities_at_start  # the order stays, though all of an identity's files have gone bad
        sampler = IdentityBatches(identities, options["batch_size"], self.settings.per_identity)
        return {"batch_sampler": sampler, "num_workers": options["num_workers"]}

    # Describing the data

    def describe_facts(self) -> str:
        """Return the identities and the bands in a few words."""
        return f"{len(self.facts['identities']):,} identities to train on{self.describe_bands()}"

    def balance_table(self, splits: Mapping[str, Sequence[Sighting]]) -> str:
        """Return a table of each split's identities, cameras and queries."""
        rows = {}
        for split, samples in splits.items():
            counts = Counter(str(sample.group) for sample in samples)
            row: dict[str, float] = {
                "identities": len(counts),
                "fewest images": min(counts.values()),
                "most": max(counts.values()),
                "cameras": len({sample.camera for sample in samples} - {None}),
            }
            if split != "train":
                tags = self.make_dataset(samples, augment=False).tags
                row["queries with a match"] = ranking.count_matchable_queries(tags)
            rows[split] = row
        return score_table(rows, list(rows["val"]), "")

    def draw_sample(self, sample: Sighting, item: tuple[Tensor, Tensor]) -> tuple[np.ndarray, str | None]:
        """Return a data set's item as a picture, and its caption."""
        image, _ = item
        caption = str(sample.group)
        if sample.camera:
            caption += f", camera {sample.camera}"
        return image.numpy(), caption

    # Training and scoring

    def build_model(self, *, pretrained: bool) -> nn.Module:
        network = TransformerEmbedder if self.settings.uses_transformer() else Embedder
        return network(self.settings, len(self.facts["identities"]), self.facts.get("bands", 3), pretrained=pretrained)

    def headline(self) -> Sequence[str]:
        return ranking.METRIC_NAMES

    def scoring(self) -> dict[str, Any]:
        """Return the Trainer's objective and metric. Under an empty name, the metric's scores get no prefix."""
        return {"objective": Objective(self.settings), "metrics": {"": ranking.Retrieval(rerank=self.settings.rerank)}}

    def reported_scores(self, scores: dict[str, Any]) -> dict[str, Any]:
        """Keep the retrieval scores and their intervals, and count the queries as the samples."""
        prefixes = (*ranking.METRIC_NAMES, "interval")
        reported = {key: value for key, value in scores.items() if key.partition("_")[0] in prefixes}
        return reported | {"samples": scores["queries"], "images": scores["samples"]}

    def explain_scores(self) -> str:
        explanation = "Only the queries that have a match in the gallery are scored."
        if self.settings.rerank:
            explanation += " They are re-ranked."
        if thresholds := self.thresholds():
            explanation += f" {thresholds.describe()}"
        return explanation

    def callbacks(self, val: Sightings, make_loader: MakeLoader) -> list[Callback]:
        """Return a callback that draws a few validation queries with their matches in a small gallery."""
        identity_of = attrgetter("group")
        samples: list[Sighting] = []
        for _, sightings in groupby(sorted(val.samples, key=identity_of), identity_of):
            samples += islice(sightings, _PREVIEW_IMAGES_PER_IDENTITY)
        previews = self.make_dataset(samples[:_PREVIEW_GALLERY_SIZE], augment=False)

        def draw(embeddings: Tensor) -> dict[str, Image.Image]:
            queries = evenly_spaced_indices(len(previews), _PREVIEW_QUERIES)
            gallery = range(len(previews))
            similarities = ranking.cosine_similarities(embeddings[queries], embeddings)
            matches = best_matches(previews, queries, gallery, similarities, MAX_DRAWN_MATCHES)
            return {"matches": draw_matches(previews, matches)}

        return [Pictures(make_loader(previews), Objective(self.settings).embed, draw)]

    def trivial_baseline(self, dataset: Sightings) -> tuple[str, dict[str, float]]:
        """Return the name and the scores of ranking the gallery at random."""
        random_embeddings = torch.randn(len(dataset), 16, generator=torch.Generator().manual_seed(0))
        return "a random order", ranking.retrieval_scores(random_embeddings, dataset.tags)

    # Export and prediction

    def tune(self, val: Sightings, predictions: Tensor) -> JsonValue:
        """Choose the thresholds for "unknown" on the held-out identities."""
        thresholds = choose_thresholds(predictions, val.tags)
        return thresholds.model_dump() if thresholds else None

    def tuned_for_ensemble(self, choices: Sequence[JsonValue]) -> JsonValue:
        """The ensemble's similarity is the mean of the folds', and so is its threshold."""
        tables = list(filter(None, map(Thresholds.parse, choices)))
        return Thresholds.mean_of(tables).model_dump() if tables else None

    def thresholds(self) -> Thresholds | None:
        """Return the thresholds of the weights in use, if the run has stored any."""
        return Thresholds.parse(self.tuned)

    def export_spec(self) -> ExportSpec:
        width, height = self.facts["size"]
        objective = Objective(self.settings)
        return self.image_export_spec(
            lambda model, images: objective.embed(model, [images]),
            size=(width, height),
            outputs={"embeddings": "(batch, features), of length 1. The product of two is their similarity."},
            metadata=export_metadata(self.thresholds(), self.settings.threshold),
            preprocessing={
                "steps": "Turn the image upright by its EXIF, and resize all of it to size (width, height).",
                "size": [width, height],
            },
        )

    def unlabelled(self, inputs: Sequence[Path]) -> Sightings:
        samples = []
        for source in inputs:
            samples += [Sighting(str(file), file, role=QUERY) for file in images_to_predict(str(source))]
        return self.make_dataset(self.usable_samples(samples), augment=False)

    def prediction_forward(self, dataset: Sightings) -> Forward:
        return Objective(self.settings).embed

    def prediction_writer(self, out: Path) -> MatchWriter:
        return MatchWriter(self, out)
