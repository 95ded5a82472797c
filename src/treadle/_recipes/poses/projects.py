"""Finding the files of labels in a SLEAP or DeepLabCut project, and the images and videos that they name."""

import re
from collections.abc import Sequence
from functools import cache, partial
from itertools import takewhile
from pathlib import Path

from treadle._formats.tables import table_format
from treadle._recipes.core.split_names import split_named_in
from treadle._recipes.poses.deeplabcut import read_deeplabcut
from treadle._recipes.tables.table import tables_among
from treadle._vision.files import FileFinder, files_under, folder_above, locate
from treadle._vision.poses.labels import Poses
from treadle._vision.poses.sleap import read_sleap
from treadle.errors import DataError

_VERSION = re.compile(r"(.*)\.v([0-9]{1,9})((?:\.pkg)?\.slp)", re.IGNORECASE)
_MODEL_FILES = ("training_config.json", "training_config.yaml")


def read_poses(path: Path, root: Path | None = None, *, predictions: bool = False, join: bool | None = False) -> Poses:
    """Read a SLEAP file or a DeepLabCut table. No image or video is opened, and none needs to exist.

    Args:
        path: A `.slp` file, or a table such as `CollectedData_me.csv`. A `DataError` says what is wrong with it.
        root: The folder to search for images and videos that have moved. By default it is the file's own.
        predictions: Whether a SLEAP model's predictions count as labels, where no person has replaced them.
        join: Whether all the points in a row of a DeepLabCut table are one animal, with joints such as
            `mouse1_nose`. With `None` they are unless the table has several individuals.
    """
    root = root or path.parent
    finder = FileFinder(files_under(root))
    above = folder_above(path.parent)
    if _is_sleap(path):
        return read_sleap(path, root, partial(_locate_video, [path.parent, above], finder), predictions=predictions)
    folders = [folder_above(above), path.parent, above]
    return read_deeplabcut(path, cache(partial(finder.locate, folders=folders)), join=join)


def pose_files(files: Sequence[Path], *, skip_bad: bool = False, basic: bool = False) -> list[Path]:
    """Return SLEAP's and DeepLabCut's labels among some files, without the copies that those tools keep.

    Of SLEAP's `labels.v001.slp` and `labels.v002.slp`, only the later counts.

    Args:
        files: Those in the data.
        skip_bad: Whether to pass over a DeepLabCut `.h5` table without a CSV beside it. Otherwise it is a `DataError`.
        basic: Whether the setting `tables` is `basic`.
    """
    collected = [
        path
        for path in files
        if path.name.casefold().startswith("collecteddata") and "training-datasets" not in path.parts
    ]
    tables = tables_among(collected, basic=basic)
    if not skip_bad:
        _refuse_pickled_tables(collected, {table.parent for table in tables})

    model_folders = {path.parent for path in files if path.name in _MODEL_FILES}
    projects = [path for path in files if _is_sleap(path) and path.parent not in model_folders]
    latest = {_project_and_version(path)[0]: path for path in sorted(projects, key=_project_and_version)}
    chosen = {*tables, *latest.values()}
    return [path for path in files if path in chosen]


def split_of_labels(path: Path, root: Path) -> str | None:
    """Return the split in the name of a file of labels, or else in its nearest folder's.

    Args:
        path: The file. The names of DeepLabCut's tables and their folders are those of people and videos.
        root: The data's folder. Those above it do not count.
    """
    names = list(takewhile(lambda name: name != "labeled-data", path.relative_to(root).parent.parts))
    paths = [root.joinpath(*names[: depth + 1]) for depth in range(len(names))]
    if not table_format(path):
        paths.append(path)
    return next(filter(None, map(split_named_in, reversed(paths))), None)


def _is_sleap(path: Path) -> bool:
    return path.suffix.lower() == ".slp"


def _project_and_version(path: Path) -> tuple[Path, int]:
    """A package and a plain file are not versions of one another."""
    if match := _VERSION.fullmatch(path.name):
        return path.with_name(f"{match[1]}.v{match[3]}"), int(match[2])
    return path, 0


def _refuse_pickled_tables(collected: Sequence[Path], folders_with_tables: set[Path]) -> None:
    """DeepLabCut's HDF5 tables hold pickles, so only the CSV is read."""
    for table in collected:
        is_in_project = table.absolute().parent.parent.name == "labeled-data"
        if table.suffix == ".h5" and is_in_project and table.parent not in folders_with_tables:
            raise DataError(
                f"{table} has no CSV beside it, and its labels would be lost. Write one with "
                "pandas.read_hdf(path).to_csv(path.with_suffix('.csv')), or pass skip_bad=true."
            )


def _locate_video(folders: list[Path], finder: FileFinder, name: str) -> Path:
    """Return the file nearby that has the longest end of this path, or else the file at the path itself.

    A project that was copied with its videos then reads its own, whether or not the originals are still there.
    """
    parts = [part for part in name.split("/") if part and not part.endswith(":")]
    for start in range(len(parts)):
        is_bare_name = start == len(parts) - 1
        if is_bare_name and locate(name, folders[:1]):
            break  # another recording may have the same name
        if file := locate("/".join(parts[start:]), folders[:1] if is_bare_name else folders):
            return file
    return finder.locate(name, folders[:1])
