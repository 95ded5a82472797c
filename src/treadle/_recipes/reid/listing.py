"""Which images there are, with their identities, cameras and roles."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from treadle._formats.headings import INDIVIDUAL_HEADINGS
from treadle._formats.labels import Spelling, describe_merges, is_unknown_identity, label_key, unify_spellings
from treadle._formats.tables import Row, column_key, find_columns, read_rows, read_text
from treadle._recipes.core.splits import SPLITS
from treadle._recipes.image import label_tables, side_tables
from treadle._recipes.image.samples import Report, Sample, Say
from treadle._vision.files import composed, entries, exists, folders_of_images, images_under, locate, name_within
from treadle.errors import DataError

QUERY, GALLERY = 1, 2
BOTH = QUERY | GALLERY

_PARTS = {name: (split, BOTH) for name, split in SPLITS.items()}
_PARTS |= {"query": ("test", QUERY), "probe": ("test", QUERY), "gallery": ("test", GALLERY)}
_MARKET_NAME = re.compile(r"(-?[0-9]{1,18})_c([0-9]{1,9})", re.IGNORECASE)
_CAMERA = re.compile(r"cam(era)?([ _-]?[0-9]+|[ _-][a-z])", re.IGNORECASE)
_MSMT_NAME = re.compile(r"[0-9]+_[0-9]+_([0-9]{1,9})_")
_IDENTITY_HEADINGS = ("identity", "pid", "personid", "individual", "individualid")
_VAGUE_HEADINGS = ("label", "id", "name")
"""Such a column may hold identities, but also species or row numbers."""
_HEADINGS = {
    "path": tuple(heading for heading in label_tables.IMAGE_HEADINGS if heading not in _VAGUE_HEADINGS),
    "identity": (*_IDENTITY_HEADINGS, *INDIVIDUAL_HEADINGS, *_VAGUE_HEADINGS),
    "camera": ("camera", "cam", "camid", "cameraid"),
    "split": label_tables.SPLIT_HEADINGS,
}
_FORMER_HEADINGS = _HEADINGS | {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "img"),
    "identity": (*_IDENTITY_HEADINGS, *_VAGUE_HEADINGS),
}


@dataclass(frozen=True)
class Sighting(Sample):
    """Its `group` is its identity."""

    camera: str | None = None
    role: int = BOTH

    def mark(self) -> tuple[Any, ...]:
        return self.name, self.group, self.camera, self.role


def list_sightings(
    data: Path,
    say: Say,
    *,
    known: Collection[str] = (),
    spelling: Spelling = "auto",
    report: Report = lambda *_: None,
    is_former_run: bool = False,
) -> list[Sighting]:
    """`known` are a run's identities, whose spelling is kept. `report` is told of the images without an identity."""
    if not exists(data):
        raise DataError(f"{data} does not exist. Give a folder of images, or a CSV of path, identity and camera.")
    if data.is_file():
        found = _from_table(data, spelling, is_former_run)
    else:
        found = _from_folder(data, say, spelling, is_former_run)
    if spelling == "exact":
        found = [replace(s, group=_plain(s.group or ""), camera=s.camera and _plain(s.camera)) for s in found]
    else:
        found = _spelt_one_way(_identified(found, report), data, say, known, spelling)
    if junk := sum(own.group == "-1" for own in found):
        say(f"{junk:,} image(s) of the identity -1 are junk, and are left out.")
    found = [own for own in found if own.group != "-1"]
    if not found:
        raise DataError(
            f"{data} holds no images with identities. Put them in a folder per identity, name them as in "
            "7_c2_a.jpg for identity 7 on camera 2, or give a CSV of path, identity and camera."
        )
    if any(own.role == QUERY for own in found):  # beside queries, what is called test is the gallery
        return [replace(own, role=GALLERY) if (own.split, own.role) == ("test", BOTH) else own for own in found]
    return [own if _is_distractor(own) else replace(own, role=BOTH) for own in found]


def _identified(found: Sequence[Sighting], report: Report) -> list[Sighting]:
    """Images of nobody in particular are neither one identity nor each a new one, so they cannot be used."""
    identities = {sighting.group or "" for sighting in found}
    unknown = {name for name in identities if is_unknown_identity(name.removeprefix("test "))}
    report(
        "image(s) have no identity, and are left out unless you pass spelling=exact",
        [f"{sighting.name} ({sighting.group})" for sighting in found if sighting.group in unknown],
    )
    return [sighting for sighting in found if sighting.group not in unknown]


def _spelt_one_way(
    found: Sequence[Sighting], data: Path, say: Say, known: Collection[str], spelling: Spelling
) -> list[Sighting]:
    identities = unify_spellings((s.group or "" for s in found), known, spelling=spelling, what=f"identities of {data}")
    cameras = unify_spellings((s.camera for s in found if s.camera), spelling="merge")
    for note in describe_merges(identities, "identities") + describe_merges(cameras, "cameras"):
        say(note)
    identities = {text: _unpadded(name) for text, name in identities.items()}
    cameras = {text: _unpadded(name) for text, name in cameras.items() if not is_unknown_identity(text)}
    return [replace(s, group=identities[s.group or ""], camera=cameras.get(s.camera or "")) for s in found]


