"""Listing the images for re-identification, with their identities, cameras and roles as query or gallery."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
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
from treadle.recipes.outputs import ReportFiles, Say
from treadle.recipes.splits import SPLIT_OF_WORD
from treadle.recipes.tables import (
    INDIVIDUAL_HEADINGS,
    Row,
    Spelling,
    column_key,
    describe_merges,
    find_columns,
    is_unknown_identity,
    label_key,
    read_rows,
    read_text,
    unify_spellings,
)
from treadle.vision import Sample, label_tables
from treadle.vision.label_tables import (
    SideTable,
    SplitColumns,
    find_side_tables,
    read_unasked,
    split_lists_near,
    table_stem,
    tables_near,
)

# An image's role in scoring, as bits.
QUERY = 1
GALLERY = 2
BOTH = QUERY | GALLERY

_PARTS = {name: (split, BOTH) for name, split in SPLIT_OF_WORD.items()}
_PARTS |= {"query": ("test", QUERY), "probe": ("test", QUERY), "gallery": ("test", GALLERY)}
"""The split and the role that a folder, list or cell stands for."""
_JUNK = "-1"
"""The benchmarks' identity for images that show nobody."""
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
_BASIC_HEADINGS = _HEADINGS | {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "img"),
    "identity": (*_IDENTITY_HEADINGS, *_VAGUE_HEADINGS),
}


@dataclass(frozen=True)
class Sighting(Sample):
    """An image of one individual. Its `group` is its identity."""

    camera: str | None = None
    role: int = BOTH

    def fingerprint_fields(self) -> tuple[object, ...]:
        return self.name, self.group, self.camera, self.role


def list_sightings(
    data: Path,
    say: Say,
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
    if data.is_file():
        sightings = _from_table(data, spelling, basic_tables)
    else:
        sightings = _from_folder(data, say, spelling, basic_tables)
    if spelling == "exact":
        sightings = list(map(_with_plain_numbers, sightings))
    else:
        sightings = _with_unified_spellings(_without_unknown(sightings, report), data, say, known, spelling)
    if junk_count := sum(sighting.group == _JUNK for sighting in sightings):
        say(f"{junk_count:,} image(s) of the identity -1 are junk, and are left out.")
    sightings = [sighting for sighting in sightings if sighting.group != _JUNK]
    if not sightings:
        raise DataError(
            f"{data} holds no images with identities. Put them in a folder per identity, name them as in "
            "7_c2_a.jpg for identity 7 on camera 2, or give a CSV of path, identity and camera."
        )
    return _with_roles(sightings)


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
    sightings: Sequence[Sighting], data: Path, say: Say, known: Collection[str], spelling: Spelling
) -> list[Sighting]:
    written_identities = [sighting.group or "" for sighting in sightings]
    identities = unify_spellings(written_identities, known, spelling=spelling, what=f"identities of {data}")
    cameras = unify_spellings((sighting.camera for sighting in sightings if sighting.camera), spelling="merge")
    for note in describe_merges(identities, "identities") + describe_merges(cameras, "cameras"):
        say(note)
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
    data: Path, say: Say, spelling: Spelling, basic_tables: bool, outer_tables: Sequence[Path] = ()
) -> list[Sighting]:
    """Read a folder's lists, or else its tables, or else its files' names. `outer_tables` lie in the folders above."""
    contents = list_folder(data)
    lists = {path: part for path in contents if path.suffix.lower() == ".txt" and (part := _part(path.stem))}
    all_tables = label_tables.tables_among(contents, basic=basic_tables)
    has_lists = any(split == "train" for split, _ in lists.values())
    tables = [] if has_lists else [table for table in all_tables if _lists_identities(table, basic_tables)]
    if has_lists:
        sightings = [sighting for path, (split, role) in lists.items() for sighting in _from_list(path, split, role)]
    elif len(tables) == 1:
        sightings = _from_table(tables[0], spelling, basic_tables)
    elif tables and not basic_tables:
        sightings = _from_tables_of_splits(tables, spelling)
    else:
        folders = folders_of_images(contents)
        if len(folders) == 1 and not _part(folders[0].name) and folders_of_images(list_folder(folders[0])):
            # An archive unpacks into one more folder.
            return _from_folder(folders[0], say, spelling, basic_tables, [*outer_tables, *all_tables])
        sightings = _from_split_folders(data, folders, say)
    if not basic_tables:
        used = lists if has_lists else tables
        unused = [path for path in (*outer_tables, *tables_near(data), *split_lists_near(data)) if path not in used]
        for table in find_side_tables(unused, sightings):
            _refuse_other_splits(table, sightings)
            _refuse_other_labels(table, sightings, has_named_identities=bool(tables))
    return sightings


