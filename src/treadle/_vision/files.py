"""Finding image files."""

import os
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

from PIL import Image

from treadle._run.outputs import without_outputs
from treadle.errors import DataError

_LITTER = {"thumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "$recycle.bin", "lost+found"}
_NOT_PICTURES = {"EPS", "PDF", "HDF5", "BUFR", "GRIB", "MPEG", "WMF"}  # Pillow names them, but needs other programs
_PHONE_SUFFIXES = {".heic", ".heif"}  # photos, whether or not Pillow has a plug-in for them


def entries(folder: Path) -> list[Path]:
    """A folder's files and folders in natural order. Hidden ones, what systems and tools leave behind, and
    Treadle's own outputs are left out."""
    try:
        names = without_outputs(folder, [path.name for path in folder.iterdir()])
        kept = [name for name in names if not name.startswith(".") and name.casefold() not in _LITTER]
        for name in kept:  # a folder may let us list its names but not look at them, and a link may lead anywhere
            (folder / name).exists()
    except OSError as error:
        raise _unreadable(error) from None
    return [folder / name for name in sorted(kept, key=lambda name: (natural_order(composed(name)), name))]


def _unreadable(error: OSError) -> DataError:
    remedy = " Get permission to read it, or move it out of the data." if isinstance(error, PermissionError) else ""
    return DataError(f"Cannot read {error.filename}: {error.strerror}.{remedy}")


def exists(path: Path) -> bool:
    """As `Path.exists`, with a `DataError` where a folder above it may not be entered."""
    try:
        return path.exists()
    except OSError as error:
        raise _unreadable(error) from None


def folders_of_images(paths: Iterable[Path]) -> list[Path]:
    """Those of the paths that are folders with an image somewhere within."""
    return [path for path in paths if path.is_dir() and any(images_under(path))]


def natural_order(name: str) -> tuple[list[str | int], str]:
    """`2` before `10`."""
    return [int(part) if place % 2 else part for place, part in enumerate(re.split(r"([0-9]{1,18})", name))], name


def files_under(folder: Path, _above: tuple[str, ...] = ()) -> Iterator[Path]:
    """Every file among the `entries` of a folder and of those within it. Links are followed, but not in a circle."""
    real = os.path.realpath(folder)
    for path in () if real in _above else entries(folder):
        if path.is_dir():
            yield from files_under(path, (*_above, real))
        else:
            yield path


def images_under(folder: Path) -> Iterator[Path]:
    return filter(is_image, files_under(folder))


def is_image(path: Path) -> bool:
    """A file named like an image counts even if it is broken, so that it is reported. Any other is looked into."""
    suffix = path.suffix.lower()
    if Image.registered_extensions().get(suffix) in formats() or suffix in _PHONE_SUFFIXES:
        return True
    try:
        if path.is_file():
            with warnings.catch_warnings(action="ignore"), Image.open(path, formats=formats()):
                return True
    except Exception:  # each of Pillow's plug-ins refuses in its own way
        pass
    return False


@cache
def formats() -> tuple[str, ...]:
    Image.init()
    return tuple(name for name in Image.ID if name not in _NOT_PICTURES)


def locate(name: str, folders: list[Path]) -> Path | None:
    """The file that a table calls `name`, in the first of the folders that has it."""
    name = name.replace("\\", "/")
    for folder in folders:
        try:
            if (path := folder / name).is_file() or (not name.isascii() and (path := _respelt(folder, name)).is_file()):
                return path
        except PermissionError as error:
            raise _unreadable(error) from None
        except (OSError, ValueError):  # too long for a name
            return None
    return None


def _respelt(folder: Path, name: str) -> Path:
    """Each part of a path may have been named on another system."""
    for part in Path(name).parts:
        spellings = [folder / unicodedata.normalize(form, part) for form in ("NFC", "NFD")]
        folder = next(filter(Path.exists, spellings), folder / part)
    return folder


class Finder:
    """Lists hold paths from other machines. A file is found by the longest end of such a path that is its own too."""

    def __init__(self, files: Iterable[Path]) -> None:
        self._by_name = defaultdict(list)
        self._folders = set()
        for path in files:
            self._by_name[_folded(path.name)].append(path)
            self._folders.add(_folded(path.parent.name))

    def candidates(self, name: str) -> list[Path]:
        """None if its folder is here without it: a namesake in another folder is another picture."""
        parts = PurePosixPath(_folded(name).replace("\\", "/")).parts
        found = self._by_name.get(parts[-1], []) if parts else []
        for depth in range(2, len(parts) + 1):
            closer = [path for path in found if tuple(map(_folded, path.parts[-depth:])) == parts[-depth:]]
            found = closer if closer or (depth == 2 and parts[-2] in self._folders) else found
        return found


def _folded(name: str) -> str:
    return composed(name).casefold()


def composed(name: str) -> str:
    """macOS spells an accented letter in two characters, and other systems in one."""
    if name.isascii():
        return name
    if any("\udc80" <= letter <= "\udcff" for letter in name):  # not UTF-8: unpacked from an old archive
        with suppress(UnicodeEncodeError):
            name = os.fsencode(name).decode("cp1252", errors="replace")
    return unicodedata.normalize("NFC", name)


def name_within(path: Path, root: Path) -> str:
    """A file's name within the data, which stays the same when the data moves."""
    with suppress(ValueError):  # on Windows, it may be on another drive
        path = Path(os.path.relpath(path, root))
    return composed(path.as_posix())
