"""Finding files: listing folders in natural order, telling images, and resolving the paths that tables hold."""

import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

from PIL import Image

from treadle._formats.file_names import normalized_name
from treadle._run.outputs import without_outputs
from treadle.errors import DataError

_SYSTEM_NAMES = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}
_NOT_PICTURES = {"EPS", "PDF", "HDF5", "BUFR", "GRIB", "MPEG", "WMF"}  # Pillow names them, but needs other programs
_PHONE_SUFFIXES = {".heic", ".heif"}  # photos, whether or not Pillow has a plug-in for them
_GEOTIFF_SUFFIXES = {".gtif", ".gtiff", ".geotiff"}  # which may have more bands than Pillow opens


def list_folder(folder: Path) -> list[Path]:
    """Return a folder's files and folders in natural order.

    Hidden ones, what systems and tools leave behind, and Treadle's own outputs are left out.

    Args:
        folder: A `DataError` names it, or the entry in it, that cannot be read.
    """
    try:
        names = without_outputs(folder, [path.name for path in folder.iterdir()])
        names = [name for name in names if not name.startswith(".") and name.casefold() not in _SYSTEM_NAMES]
        for name in names:  # a folder may let us list its names but not look at them, and a link may lead anywhere
            (folder / name).exists()
    except OSError as error:
        raise _unreadable_error(error) from None
    names.sort(key=lambda name: (natural_order(normalized_name(name)), name))
    return [folder / name for name in names]


def exists(path: Path) -> bool:
    """Return whether a file or folder exists.

    Args:
        path: A `DataError` is raised if a folder above it may not be entered.
    """
    try:
        return path.exists()
    except OSError as error:
        raise _unreadable_error(error) from None


def files_under(folder: Path) -> Iterator[Path]:
    """Yield every file that `list_folder` finds in a folder and in those within it.

    Args:
        folder: Where to start. Links are followed, but not in a circle.
    """
    return _walk(folder, ancestors=())


def images_under(folder: Path) -> Iterator[Path]:
    """Yield the images among the `files_under` a folder.

    Args:
        folder: Where to start.
    """
    return filter(is_image, files_under(folder))


def folders_of_images(paths: Iterable[Path]) -> list[Path]:
    """Return the folders that have an image somewhere within.

    Args:
        paths: Files and folders to choose from.
    """
    return [path for path in paths if path.is_dir() and any(images_under(path))]


def is_image(path: Path) -> bool:
    """Return whether a file is an image.

    Args:
        path: One that is named like an image counts even if it is broken, so that it is reported. Any other is
            looked into.
    """
    suffix = path.suffix.lower()
    if Image.registered_extensions().get(suffix) in picture_formats() or suffix in _PHONE_SUFFIXES | _GEOTIFF_SUFFIXES:
        return True
    with suppress(Exception):  # each of Pillow's plug-ins refuses in its own way
        if path.is_file():
            with warnings.catch_warnings(action="ignore"), Image.open(path, formats=picture_formats()):
                return True
    return False


@cache
def picture_formats() -> tuple[str, ...]:
    """Return the names of the formats that Pillow decodes itself."""
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_PICTURES)


def locate(name: str, folders: list[Path]) -> Path | None:
    """Return the file that a table names, or None if there is none.

    Args:
        name: A path with either slash, and with accents spelt as on any system.
        folders: What the path may be relative to. The first that has the file counts.
    """
    name = name.replace("\\", "/")
    for folder in folders:
        try:
            if (path := folder / name).is_file():
                return path
            if not name.isascii() and (path := _as_spelt_on_disk(folder, name)).is_file():
                return path
        except PermissionError as error:
            raise _unreadable_error(error) from None
        except (OSError, ValueError):  # too long for a name
            return None
    return None