def _from_split_folders(data: Path, folders: Sequence[Path], say: Say) -> list[Sighting]:
    """Read those of the folders that are named after splits, or all of `data` if none is."""
    if not any(_part(folder.name) for folder in folders):
        return _from_files(data, data, None, GALLERY if data.name == "bounding_box_test" else BOTH)
    sightings = []
    for folder in folders:
        if part := _part(folder.name):
            sightings += _from_files(folder, data, *part)
        else:
            say(f"{folder} is left out: it is no split.")
    return sightings


def _refuse_other_splits(table: SideTable, sightings: Sequence[Sighting]) -> None:
    """Raise if a table that is not used gives other splits, in its columns or by a name such as `val.csv`."""
    parts = {sighting.image: (sighting.split, sighting.role) for sighting in sightings}
    splits = {sighting.image: sighting.split for sighting in sightings}
    columns = table.split_columns(_PARTS)
    if columns.name_column is not None:
        if not table.agrees(columns.name_column, parts) and not table.agrees(columns.name_column, splits):
            raise _conflict(table, f"its column {table.heading(columns.name_column)}")
    elif columns.flags:
        for row, image in zip(table.rows, table.images(), strict=True):
            word = columns.split_of(table.path, row, splits[image]) or ""
            if _PARTS[word][0] != (splits[image] or "train"):
                raise _conflict(table, f"its column {table.heading(columns.indices[0])}")
    elif part := _part(table_stem(table.path)):
        is_partial = len(table.rows) < len(splits)
        if is_partial and any((splits[image] or "train") != part[0] for image in table.images()):
            raise _conflict(table, "the split in its name")


def _refuse_other_labels(table: SideTable, sightings: Sequence[Sighting], *, has_named_identities: bool) -> None:
    """Raise if a table that is not used has other identities or cameras.

    Args:
        table: It lies beside the data.
        sightings: As the lists, tables or folders give them.
        has_named_identities: They come from a column of identities, so a column under another heading holds none.
    """
    columns = find_columns(table.header, _HEADINGS)
    camera_column = columns.get("camera")
    cameras = {sighting.image: label_key(sighting.camera or "") for sighting in sightings}
    if camera_column is not None and not table.agrees(camera_column, cameras):
        raise _conflict(table, f"its column {table.heading(camera_column)}")
    identity_column = columns.get("identity")
    if identity_column is not None and not label_tables.has_repeated_values(table.rows, identity_column):
        identity_column = None
    if identity_column is None and has_named_identities:
        return
    explained = (camera_column, *table.split_columns(_PARTS).indices)
    identities = {sighting.image: label_key(sighting.group or "") for sighting in sightings}
    as_listed = {image: identity.removeprefix("test ") for image, identity in identities.items()}
    conflict = table.conflicting_column(identities, identity_column, explained)
    if conflict is not None and table.conflicting_column(as_listed, identity_column, explained) is not None:
        raise _conflict(table, f"its column {table.heading(conflict)}")


def _conflict(table: SideTable, what: str) -> DataError:
    return DataError(
        f"{table.path} lists the images, and {what} does not match their folders, names and lists. To use it, give a "
        f"table as the data, with columns called path and identity, and perhaps camera and split. "
        f"{table.how_to_ignore()}"
    )


def _part(name: str) -> tuple[str, int] | None:
    """Return the split and the role in a name such as `query`, `bounding_box_train` or `list_val`."""
    return _PARTS.get(re.sub(r"^(bounding box|image|list) ", "", label_key(name)))


