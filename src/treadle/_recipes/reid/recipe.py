"""The `reid` recipe."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby, islice
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from treadle._logging.terminal import score_table
from treadle._recipes.core.export_spec import ExportSpec, depth_of_bands, pixels
from treadle._recipes.core.mixins import Forward, MakeLoader
from treadle._recipes.core.previews import Pictures, spread
from treadle._recipes.image.manifest import Manifest
from treadle._recipes.image.recipe import ImageRecipe, crop_size
from treadle._recipes.image.samples import bands_in_words, images_to_predict, usual_aspect
from treadle._recipes.reid import matches, ranking
from treadle._recipes.reid.dataset import IdentityBatches, Sightings
from treadle._recipes.reid.listing import QUERY, Sighting, list_sightings
from treadle._recipes.reid.network import Embedder, Objective
from treadle._recipes.reid.outputs import MatchWriter
from treadle._recipes.reid.settings import ReidSettings
from treadle._vision.bands import learn_bands, visible
from treadle._vision.files import natural_order
from treadle.errors import DataError, SettingError

_PICTURED_GALLERY, _PICTURED_EACH = 40, 5
_identity = attrgetter("group")


class Reid(ImageRecipe[ReidSettings, Sighting]):
    Settings = ReidSettings
    HEADLINE = ranking.NAMES
    GROUPS = "identities"
    FEWEST_GROUPS = 2

    def listing(self, data: str) -> list[Sighting]:
        known = self.facts.get("identities", ())
        found = list_sightings(
            Path(data),
            self.say,
            known=known,
            spelling=self.settings.spelling,
            report=self.report,
            basic_tables=self.settings.tables == "basic",
        )
        trained = {own.group for own in found if own.split in (None, "train")}
        if trained & {own.group for own in found if own.split == "val"}:
            self.say("The val split has the training identities, so it joins train, and whole identities are held out.")
            return [replace(own, split="train") if own.split == "val" else own for own in found]
        return found

    def prepare(self, listed: Sequence[Sighting], data: str) -> None:
        files = [sample.image for sample in listed if sample.split in (None, "train")]
        self.facts["size"] = crop_size(self.settings.image_size, self.settings.aspect or usual_aspect(files), 16)
        if self.settings.reader == "bands":
            self.facts |= learn_bands(files)

    def open(self, sample: Sighting) -> np.ndarray:
        return self.dataset([sample], augment=False).image(0)

    def redundant_copies(self, copies: Sequence[Sighting]) -> list[Sighting]:
        """A query would find its own copy, unless that is on its camera, where no match counts."""
        if copies[0].camera and all(copy.camera == copies[0].camera for copy in copies):
            return []
        kept = next((copy for copy in copies if copy.role & QUERY), copies[0])
        others = [copy for copy in copies if copy.name != kept.name]
        return [copy for copy in others if not kept.camera or copy.camera != kept.camera]

    def learn(self, train: Sequence[Sighting], data: str) -> None:
        self.facts["identities"] = sorted({own.group or "" for own in train}, key=natural_order)
        if len(self.facts["identities"]) < 2:
            raise DataError(f"{data} needs four identities or more: two to train on, and two to validate.")

    def vet(self, sets: Mapping[str, Any], data: str) -> None:
        settings = self.settings
        if settings.batch_size % settings.per_identity or settings.batch_size < 2 * settings.per_identity:
            raise SettingError(f"batch_size must be 2 or more times per_identity, which is {settings.per_identity}.")
        if settings.triplet and (settings.micro_batch or settings.halve_on_oom):
            raise SettingError(
                "The triplet loss mines the whole batch, so micro_batch and halve_on_oom need triplet=0."
            )
        if not ranking.retrieval_scores(torch.ones(len(sets["val"]), 1), sets["val"].tags)["queries"]:
            raise DataError(f"No validation image of {data} has a match: another of its identity, on another camera.")

    def found(self) -> str:
        return f"{len(self.facts['identities']):,} identities to train on{bands_in_words(self.facts)}"

    def dataset(self, samples: Sequence[Sighting], *, augment: bool) -> Sightings:
        if augment and (strays := {own.group for own in samples} - set(self.facts["identities"])):
            raise DataError(f"The identity {min(map(str, strays))} was not in the training images when the run began.")
        return Sightings(samples, self.cache, self.facts, self.settings, augment=augment)

    def loader_options(self, dataset: Sightings, usual: dict[str, Any]) -> dict[str, Any]:
        if not usual["shuffle"]:
            return usual
        identities = dataset.tags[:, 0].tolist()
        at_start = [entry.group for entry in Manifest(self.facts).entries if entry.split == "train"]
        if len(at_start) == len(identities):  # the order stays, though all of an identity's files have gone bad
            identities = at_start
        batches = IdentityBatches(identities, usual["batch_size"], self.settings.per_identity)
        return {"batch_sampler": batches, "num_workers": usual["num_workers"]}

    def balance(self, splits: Mapping[str, Sequence[Sighting]]) -> str:
        rows: dict[str, dict[str, float]] = {}
        for split, own in splits.items():
            counts = np.unique([str(each.group) for each in own], return_counts=True)[1]
            rows[split] = {"identities": len(counts), "fewest images": int(counts.min()), "most": int(counts.max())}
            rows[split]["cameras"] = len({each.camera for each in own} - {None})
            if split != "train":
                tags = self.dataset(own, augment=False).tags
                rows[split]["queries with a match"] = ranking.retrieval_scores(torch.ones(len(own), 1), tags)["queries"]
        return score_table(rows, list(rows["val"]), "")

    def drawn(self, sample: Sighting, item: Any) -> tuple[np.ndarray, str | None]:
        return visible(item[0].numpy()), f"{sample.group}{f', camera {sample.camera}' if sample.camera else ''}"

    def build_model(self, *, pretrained: bool) -> nn.Module:
        return Embedder(self.settings, len(self.facts["identities"]), self.facts.get("bands", 3), pretrained=pretrained)

    def scoring(self) -> dict[str, Any]:
        return {"objective": Objective(self.settings), "metrics": {"": ranking.Retrieval(rerank=self.settings.rerank)}}

    def reported_scores(self, scores: dict[str, Any]) -> dict[str, Any]:
        shown = {key: value for key, value in scores.items() if key.partition("_")[0] in (*ranking.NAMES, "interval")}
        return shown | {"samples": scores["queries"], "images": scores["samples"]}

    def explain_scores(self) -> str:
        return f"Samples are the queries that have a match to find.{' They are re-ranked.' * self.settings.rerank}"

    def callbacks(self, val: Sightings, loader: MakeLoader) -> list[Any]:
        by_identity = groupby(sorted(val.samples, key=_identity), _identity)
        some = [own for _, group in by_identity for own in islice(group, _PICTURED_EACH)]
        images = self.dataset(some[:_PICTURED_GALLERY], augment=False)

        def draw(embeddings: Tensor) -> dict[str, Image.Image]:
            queries = spread(len(images), matches.PICTURED)
            rows = ranking.similarities(embeddings[queries], embeddings)
            return {
                "matches": matches.picture(images, matches.best_matches(images, queries, range(len(images)), rows, 8))
            }

        return [Pictures(loader(images), Objective(self.settings).embed, draw)]

    def trivial_baseline(self, dataset: Sightings) -> tuple[str, dict[str, float]]:
        noise = torch.randn(len(dataset), 16, generator=torch.Generator().manual_seed(0))
        return "a random order", ranking.retrieval_scores(noise, dataset.tags)

    def export_spec(self) -> ExportSpec:
        (width, height), embed = self.facts["size"], Objective(self.settings).embed
        steps = "Turn the image upright by its EXIF, and resize all of it to size (width, height)."
        outputs = {"embeddings": "(batch, features), of length 1. The product of two is their similarity."}
        inputs = pixels(height, width, self.facts.get("bands", 3))
        preprocessing = {"steps": steps, "size": [width, height], **depth_of_bands(self.facts)}
        return ExportSpec(lambda model, images: embed(model, [images]), inputs, outputs, {}, preprocessing)

    def unlabelled(self, inputs: Sequence[Path]) -> Sightings:
        found = [
            Sighting(str(file), file, role=QUERY) for source in map(str, inputs) for file in images_to_predict(source)
        ]
        return self.dataset(self.usable(found), augment=False)

    def prediction_forward(self, dataset: Sightings) -> Forward:
        return Objective(self.settings).embed

    def prediction_writer(self, out: Path) -> MatchWriter:
        return MatchWriter(self, out)