def _is_distractor(own: Sighting) -> bool:
    return own.image.name.startswith("0000_c") and own.image.parent.name == "bounding_box_test"


def _from_folder(
    data: Path, say: Say, spelling: Spelling, is_former_run: bool, outer_tables: Sequence[Path] = ()
) -> list[Sighting]:
    inside = entries(data)
    lists = {path: part for path in inside if path.suffix.lower() == ".txt" and (part := _part(path.stem))}
    if any(split == "train" for split, _ in lists.values()):
        return [own for path, part in lists.items() for own in _from_list(path, *part)]
    all_tables = list(filter(label_tables.is_table_file, inside))
    tables = [table for table in all_tables if _lists_identities(table, is_former_run)]
    if len(tables) == 1:
        return _from_table(tables[0], spelling, is_former_run)
    if tables and not is_former_run:
        return _from_tables_of_splits(tables, spelling)
    folders = folders_of_images(inside)
    parts = {folder: part for folder in folders if (part := _part(folder.name))}
    if len(folders) == 1 and not parts and folders_of_images(entries(folders[0])):
        # An archive unpacks into one more folder.
        return _from_folder(folders[0], say, spelling, is_former_run, [*outer_tables, *all_tables])
    for other in folders if parts else ():
        if other not in parts:
            say(f"{other} is left out: it is no split.")
    whole = {data: (None, GALLERY if data.name == "bounding_box_test" else BOTH)}
    sightings = [own for folder, part in (parts or whole).items() for own in _from_files(folder, data, *part)]
    if not is_former_run:
        for table in side_tables.find_side_tables([*outer_tables, *side_tables.tables_near(data)], sightings):
            _refuse_conflict(table, sightings)
    return sightings


def _refuse_conflict(table: side_tables.SideTable, sightings: Sequence[Sighting]) -> None:
    """Raise if a table that is not used has other identities, cameras or splits than the folders and file names."""
    columns = find_columns(table.header, _HEADINGS)
    identity_column = columns.get("identity")
    if identity_column is not None and not label_tables.has_repeated_values(table.rows, identity_column):
        identity_column = None
    camera_column = columns.get("camera")
    split_column = label_tables.split_column(table.header, table.rows, names=_PARTS)
    identities = {sighting.image: label_key(sighting.group or "") for sighting in sightings}
    cameras = {sighting.image: label_key(sighting.camera or "") for sighting in sightings}
    parts = {sighting.image: (sighting.split, sighting.role) for sighting in sightings}
    conflict = table.conflicting_column(identities, identity_column, explained=(camera_column, split_column))
    if camera_column is not None and not table.agrees(camera_column, cameras):
        conflict = camera_column
    if split_column is not None and not table.agrees(split_column, parts):
        conflict = split_column
    if conflict is not None:
        raise DataError(
            f"{table.path} lists the images, and its column {table.heading(conflict)} does not match their folders "
            f"and names. To use the table, give {table.path} as the data, with columns called path and identity. "
            f"{table.how_to_ignore()}"
        )


def _part(name: str) -> tuple[str, int] | None:
    return _PARTS.get(re.sub(r"^(bounding box|image|list) ", "", label_key(name)))


def _from_files(folder: Path, root: Path, split: str | None, role: int) -> list[Sighting]:
    """A folder names the identity, unless it is the only one, or is called after a split or a camera."""
    found, paths = [], list(images_under(folder))
    above = {path.parent: path.parent.relative_to(folder).parts for path in paths}
    named = {
        own: [name for name in names if not (_part(name) or _CAMERA.fullmatch(name))] for own, names in above.items()
    }
    is_one = len({tuple(names[:1]) for names in named.values()}) == 1
    for path in paths:
        match, names = _MARKET_NAME.match(path.name), named[path.parent]
        if not match and not names:
            raise DataError(f"{path} has no identity: it is in no identity's folder, and not named as in 7_c2_a.jpg.")
        identity = match[1] if match and (is_one or not names) else composed(names[0])
        camera = next(filter(_CAMERA.fullmatch, above[path.parent]), match and match[2])
        own_split, own_role = next(filter(None, map(_part, reversed(above[path.parent]))), (split, role))
        found.append(Sighting(name_within(path, root), path, camera, own_role, split=own_split, group=identity))
    return found


def _from_list(path: Path, split: str, role: int) -> list[Sighting]:
    """MSMT17's, whose test identities count from 0 again."""
    own = "test" if split == "test" else "train"
    folders, found = [path.parent / own, path.parent / f"mask_{own}_v2", path.parent], []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            match = re.fullmatch(r"(.+?)\s+(-?\w+)(?:\s+(\w+))?", line.strip())
            image = match and locate(match[1], folders)
            if not match or not image:
                cause = f"there is no file {match[1]!r}" if match else "it is not a path and an identity"
                raise DataError(f"{path}, line {number}: {cause}.")
            in_name = _MSMT_NAME.match(image.name)
            identity, camera = _plain(match[2]), match[3] or (in_name and in_name[1])
            identity = f"test {identity}" if split == "test" and identity != "-1" else identity
            name = name_within(image, path.parent)
            found.append(Sighting(name, image, camera, role, split=split, group=identity))
    return found