def _from_files(folder: Path, root: Path, split: str | None, role: int) -> list[Sighting]:
    """Take each identity from the image's folder, or from a name as in Market-1501.

    A folder names no identity if it is called after a split or a camera. If it is the only one, the name comes first.
    """
    paths = list(images_under(folder))
    folder_names = {path.parent: path.parent.relative_to(folder).parts for path in paths}
    identity_folders = {
        parent: next((name for name in names if not _part(name) and not _CAMERA.fullmatch(name)), None)
        for parent, names in folder_names.items()
    }
    has_one_folder = len(set(identity_folders.values())) == 1
    sightings = []
    for path in paths:
        match = _MARKET_NAME.match(path.name)
        identity_folder = identity_folders[path.parent]
        if match and (has_one_folder or not identity_folder):
            identity = match[1]
        elif identity_folder:
            identity = normalized_name(identity_folder)
        else:
            raise DataError(f"{path} has no identity: it is in no identity's folder, and not named as in 7_c2_a.jpg.")
        names = folder_names[path.parent]
        camera = next(filter(_CAMERA.fullmatch, names), match[2] if match else None)
        image_split, image_role = next(filter(None, map(_part, reversed(names))), (split, role))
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


def _lists_identities(table: Path, basic_tables: bool) -> bool:
    headings = _BASIC_HEADINGS if basic_tables else _HEADINGS
    return label_tables.body_of(table, read_unasked(table), headings, "path", "identity") is not None


def _from_tables_of_splits(tables: Sequence[Path], spelling: Spelling) -> list[Sighting]:
    """Join tables such as `train.csv`, `query.csv` and `gallery.csv`. Raise if their names do not tell their splits."""
    parts = [part for table in tables if (part := _part(table_stem(table)))]
    if len(set(parts)) < len(tables):
        raise DataError(
            f"Both {tables[0]} and {tables[1]} list images with identities. Give one of them as the data, or name "
            "each after its split: train, val, test, query or gallery."
        )
    return [
        sighting
        for table, part in zip(tables, parts, strict=True)
        for sighting in _from_table(table, spelling, basic_tables=False, table_part=part)
    ]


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


def _from_table(
    table: Path, spelling: Spelling, basic_tables: bool, table_part: tuple[str | None, int] = (None, BOTH)
) -> list[Sighting]:
    """Read a table with a row for each image. `table_part` is the split and the role that its name gives."""
    rows = read_rows(table)
    body = label_tables.body_of(table, rows, _BASIC_HEADINGS if basic_tables else _HEADINGS, "path", "identity")
    if body is None:
        raise label_tables.lacks_columns(table, rows, "path", "identity")
    columns = body.columns
    split_columns = SplitColumns(columns.get("split"), names=_PARTS)
    if not basic_tables:
        columns = columns | {"identity": _identity_column(table, body)}
        split_columns = label_tables.find_split_columns(table, body.header, body.rows, [columns["identity"]], _PARTS)
    first_rows: dict[tuple[str, int], tuple[int, Sighting]] = {}
    for row in body.rows:
        location = f"{table}, line {row.line}"
        name = row.cell(columns["path"])
        image = label_tables.image_of(table, row, name)
        identity = label_tables.name_in(row, columns["identity"], spelling)
        if not identity:
            raise DataError(f"{location}: {name} has no identity.")
        word = split_columns.split_of(table, row, table_part[0])
        is_open = split_columns.name_column is None and word == table_part[0]
        split, role = table_part if is_open or word is None else _PARTS[word]
        camera = label_tables.name_in(row, columns.get("camera"), spelling) or None
        sighting = Sighting(name_within(image, table.parent), image, camera, role, split=split, group=identity)
        line, earlier = first_rows.setdefault((sighting.name, role), (row.line, sighting))
        if line != row.line and _labels_of(earlier) != _labels_of(sighting):
            raise DataError(
                f"{location}: {sighting.name} is also on line {line}, with another identity, camera or split."
            )
    return [sighting for _, sighting in first_rows.values()]


def _labels_of(sighting: Sighting) -> tuple[str | None, ...]:
    return label_key(sighting.group or ""), label_key(sighting.camera or ""), sighting.split


def _unpadded(name: str) -> str:
    return label_key(name) if name.isdecimal() else name


def _plain_number(text: str) -> str:
    """Return `7` for `0007` and `7.0`, whatever `spelling` says, since the benchmarks pad their numbers."""
    number = re.fullmatch(r"(-?[0-9]{1,18})([.,]0+)?", text)
    return str(int(number[1])) if number else text