class FileFinder:
    """Finds files by paths from other machines, going by the longest end of such a path that is a file's own too.

    Args:
        files: The files that are here. They are gone through at the first search, so a folder is listed only if needed.
    """

    def __init__(self, files: Iterable[Path]) -> None:
        self._files = files

    def locate(self, name: str, folders: list[Path]) -> Path:
        """Return the file that `locate` finds, or else the only candidate, or else where it should have been.

        Args:
            name: The path, with either slash.
            folders: What the path may be relative to. A missing file is placed in the first.
        """
        if file := locate(name, folders):
            return file
        candidates = self.candidates(name)
        return candidates[0] if len(candidates) == 1 else folders[0] / name.replace("\\", "/")

    def candidates(self, name: str) -> list[Path]:
        """Return the files that match a path best.

        There are none if its folder is here without it: a namesake in another folder is another picture.

        Args:
            name: The path, with either slash and in any letter case.
        """
        parts = PurePosixPath(_match_key(name).replace("\\", "/")).parts
        matches = self._by_name.get(parts[-1], []) if parts else []
        for depth in range(2, len(parts) + 1):
            closer = [path for path in matches if tuple(map(_match_key, path.parts[-depth:])) == parts[-depth:]]
            if closer or (depth == 2 and parts[-2] in self._folders):
                matches = closer
        return matches

    def by_stem(self, name: str) -> list[Path]:
        """Return the files that match a path best, whatever their suffixes.

        Args:
            name: The path, without a suffix.
        """
        stem = _match_key(name).replace("\\", "/").rpartition("/")[2]
        suffixes = sorted(self._suffixes_by_stem.get(stem, ()))
        return [path for suffix in suffixes for path in self.candidates(name + suffix)]

    @cached_property
    def _by_name(self) -> dict[str, list[Path]]:
        by_name = defaultdict(list)
        for path in self._files:
            by_name[_match_key(path.name)].append(path)
        return by_name

    @cached_property
    def _folders(self) -> set[str]:
        return {_match_key(path.parent.name) for paths in self._by_name.values() for path in paths}

    @cached_property
    def _suffixes_by_stem(self) -> dict[str, set[str]]:
        suffixes = defaultdict(set)
        for paths in self._by_name.values():
            for path in paths:
                suffixes[_match_key(path.stem)].add(path.suffix.casefold())
        return suffixes


def natural_order(name: str) -> tuple[list[str | int], str]:
    """Return a sort key that puts `2` before `10`.

    Args:
        name: A file's name, or a label.
    """
    parts = re.split(r"([0-9]{1,18})", name)  # text and numbers in turn
    return [int(part) if index % 2 else part for index, part in enumerate(parts)], name


def name_within(path: Path, root: Path) -> str:
    """Return a file's name within the data, which stays the same when the data moves.

    Args:
        path: The file.
        root: The data's folder.
    """
    with suppress(ValueError):  # on Windows, it may be on another drive
        path = Path(os.path.relpath(path, root))
    return normalized_name(path.as_posix())


def folder_above(folder: Path) -> Path:
    """Return a folder's parent. Unlike `Path.parent`, it leads up from `.` and `..` too.

    Args:
        folder: Its links are not resolved.
    """
    return folder / ".." if folder.name in ("", "..") else folder.parent


def _walk(folder: Path, ancestors: tuple[str, ...]) -> Iterator[Path]:
    real_path = os.path.realpath(folder)
    if real_path in ancestors:
        return
    for path in list_folder(folder):
        if path.is_dir():
            yield from _walk(path, (*ancestors, real_path))
        else:
            yield path


def _as_spelt_on_disk(folder: Path, name: str) -> Path:
    """Return `folder / name` with the accents that each part has here. Each may have been named on another system."""
    for part in Path(name).parts:
        spellings = [folder / unicodedata.normalize(form, part) for form in ("NFC", "NFD")]
        folder = next(filter(Path.exists, spellings), folder / part)
    return folder


def _match_key(name: str) -> str:
    return normalized_name(name).casefold()


def _unreadable_error(error: OSError) -> DataError:
    remedy = " Get permission to read it, or move it out of the data." if isinstance(error, PermissionError) else ""
    return DataError(f"Cannot read {error.filename}: {error.strerror}.{remedy}")
