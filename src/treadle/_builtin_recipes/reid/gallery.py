"""The gallery of `treadle predict`: its images, and the identity of each that has one."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from treadle.errors import DataError
from treadle.recipes.files import images_to_predict, normalized_name
from treadle.recipes.tables import table_format
from treadle.vision import ReportFiles

from .listing import list_identified
from .settings import ReidSettings


class Gallery(NamedTuple):
    files: list[Path]
    identities: dict[Path, str]
    """By a file's resolved path. A file without an identity is matched, and names nobody."""


def read_gallery(source: str, settings: ReidSettings, say: Callable[[str], None], report: ReportFiles) -> Gallery:
    """Read a folder in any layout of the training data, or a table. In a plain folder, a file's name is its identity.

    Args:
        source: The setting `gallery`.
        settings: The recipe's settings.
        say: Shows the user a line.
        report: Is told of the images without an identity.
    """
    path = Path(source)
    is_table = path.is_file() and table_format(path) is not None
    files = [] if is_table else images_to_predict(source)
    sightings = []
    if is_table or path.is_dir():
        basic_tables = settings.tables == "basic"
        sightings = list_identified(path, say, spelling=settings.spelling, report=report, basic_tables=basic_tables)
    if is_table and not sightings:
        raise DataError(f"gallery={source} lists no image with an identity.")
    if not sightings:
        say(f"{source} has no folders or table of identities, so each image's name is taken for its identity.")
        return Gallery(files, {file.resolve(): normalized_name(file.stem) for file in files})

    identities: dict[Path, str] = {}
    for sighting in sightings:
        identity = sighting.group or ""
        if (earlier := identities.setdefault(sighting.image.resolve(), identity)) != identity:
            raise DataError(f"In gallery={source}, {sighting.name} is both {earlier} and {identity}.")
    if unnamed := [str(file) for file in files if file.resolve() not in identities]:
        say(f"{len(unnamed):,} gallery image(s) have no identity, so they name no photo, such as {unnamed[0]}.")
    listed = {file.resolve() for file in files}
    return Gallery(
        files + [sighting.image for sighting in sightings if sighting.image.resolve() not in listed], identities
    )
