"""`DataFolder`, which every reader is given, and `Labels`, which it returns."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from treadle.errors import DataError
from treadle.recipes.files import name_within, normalized_name
from treadle.recipes.splits import split_named_in
from treadle.vision import ReportFiles
from treadle.vision.decoding import upright_size

from ..label_settings import BoxLabelSettings
from ..scene import LabelledBox

Size = tuple[int, int]

_PLAIN_FOLDER = re.compile(
    r"(jpeg|png|raw|all)?[_ -]?(images?|imgs?|img1|photos?|pictures?|frames?|rgb|data(set)?|default|upload)"
    r"|labels?|annotations?|anns?|annots?|xmls?|txts?|yolo|voc|obj"
)


@dataclass
class LabelledImage:
    """An image's boxes, as one file has them.

    Args:
        path: The image's file.
        source: The file of labels.
        boxes: In pixels. Their labels are spelt as in the file, and are empty where it has none.
        stated_size: The width and the height that those pixels are of, if the file says.
        split: As the file gives it. Folders and lists are heeded later.
        group: As the user has stated it, such as in a column.
        video: A key that the frames of one video share, if the file says so.
        image_id: Its id in a COCO file.
        name: Its name as a sample, if that is not its path within the data.
        frame_kind: As a `Sample`'s. Its reader has then settled its split and its group.
        has_poses: As a `Scene`'s.
    """

    path: Path
    source: Path
    boxes: list[LabelledBox] = field(default_factory=list)
    stated_size: Size | None = None
    split: str | None = None
    group: str | None = None
    video: str | None = None
    image_id: int | str | None = None
    name: str | None = None
    frame_kind: Literal["labelled", "empty"] | None = None
    has_poses: bool = False


@dataclass
class Labels:
    """All that the data has in one format.

    Args:
        format: Such as `YOLO` or `Label Studio`.
        images: Those that the files have, with or without boxes.
        ids: The classes' numbers by their names, if the files number them.
        missing: The entries whose images are not here, each with its file.
    """

    format: str
    images: list[LabelledImage] = field(default_factory=list)
    ids: dict[str, int] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)


@dataclass
class DataFolder:
    """The files of a data set, and where to tell the user about them.

    Args:
        data: The path that the user gave.
        root: The folder that holds the images.
        images: The image files in it.
        others: Its other files.
        label_files: Those of the others that may be read as labels.
        box_tables: The tables that have been found to hold boxes.
        box_headings: Their headings, as `column_key` spells them.
    """

    data: Path
    root: Path
    images: list[Path]
    others: list[Path]
    label_files: list[Path]
    settings: BoxLabelSettings
    report: ReportFiles
    add_finding: Callable[[str], None]
    box_tables: set[Path] = field(default_factory=set)
    box_headings: set[str] = field(default_factory=set)
    _telling_folders: dict[Path, tuple[str, ...]] = field(default_factory=dict)
    _sizes: dict[Path, Size | None] = field(default_factory=dict)

    def with_suffix(self, *suffixes: str) -> list[Path]:
        return [path for path in self.label_files if path.suffix.lower() in suffixes]

    def size_of(self, image: Path) -> Size | None:
        """Return an image's upright size, or None if it cannot be read. The recipe reports such files."""
        if image not in self._sizes:
            try:
                self._sizes[image] = upright_size(image)
            except DataError:
                self._sizes[image] = None
        return self._sizes[image]

    def telling_folders(self, folder: Path) -> tuple[str, ...]:
        """Return the names on the way to a folder, without those that any data set may have, such as `images`."""
        if folder not in self._telling_folders:
            names = Path(name_within(folder, self.root)).parts
            self._telling_folders[folder] = tuple(name for name in names if not _PLAIN_FOLDER.fullmatch(name.lower()))
        return self._telling_folders[folder]

    def namesakes(self, files: Iterable[Path]) -> dict[Path, list[Path]]:
        """Return for each file of labels the images that are named as it is. Of several, it has the nearest.

        If the file's folders, such as `val`, have images but not that one, a namesake elsewhere is another picture.
        """
        by_name = defaultdict(list)
        by_place_and_name = defaultdict(list)
        for image in self.images:
            for name in (image.stem, image.name):
                key = normalized_name(name).casefold()
                by_name[key].append(image)
                by_place_and_name[self.telling_folders(image.parent), key].append(image)
        places = {self.telling_folders(image.parent) for image in self.images} - {()}
        found = {}
        for file in files:
            place = self.telling_folders(file.parent)
            key = normalized_name(file.stem).casefold()
            images = by_place_and_name.get((place, key)) or by_name.get(key, [])
            if place in places:
                images = [image for image in images if self.telling_folders(image.parent)[: len(place)] == place]
            found[file] = self._nearest(file, images) if len(images) > 1 else images
        return found

    def _nearest(self, file: Path, images: Sequence[Path]) -> list[Path]:
        folders = self.telling_folders(file.parent)
        splits = set(map(split_named_in, folders)) - {None}

        def nearness(image: Path) -> tuple[bool, int, int]:
            own_folders = self.telling_folders(image.parent)
            return (
                bool(splits & set(map(split_named_in, own_folders))),
                len({*own_folders} & {*folders}),
                len({*image.parents} & {*file.parents}),
            )

        ranks = list(map(nearness, images))
        best = max(ranks)
        nearest = [image for image, rank in zip(images, ranks, strict=True) if rank == best]
        if len({image.parent for image in nearest}) > 1:
            raise DataError(f"{file} could be for {nearest[0]} or {nearest[-1]}. Put it beside its image.")
        return [image for image in nearest if image.stem == file.stem] or nearest
