"""Listing the images for re-identification, with their identities, cameras and roles as query or gallery."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from treadle.errors import DataError
from treadle.recipes.files import (
    exists,
    folders_of_images,
    images_under,
    list_folder,
    locate,
    name_within,
    normalized_name,
)
from treadle.recipes.tables import (
    Spelling,
    is_unknown_identity,
    label_key,
    read_text,
    tables_among,
    unify_spellings,
)
from treadle.vision import ReportFiles
from treadle.vision.tables import find_side_tables, tables_near

from .sighting import BOTH, GALLERY, QUERY, Sighting, part_named
from .tables import from_table, from_tables_of_splits, lists_identities, refuse_other_labels, refuse_other_splits

_JUNK = "-1"
"""The benchmarks' identity for images that show nobody."""
_MARKET_NAME = re.compile(r"(-?[0-9]{1,18})_c([0-9]{1,9})", re.IGNORECASE)
_CAMERA = re.compile(r"cam(era)?([ _-]?[0-9]+|[ _-][a-z])", re.IGNORECASE)
_MSMT_NAME = re.compile(r"[0-9]+_[0-9]+_([0-9]{1,9})_")


def list_sightings(
    data: Path,
    say: Callable[[str], None],
    *,
    known: Collection[str] = (),
    spelling: Spelling = "auto",
    report: ReportFiles = lambda *_: None,
    basic_tables: bool = False,
) -> list[Sighting]:
    """Return the images of a folder or a table that have an identity.

    Args:
        data: The folder or the table.
        say: Shows the user a line.
        known: A stored run's identities, whose spelling is kept.
        spelling: The setting that says which spellings of an identity are one.
        report: Is told of the images without an identity.
        basic_tables: Know only the commonest headings, and pass over tables beside the images.
    """
    if not exists(data):
        raise DataError(f"{data} does not exist. Give a folder of images, or a CSV of path, identity and camera.")
    sightings = _read_identities(data, say, known, spelling, report, basic_tables, skip_unnamed=False)
    if not sightings:
        raise DataError(
            f"{data} holds no images with identities. Put them in a folder per identity, name them as in "
            "7_c2_a.jpg for identity 7 on camera 2, or give a CSV of path, identity and camera."
        )
    return _with_roles(sightings)


def list_identified(
    gallery: Path, say: Callable[[str], None], *, spelling: Spelling, report: ReportFiles, basic_tables: bool
) -> list[Sighting]:
    """Return those of a gallery's images that have an identity, which may be none. Arguments as in `list_sightings`."""
    sightings = _read_identities(gallery, say, (), spelling, report, basic_tables, skip_unnamed=True)
    return [sighting for sighting in sightings if not _is_distractor(sighting)]


def _read_identities(
    data: Path,
    say: Callable[[str], None],
    known: Collection[str],
    spelling: Spelling,
    report: ReportFiles,
    basic_tables: bool,
    *,
    skip_unnamed: bool,
) -> list[Sighting]:
    """Return the images with their identities in one spelling, without junk and those of nobody in particular."""
    if data.is_file():
        sightings = from_table(data, spelling, basic_tables)
    else:
        sightings = _from_folder(data, say, spelling, basic_tables, skip_unnamed=skip_unnamed)
    if spelling == "exact":
        sightings = list(map(_with_plain_numbers, sightings))
    else:
        sightings = _with_unified_spellings(_without_unknown(sightings, report), data, say, known, spelling)
    if junk_count := sum(sighting.group == _JUNK for sighting in sightings):
        say(f"{junk_count:,} image(s) of the identity -1 are junk, and are left out.")
    return [sighting for sighting in sightings if sighting.group != _JUNK]


def _with_roles(sightings: Sequence[Sighting]) -> list[Sighting]:
    """Beside queries, make the test split the gallery. Without any, make each image a query but for distractors."""
    if any(sighting.role == QUERY for sighting in sightings):
        return [
            replace(sighting, role=GALLERY) if sighting.split == "test" and sighting.role == BOTH else sighting
            for sighting in sightings
        ]
    return [sighting if _is_distractor(sighting) else replace(sighting, role=BOTH) for sighting in sightings]


def _without_unknown(sightings: Sequence[Sighting], report: ReportFiles) -> list[Sighting]:
    """Leave out the images of nobody in particular, which are neither one identity nor each a new one."""
    identities = {sighting.group or "" for sighting in sightings}
    unknown = {name for name in identities if is_unknown_identity(name.removeprefix("test "))}
    report(
        "image(s) have no identity, and are left out unless you pass spelling=exact",
        [f"{sighting.name} ({sighting.group})" for sighting in sightings if sighting.group in unknown],
    )
    return [sighting for sighting in sightings if sighting.group not in unknown]


def _with_plain_numbers(sighting: Sighting) -> Sighting:
    camera = sighting.camera and _plain_number(sighting.camera)
    return replace(sighting, group=_plain_number(sighting.group or ""), camera=camera)


def _with_unified_spellings(
    sightings: Sequence[Sighting], data: Path, say: Callable[[str], None], known: Collection[str], spelling: Spelling
) -> list[Sighting]:
    written_identities = [sighting.group or "" for sighting in sightings]
    identities = unify_spellings(written_identities, known, spelling=spelling, what="identities", source=data, say=say)
    written_cameras = [sighting.camera for sighting in sightings if sighting.camera]
    cameras = unify_spellings(written_cameras, spelling="merge", what="cameras", say=say)
    identities = {text: _unpadded(name) for text, name in identities.items()}
    cameras = {text: _unpadded(name) for text, name in cameras.items() if not is_unknown_identity(text)}
    return [
        replace(sighting, group=identities[sighting.group or ""], camera=cameras.get(sighting.camera or ""))
        for sighting in sightings
    ]


