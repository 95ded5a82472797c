"""`ImageRecipe`, the base class of every recipe whose samples are image files.

This file has the hooks that a subclass fills in. The files beside it call them: `splits.py` for a new run,
`resuming.py` for a stored one, `evaluating.py` for `treadle evaluate` and `checking.py` for `treadle check`.
"""

import statistics
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
from PIL.Image import Image
from safetensors import safe_open
from torch import nn

import treadle
from treadle._recipes.core.export_spec import ExportSpec
from treadle._recipes.core.mixins import (
    Batching,
    CustomSplits,
    DataToScore,
    Exporting,
    FineTuning,
    Monitoring,
    Predicting,
    Reporting,
)
from treadle._recipes.core.recipe import Recipe
from treadle._recipes.image import video_predictor
from treadle._recipes.image.checking import batch_sheet, check_images
from treadle._recipes.image.evaluating import images_to_score
from treadle._recipes.image.exporting import band_preprocessing, image_input
from treadle._recipes.image.inspection import SampleInspector
from treadle._recipes.image.manifest import Manifest
from treadle._recipes.image.resuming import resumed_datasets
from treadle._recipes.image.samples import Sample, SampleDataset
from treadle._recipes.image.settings import FileSettings
from treadle._recipes.image.splits import ImageSplitter
from treadle._vision.cache import ImageCache, LastImageCache
from treadle._vision.decoding import upright_size
from treadle._vision.networks import ImageNetwork, with_file_keys
from treadle._vision.parallel import map_catching_data_errors
from treadle._vision.sheet import Colour
from treadle.errors import SettingError

S = TypeVar("S", bound=FileSettings)
T = TypeVar("T", bound=Sample)

_CACHE_MB_WITHOUT_TRAINING = 512
_MAX_FILES_FOR_ASPECT = 500