def _lists_identities(table: Path, is_former_run: bool) -> bool:
    headings = _FORMER_HEADINGS if is_former_run else _HEADINGS
    return label_tables.body_of(table, side_tables.read_unasked(table), headings, "path", "identity") is not None


def _from_tables_of_splits(tables: Sequence[Path], spelling: Spelling) -> list[Sighting]:
    """Join tables such as `train.csv`, `query.csv` and `gallery.csv`. Raise if their names do not tell their splits."""
    parts = [part for table in tables if (part := _part(table.stem))]
    if len(set(parts)) < len(tables):
        raise DataError(
            f"Both {tables[0]} and {tables[1]} list images with identities. Give one of them as the data, or name "
            "each after its split: train, val, test, query or gallery."
        )
    return [
        sighting if sighting.split else replace(sighting, split=split, role=role)
        for table, (split, role) in zip(tables, parts, strict=True)
        for sighting in _from_table(table, spelling, is_former_run=False)
    ]


def _columns_by_content(table: Path, body: label_tables.Body) -> dict[str, int]:
    """Return a table's columns, of which the cells decide those that the headings leave open."""
    columns = body.columns | {"identity": _identity_column(table, body)}
    split_column = label_tables.split_column(body.header, body.rows, taken=[columns["identity"]], names=_PARTS)
    if split_column is not None:
        columns["split"] = split_column
    return columns


def _identity_column(table: Path, body: label_tables.Body) -> int:
    """Return the likeliest column of identities. Raise if another one tells apart images that it would join."""
    keys = [column_key(cell) for cell in body.header]
    likeliest = body.columns["identity"]
    if keys[likeliest] in _IDENTITY_HEADINGS:
        return likeliest
    repeating = [column for column in range(len(keys)) if label_tables.has_repeated_values(body.rows, column)]
    candidates = [keys.index(key) for key in _HEADINGS["identity"] if key in keys and keys.index(key) in repeating]
    if candidates:
        likeliest = candidates[0]
        alternatives = [column for column in candidates[1:] if _divides(body.rows, column, likeliest)]
    elif keys[likeliest] in _VAGUE_HEADINGS:  # it may number the rows
        alternatives = [column for column in repeating if column not in body.columns.values()]
    else:
        alternatives = []
    if alternatives:
        raise DataError(
            f"{table}: the identities may be in the column {body.header[likeliest]} or in "
            f"{body.header[alternatives[0]]}. Call the right one identity."
        )
    return likeliest


def _divides(rows: Sequence[Row], column: int, other_column: int) -> bool:
    """Return whether some rows differ in `column` that are alike in `other_column`."""
    pairs = {(label_key(row.cell(other_column)), label_key(row.cell(column))) for row in rows}
    named_pairs = [pair for pair in pairs if not any(map(is_unknown_identity, pair))]
    return len(named_pairs) > len(dict(named_pairs))


def _from_table(table: Path, spelling: Spelling, is_former_run: bool) -> list[Sighting]:
    whole = read_rows(table)
    if not (
        body := label_tables.body_of(table, whole, _FORMER_HEADINGS if is_former_run else _HEADINGS, "path", "identity")
    ):
        raise label_tables.lacks_columns(table, whole, "path", "identity")
    columns = body.columns if is_former_run else _columns_by_content(table, body)
    found: dict[tuple[str, int], tuple[int, Sighting]] = {}
    for row in body.rows:
        place = f"{table}, line {row.line}"
        name, part = row.cell(columns["path"]), row.cell(columns.get("split"))
        identity, camera = (label_tables.name_in(row, columns.get(key), spelling) for key in ("identity", "camera"))
        image = label_tables.image_of(table, row, name)
        if not identity:
            raise DataError(f"{place}: {name} has no identity.")
        if "split" in columns and label_key(part) not in _PARTS:
            raise DataError(f"{place}: the split is {part!r}, not train, val, test, query or gallery.")
        split, role = _PARTS.get(label_key(part), (None, BOTH))
        name = name_within(image, table.parent)
        sighting = Sighting(name, image, camera or None, role, split=split, group=identity)
        line, earlier = found.setdefault((name, role), (row.line, sighting))
        if line != row.line and _meaning(earlier) != _meaning(sighting):
            raise DataError(f"{place}: {name} is also on line {line}, with another identity, camera or split.")
    return [own for _, own in found.values()]


def _meaning(sighting: Sighting) -> tuple[str | None, ...]:
    return label_key(sighting.group or ""), label_key(sighting.camera or ""), sighting.split


def _unpadded(name: str) -> str:
    return label_key(name) if name.isdecimal() else name


def _plain(text: str) -> str:
    """`0007`, `7` and a spreadsheet's `7.0` are one, whatever `spelling` says: the benchmarks pad their numbers."""
    number = re.fullmatch(r"(-?[0-9]{1,18})([.,]0+)?", text)
    return str(int(number[1])) if number else text
