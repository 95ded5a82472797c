"""`DataFolder`, which every reader is given, and `Labels`, which it returns."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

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

    def telling_folders(self, file: Path) -> tuple[str, ...]:
        """Return the folders around a file, without those that any data set may have, such as `images`."""
        folders = Path(name_within(file.parent, self.root)).parts
        return tuple(name for name in folders if not _PLAIN_FOLDER.fullmatch(name.casefold()))

    def namesakes(self, files: Iterable[Path]) -> dict[Path, list[Path]]:
        """Return for each file of labels the images that are named as it is. Of several, it has the nearest."""
        by_stem = defaultdict(list)
        for image in self.images:
            for name in (image.stem, image.name):
                by_stem[normalized_name(name).casefold()].append(image)
        return {file: self._nearest(file, by_stem.get(normalized_name(file.stem).casefold(), [])) for file in files}

    def _nearest(self, file: Path, images: Sequence[Path]) -> list[Path]:
        folders = self.telling_folders(file)
        splits = set(map(split_named_in, folders)) - {None}

        def nearness(image: Path) -> tuple[bool, bool, int, int]:
            own_folders = self.telling_folders(image)
            return (
                own_folders == folders,
                bool(splits & set(map(split_named_in, own_folders))),
                len({*own_folders} & {*folders}),
                len({*image.parents} & {*file.parents}),
            )

        if len(images) < 2:
            return list(images)
        best = max(map(nearness, images))
        nearest = [image for image in images if nearness(image) == best]
        if len({image.parent for image in nearest}) > 1:
            raise DataError(f"{file} could be for {nearest[0]} or {nearest[-1]}. Put it beside its image.")
        return [image for image in nearest if image.stem == file.stem] or nearest