class ImageRecipe(
    Recipe, CustomSplits, Batching, FineTuning, Monitoring, Reporting, Exporting, Predicting, Generic[S, T]
):
    """A recipe whose samples are images. It caches them, finds bad files and copies, splits, and resumes.

    Subclass `ImageRecipe[YourSettings, YourSample]`. A new run calls the hooks in this order:

    1. `list_samples` finds the files and their labels.
    2. `learn_file_format` notes how to decode them.
    3. `open_image` decodes each sample, to find bad files and copies. The samples are then split.
    4. `learn_facts` notes what the model must know of the training split, and `describe_facts` tells the user.
    5. `make_dataset` builds each split's data set, and `validate_datasets` checks them.
    6. `build_model` builds the model, which is an `ImageNetwork`.

    What they note goes into `facts`, a dict that is stored with the run as JSON. A stored run already has its facts,
    so it calls neither `learn_file_format` nor `learn_facts`. The keys that this class uses itself are listed in
    `ImageFacts`, in `facts.py`.

    A subclass must also define `scoring`, `export_spec`, `balance_table` and `draw_sample`.

    Args:
        settings: an instance of the recipe's `Settings`.
        facts: the facts of a stored run, or `None` for a new run.
        say: shows a line to the user.
    """

    Settings: ClassVar[type[FileSettings]] = FileSettings
    settings: S

    SAMPLES: ClassVar[str] = "Images"
    """What messages call its samples."""
    GROUPS: ClassVar[str] = "groups"
    """What messages call the groups that a split keeps whole, such as "patients"."""
    MIN_GROUPS: ClassVar[int] = 1
    """The fewest groups that a held-out split needs."""
    VideoPredictor: ClassVar[type[video_predictor.VideoPredictor] | None] = None
    """A subclass of `treadle.vision.video.VideoPredictor`, with which `treadle predict` takes videos."""

    def __init__(self, settings: S, facts: Mapping[str, Any] | None = None, say: Callable[[str], None] = print) -> None:
        super().__init__(settings, facts, say)
        self.cache = ImageCache(min(settings.cache_mb, _CACHE_MB_WITHOUT_TRAINING))
        """Decoded images. Training and predicting each replace it with one that suits them."""
        self._inspector: SampleInspector[T] = SampleInspector(self)
        if self.is_new_run:
            self.facts["shrinking"] = "linear"
        self._follow_check_range()

    # Hooks that read the data

    @abstractmethod
    def list_samples(self, data: str) -> list[T]:
        """Return every sample, in an order that does not change, with the split and the group that the data gives it.

        Args:
            data: the path that the user gave.
        """

    def learn_file_format(self, listed: Sequence[T], data: str) -> None:
        """Put into `facts` what it takes to open the files, such as their bands. It comes before the split.

        Args:
            listed: the result of `list_samples`.
            data: the path that the user gave.
        """

    @abstractmethod
    def open_image(self, sample: T) -> np.ndarray:
        """Return a sample's image through `cache`, as uint8 of shape (height, width, bands).

        Raise a `DataError` if the sample cannot be used. Several threads call this at once.

        Args:
            sample: one of `list_samples`, or one that was passed to `usable_samples`.
        """

    def label_content(self, sample: T) -> bytes:
        """Return all of a sample's labels, by which a resume notices that they were replaced.

        Args:
            sample: one that can be opened.
        """
        return ascii(sample.fingerprint_fields()).encode()

    def split_lone_image(self, samples: Sequence[T], shares: Mapping[str, float]) -> list[T] | None:
        """Cut the only training image into splits. Return every sample with its split, or `None` if it cannot be cut.

        Args:
            samples: that image, and any val and test samples.
            shares: the splits to cut off, in that order, with their shares.
        """
        return None

    def redundant_copies(self, copies: Sequence[T]) -> list[T]:
        """Return the copies to leave out, because scoring them too would inflate the score.

        Args:
            copies: two or more copies of one picture, within one scored split.
        """
        return []

    @abstractmethod
    def learn_facts(self, train: Sequence[T], data: str) -> None:
        """Put into `facts` what the model needs to know of the training samples, such as their classes.

        Args:
            train: the training samples, without those that are held out.
            data: the path that the user gave.
        """

    @abstractmethod
    def make_dataset(self, samples: Sequence[T], *, augment: bool) -> SampleDataset[T]:
        """Return the data set of some samples.

        Args:
            samples: those of one split.
            augment: whether it is for training.
        """

    def validate_datasets(self, datasets: Mapping[str, Any], data: str) -> None:
        """Raise a `DataError` or a `SettingError` for data sets, or settings, that cannot be trained with.

        Args:
            datasets: the results of `make_dataset`, by their split.
            data: the path that the user gave.
        """

    # Hooks that describe the data

    @abstractmethod
    def describe_facts(self) -> str:
        """Return the facts in a few words that can follow "Found", such as "5 classes"."""

    @abstractmethod
    def balance_table(self, splits: Mapping[str, Sequence[T]]) -> str:
        """Return a table of how much each split has of each class or joint, for `treadle check`.

        Args:
            splits: the samples, by their split.
        """

    @abstractmethod
    def draw_sample(self, sample: T, item: Any) -> tuple[np.ndarray, str | None]:
        """Return a picture of an item with its labels drawn, and a caption, or `None` for the sample's name.

        Args:
            sample: the sample.
            item: what the data set gave for it.
        """

    def legend_colours(self) -> Mapping[str, Colour]:
        """Return the legend of those pictures: the colour of each class or joint."""
        return {}

    def image_size_of(self, sample: T) -> tuple[int, int]:
        """Return the width and the height of a sample's image, before any resizing.

        Args:
            sample: one that can be opened.
        """
        if isinstance(sample.image, Path):
            return upright_size(sample.image)
        height, width = sample.image.shape[:2]
        return width, height

    # The model's hook

    @abstractmethod
    def build_model(self, *, pretrained: bool) -> nn.Module:
        """Build the model from the settings and the facts.

        Args:
            pretrained: whether to load the backbone's pretrained weights.
        """

    # For a subclass to call

    def usable_samples(self, samples: Sequence[T]) -> list[T]:
        """Open every sample, and return those that can be used. Any other is an error, unless `skip_bad` is set.

        Args:
            samples: those to predict.
        """
        self.cache = LastImageCache()  # so that memory stays flat
        return self._inspector.usable(samples, note_contents=False)

    def report_files(self, what: str, items: Sequence[str]) -> None:
        """Name the files that have a fault, and keep that as a finding.

        Args:
            what: words that follow their number, such as "image(s) have no mask".
            items: their names. With none, nothing is said.
        """
        self._inspector.report(what, items)

    def median_aspect(self, files: Sequence[Path]) -> float:
        """Return the images' median width over height, or 1 if none of them can be read.

        Args:
            files: the training images. Of many, a few hundred are measured.
        """
        stride = len(files) // _MAX_FILES_FOR_ASPECT + 1
        sizes = [size for size in map_catching_data_errors(upright_size, files[::stride]) if isinstance(size, tuple)]
        if not sizes:
            return 1
        return statistics.median(width / height for width, height in sizes)

    def describe_bands(self) -> str:
        """Return a clause such as `, in 4 bands`, to end `describe_facts`. It is empty for 8-bit RGB images."""
        clause = ""
        if self.facts.get("bands", 3) != 3:
            clause += f", in {self.facts['bands']} bands"
        if ranges := self.facts.get("ranges"):
            lowest = min(map(min, ranges))
            highest = max(map(max, ranges))
            clause += f", with values from {lowest:.6g} to {highest:.6g}"
        return clause

    def training_groups_at_start(self) -> list[bytes]:
        """Return a digest of the group of each sample that the run began to train on, if the run has kept those."""
        return [entry.group for entry in Manifest(self.facts).entries if entry.split == "train"]

    def image_export_spec(
        self,
        forward: Callable[..., object],
        size: Sequence[int | str],
        outputs: Mapping[str, str],
        metadata: Mapping[str, object],
        preprocessing: Mapping[str, object],
    ) -> ExportSpec:
        """Return the `ExportSpec` of a model whose one input is a batch of uint8 images.

        Args:
            forward: takes the model and the images, and returns the outputs.
            size: the images' width and height. A dynamic one is given by a name.
            outputs: a sentence on each output, by its name.
            metadata: further JSON values for the file's metadata.
            preprocessing: how to crop and resize an image. How to scale its values is added.
        """
        width, height = size
        inputs = image_input(height, width, self.facts.get("bands", 3))
        return ExportSpec(forward, inputs, outputs, metadata, {**preprocessing, **band_preprocessing(self.facts)})

    # `Recipe` and its mixins, in terms of the hooks

    def read(self, data: Path) -> dict[str, SampleDataset[T]]:
        """List, check and split the images, and return the data sets by their split.

        Args:
            data: the path that the user gave.
        """
        splitter = self._splitter(data)
        listed = splitter.list_for_training()
        if not self.is_new_run:
            return resumed_datasets(splitter, listed)
        self._inspector.refuse_or_skip(splitter.find_unusable(listed))
        return splitter.datasets(splitter.new_splits(listed))

    def read_for_branch(self, data: Path) -> dict[str, SampleDataset[T]]:
        """Split other images than the parent's, and return their data sets. No hook learns anything from them.

        Args:
            data: the path that the user gave.
        """
        splitter = self._splitter(data)
        return splitter.datasets(splitter.branch_splits(splitter.list_for_training()))

    def read_to_score(self, data: Path, split: str | None) -> DataToScore:
        """Return one split for `treadle evaluate`, without augmentation.

        Args:
            data: the path that the user gave.
            split: the split that was asked for, or `None` for the last one that the data has.
        """
        return images_to_score(self._splitter(data), split)

    def check(self, data: Path, out: Path | None) -> None:
        """Describe the images for `treadle check`, and draw some of them.

        Args:
            data: the path that the user gave.
            out: the command's `--out`, which says where the picture goes, or `None`.
        """
        check_images(self._splitter(data), out)

    def draw_batch(self, dataset: SampleDataset[T], indices: Sequence[int], batch: Any) -> Image:
        return batch_sheet(self, dataset, indices, batch)

    def model(self) -> nn.Module:
        return self.build_model(pretrained=False)

    def pretrained_model(self) -> nn.Module:
        return self.build_model(pretrained=True)

    def head(self, model: nn.Module) -> nn.Module:
        assert isinstance(model, ImageNetwork)
        return model.head()

    def load_initial(self, trainer: treadle.Trainer, source: Path) -> None:
        assert isinstance(trainer.model, ImageNetwork)
        try:
            super().load_initial(trainer, source)
        except SettingError:  # the file may hold the weights of the bare network, such as timm's, and not a run's
            bare = trainer.model.bare()
            if source.is_file():
                with safe_open(source, "pt") as file:
                    bare = with_file_keys(bare, file.keys())
            super().load_initial(treadle.Trainer(bare, device=trainer.device), source)

    def _splitter(self, path: Path) -> ImageSplitter[T]:
        return ImageSplitter(self, self._inspector, str(path))

    def _reset_training_cache(self) -> None:
        folder = Path(self.settings.cache_dir) if self.settings.cache_dir else None
        self.cache = ImageCache(self.settings.cache_mb, self.settings.cache_disk_mb, folder)

    def _follow_check_range(self) -> None:
        """With `check_range=false`, forget which values an image may have."""
        if "accepted" in self.facts and not getattr(self.settings, "check_range", True):
            self.facts["accepted"] = None


AnyImageRecipe = ImageRecipe[Any, T]
"""One with any settings, for samples of the type `T`."""
