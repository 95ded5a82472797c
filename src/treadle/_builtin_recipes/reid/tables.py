"""Reading tables of images and identities, and refusing those beside the data that contradict it."""

from collections.abc import Sequence
from pathlib import Path

from treadle.errors import DataError
from treadle.recipes.files import name_within
from treadle.recipes.tables import (
    HEADINGS,
    Row,
    Spelling,
    Table,
    column_key,
    is_unknown_identity,
    label_key,
    table_stem,
)
from treadle.vision.tables import ImageTable, SideTable

from .sighting import BOTH, PARTS, Sighting, part_named

_IDENTITY_HEADINGS = ("identity", "pid", "personid", "individual", "individualid")
_VAGUE_HEADINGS = ("label", "id", "name")
"""Such a column may hold identities, but also species or row numbers."""
_HEADINGS = {
    "path": tuple(heading for heading in HEADINGS["image"] if heading not in _VAGUE_HEADINGS),
    "identity": (*_IDENTITY_HEADINGS, *HEADINGS["individual"], *_VAGUE_HEADINGS),
    "camera": ("camera", "cam", "camid", "cameraid"),
    "split": HEADINGS["split"],
}
_BASIC_HEADINGS = _HEADINGS | {
    "path": ("path", "filepath", "imagepath", "file", "filename", "image", "img"),
    "identity": (*_IDENTITY_HEADINGS, *_VAGUE_HEADINGS),
}


def lists_identities(table: Path, basic_tables: bool) -> bool:
    """Return whether a table has a column of images and one of identities."""
    headings = _BASIC_HEADINGS if basic_tables else _HEADINGS
    return Table.read(table, unasked=True).find_header(headings, "path", "identity") is not None


def from_table(
    path: Path, spelling: Spelling, basic_tables: bool, table_part: tuple[str | None, int] = (None, BOTH)
) -> list[Sighting]:
    """Read a table with a row for each image. `table_part` is the split and the role that its name gives."""
    whole = ImageTable.read(path, basic=basic_tables)
    table = whole.find_header(_BASIC_HEADINGS if basic_tables else _HEADINGS, "path", "identity")
    if table is None:
        raise whole.no_header_error("path", "identity")
    columns = dict(table.columns)
    if not basic_tables:
        columns["identity"] = _identity_column(table)
    split_columns = table.split_columns([columns["identity"]], PARTS)
    first_rows: dict[tuple[str, int], tuple[int, Sighting]] = {}
    for row in table.rows:
        location = f"{path}, line {row.line}"
        name = row.cell(columns["path"])
        image = table.image_of(row, columns["path"])
        identity = row.label(columns["identity"], spelling)
        if not identity:
            raise DataError(f"{location}: {name} has no identity.")
        word = split_columns.split_of(row, table_part[0])
        is_open = split_columns.name_column is None and word == table_part[0]
        split, role = table_part if is_open or word is None else PARTS[word]
        camera = row.label(columns.get("camera"), spelling) or None
        sighting = Sighting(name_within(image, path.parent), image, camera, role, split=split, group=identity)
        line, earlier = first_rows.setdefault((sighting.name, role), (row.line, sighting))
        if line != row.line and _labels_of(earlier) != _labels_of(sighting):
            raise DataError(
                f"{location}: {sighting.name} is also on line {line}, with another identity, camera or split."
            )
    return [sighting for _, sighting in first_rows.values()]


def from_tables_of_splits(tables: Sequence[Path], spelling: Spelling) -> list[Sighting]:
    """Join tables such as `train.csv`, `query.csv` and `gallery.csv`. Raise if their names do not tell their splits."""
    parts = [part for table in tables if (part := part_named(table_stem(table)))]
    if len(set(parts)) < len(tables):
        raise DataError(
            f"Both {tables[0]} and {tables[1]} list images with identities. Give one of them as the data, or name "
            "each after its split: train, val, test, query or gallery."
        )
    return [
        sighting
        for table, part in zip(tables, parts, strict=True)
        for sighting in from_table(table, spelling, basic_tables=False, table_part=part)
    ]


def refuse_other_splits(table: SideTable, sightings: Sequence[Sighting]) -> None:
    """Raise if a table that is not used gives other splits, in its columns or by a name such as `val.csv`."""
    parts = {sighting.image: (sighting.split, sighting.role) for sighting in sightings}
    splits = {sighting.image: sighting.split for sighting in sightings}
    columns = table.split_columns(names=PARTS)
    if columns.name_column is not None:
        if not table.agrees(columns.name_column, parts) and not table.agrees(columns.name_column, splits):
            raise _conflict(table, f"its column {table.heading(columns.name_column)}")
    elif columns.flags:
        for row, image in zip(table.rows, table.images(), strict=True):
            word = columns.split_of(row, splits[image]) or ""
            if PARTS[word][0] != (splits[image] or "train"):
                raise _conflict(table, f"its column {table.heading(columns.indices[0])}")
    elif part := part_named(table_stem(table.path)):
        is_partial = len(table.rows) < len(splits)
        if is_partial and any((splits[image] or "train") != part[0] for image in table.images()):
            raise _conflict(table, "the split in its name")


def refuse_other_labels(table: SideTable, sightings: Sequence[Sighting], *, has_named_identities: bool) -> None:
    """Raise if a table that is not used has other identities or cameras.

    Args:
        table: It lies beside the data.
        sightings: As the lists, tables or folders give them.
        has_named_identities: They come from a column of identities, so a column under another heading holds none.
    """
    columns = table.find_columns(_HEADINGS)
    camera_column = columns.get("camera")
    cameras = {sighting.image: label_key(sighting.camera or "") for sighting in sightings}
    if camera_column is not None and not table.agrees(camera_column, cameras):
        raise _conflict(table, f"its column {table.heading(camera_column)}")
    identity_column = columns.get("identity")
    if identity_column is not None and not table.has_repeated_values(identity_column):
        identity_column = None
    if identity_column is None and has_named_identities:
        return
    explained = (camera_column, *table.split_columns(names=PARTS).indices)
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


def _identity_column(table: Table) -> int:
    """Return the likeliest column of identities. Raise if another one tells apart images that it would join."""
    keys = [column_key(cell) for cell in table.header]
    likeliest = table.columns["identity"]
    if keys[likeliest] in _IDENTITY_HEADINGS:
        return likeliest
    repeating = [column for column in range(len(keys)) if table.has_repeated_values(column)]
    candidates = [keys.index(key) for key in _HEADINGS["identity"] if key in keys and keys.index(key) in repeating]
    if candidates:
        likeliest = candidates[0]
        alternatives = [column for column in candidates[1:] if _divides(table.rows, column, likeliest)]
    elif keys[likeliest] in _VAGUE_HEADINGS:  # it may number the rows
        alternatives = [column for column in repeating if column not in table.columns.values()]
    else:
        alternatives = []
    if alternatives:
        raise DataError(
            f"{table.path}: the identities may be in the column {table.header[likeliest]} or in "
            f"{table.header[alternatives[0]]}. Call the right one identity."
        )
    return likeliest


def _divides(rows: Sequence[Row], column: int, other_column: int) -> bool:
    """Return whether some rows differ in `column` that are alike in `other_column`."""
    pairs = {(label_key(row.cell(other_column)), label_key(row.cell(column))) for row in rows}
    named_pairs = [pair for pair in pairs if not any(map(is_unknown_identity, pair))]
    return len(named_pairs) > len(dict(named_pairs))


def _labels_of(sighting: Sighting) -> tuple[str | None, ...]:
    return label_key(sighting.group or ""), label_key(sighting.camera or ""), sighting.split