def _is_distractor(sighting: Sighting) -> bool:
    """Return whether this is one of Market-1501's gallery images that match no query."""
    return sighting.image.name.startswith("0000_c") and sighting.image.parent.name == "bounding_box_test"


def _from_folder(
    data: Path,
    say: Callable[[str], None],
    spelling: Spelling,
    basic_tables: bool,
    outer_tables: Sequence[Path] = (),
    *,
    skip_unnamed: bool,
) -> list[Sighting]:
    """Read a folder's lists, or else its tables, or else its files' names. `outer_tables` lie in the folders above."""
    contents = list_folder(data)
    lists = {path: part for path in contents if path.suffix.lower() == ".txt" and (part := part_named(path.stem))}
    all_tables = tables_among(contents, basic=basic_tables)
    has_lists = any(split == "train" for split, _ in lists.values())
    tables = [] if has_lists else [table for table in all_tables if lists_identities(table, basic_tables)]
    if has_lists:
        sightings = [sighting for path, (split, role) in lists.items() for sighting in _from_list(path, split, role)]
    elif len(tables) == 1:
        sightings = from_table(tables[0], spelling, basic_tables)
    elif tables and not basic_tables:
        sightings = from_tables_of_splits(tables, spelling)
    else:
        folders = folders_of_images(contents)
        if len(folders) == 1 and not part_named(folders[0].name) and folders_of_images(list_folder(folders[0])):
            # An archive unpacks into one more folder.
            return _from_folder(
                folders[0], say, spelling, basic_tables, [*outer_tables, *all_tables], skip_unnamed=skip_unnamed
            )
        sightings = _from_split_folders(data, folders, say)
        if not skip_unnamed and (unnamed := next((item.image for item in sightings if item.group is None), None)):
            raise DataError(
                f"{unnamed} has no identity: it is in no identity's folder, and not named as in 7_c2_a.jpg."
            )
        sightings = [sighting for sighting in sightings if sighting.group is not None]
    if sightings and not basic_tables:
        used = lists if has_lists else tables
        unused = [path for path in (*outer_tables, *tables_near(data)) if path not in used]
        for table in find_side_tables(unused, sightings):
            refuse_other_splits(table, sightings)
            refuse_other_labels(table, sightings, has_named_identities=bool(tables))
    return sightings


def _from_split_folders(data: Path, folders: Sequence[Path], say: Callable[[str], None]) -> list[Sighting]:
    """Read those of the folders that are named after splits, or all of `data` if none is."""
    if not any(part_named(folder.name) for folder in folders):
        return _from_files(data, data, None, GALLERY if data.name == "bounding_box_test" else BOTH)
    sightings = []
    for folder in folders:
        if part := part_named(folder.name):
            sightings += _from_files(folder, data, *part)
        else:
            say(f"{folder} is left out: it is no split.")
    return sightings


def _from_files(folder: Path, root: Path, split: str | None, role: int) -> list[Sighting]:
    """Take each identity from the image's folder, or from a name as in Market-1501.

    A folder names no identity if it is called after a split or a camera. If it is the only one, the name comes first.
    """
    paths = list(images_under(folder))
    folder_names = {path.parent: path.parent.relative_to(folder).parts for path in paths}
    identity_folders = {
        parent: next((name for name in names if not part_named(name) and not _CAMERA.fullmatch(name)), None)
        for parent, names in folder_names.items()
    }
    has_one_folder = len(set(identity_folders.values())) == 1
    sightings = []
    for path in paths:
        match = _MARKET_NAME.match(path.name)
        identity_folder = identity_folders[path.parent]
        identity: str | None = None
        if match and (has_one_folder or not identity_folder):
            identity = match[1]
        elif identity_folder:
            identity = normalized_name(identity_folder)
        names = folder_names[path.parent]
        camera = next(filter(_CAMERA.fullmatch, names), match[2] if match else None)
        image_split, image_role = next(filter(None, map(part_named, reversed(names))), (split, role))
        sightings.append(Sighting(name_within(path, root), path, camera, image_role, split=image_split, group=identity))
    return sightings


def _from_list(path: Path, split: str, role: int) -> list[Sighting]:
    """Read a list as MSMT17's, with a path, an identity and perhaps a camera on each line."""
    folder_name = "test" if split == "test" else "train"
    folders = [path.parent / folder_name, path.parent / f"mask_{folder_name}_v2", path.parent]
    sightings = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        match = re.fullmatch(r"(.+?)\s+(-?\w+)(?:\s+(\w+))?", line.strip())
        if not match:
            raise DataError(f"{path}, line {number}: it is not a path and an identity.")
        image = locate(match[1], folders)
        if not image:
            raise DataError(f"{path}, line {number}: there is no file {match[1]!r}.")
        camera = match[3]
        if not camera and (name_match := _MSMT_NAME.match(image.name)):
            camera = name_match[1]
        identity = _plain_number(match[2])
        if split == "test" and identity != _JUNK:  # the test identities count from 0 again
            identity = f"test {identity}"
        sightings.append(Sighting(name_within(image, path.parent), image, camera, role, split=split, group=identity))
    return sightings


def _unpadded(name: str) -> str:
    return label_key(name) if name.isdecimal() else name


def _plain_number(text: str) -> str:
    """Return `7` for `0007` and `7.0`, whatever `spelling` says, since the benchmarks pad their numbers."""
    number = re.fullmatch(r"(-?[0-9]{1,18})([.,]0+)?", text)
    return str(int(number[1])) if number else text
