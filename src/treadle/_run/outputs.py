"""Writing a command's outputs (predictions, pictures, charts, pages, ONNX files) without overwriting the user's files.

Beside each output lies a hidden record, `.NAME.treadle`, with the hash of each of its files. A file is Treadle's while
it has that hash. Only such files are replaced or deleted, and they are never taken for data.
"""

import hashlib
import json
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import IO

from treadle._migration.folder import unrecorded_outputs
from treadle._run import names
from treadle._run.files import FileWriter, atomic_write, make_folder, require_local
from treadle._run.reading import complete_lines
from treadle.errors import RunError, SettingError

PREDICTIONS_MARKER = ".treadle-predictions"
"""Marks a folder that Treadle made for predicted images. Their record lies in the folder above."""
RECORD_SUFFIX = ".treadle"
STAGING_SUFFIX = ".treadle-partial"

_RECORD_LINE = re.compile(rb'([0-9a-f]{64}) (".+")\n')
_NAMES_IN_A_RUN = {
    *names.FOLDERS,
    *names.COMMAND_FOLDERS,
    *names.LOGS,
    *names.DETAILS,
    *names.RESULTS,
    names.SAMPLES_TABLE,
    *names.TRACKERS,
    names.JOB,
    names.INVENTORY,
    names.OWNER,
    names.REPORT,
    names.METADATA,
    names.LOCK,
}
_NAMES_IN_A_SWEEP = {names.SWEEP, names.LOCK, names.OWNER, names.REPORT}
_PICTURES = "pictures"
_MAX_SEARCH_DEPTH = 4


def record_path(folder: Path, output: str) -> Path:
    return folder / f".{output}{RECORD_SUFFIX}"


def read_record(record: Path) -> Iterator[tuple[str, str]]:
    """Yield the name and the hash of each file in a record. Names that lead out of its folder are skipped."""
    with suppress(RunError):
        for line in complete_lines(record):
            with suppress(ValueError):
                if match := _RECORD_LINE.fullmatch(line):
                    name = json.loads(match[2])
                    if _stays_inside(name):
                        yield name, match[1].decode()


def _stays_inside(name: str) -> bool:
    path = Path(name)
    return not path.anchor and ".." not in path.parts and "\0" not in name


def write_record(record: Path, hashes: Iterable[tuple[str, str]]) -> None:
    with atomic_write(record) as file:
        file.writelines(f"{sha256} {json.dumps(name)}\n".encode() for name, sha256 in hashes)


def is_plain_file(folder: Path, name: str) -> bool:
    """Return whether `name` is a file in the folder, and neither it nor a subfolder on its way is a link."""
    file_and_parents = (Path(name), *Path(name).parents[:-1])
    return (folder / name).is_file() and not any((folder / path).is_symlink() for path in file_and_parents)


def file_hash(folder: Path, name: str) -> str | None:
    """Return the SHA-256 of a file, or None if it is missing, unreadable or behind a link."""
    with suppress(OSError):
        if is_plain_file(folder, name):
            with (folder / name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def unedited_outputs(folder: Path, file_names: Iterable[str]) -> set[str]:
    """Return those of the names whose files still hold what Treadle wrote there as an output."""
    candidates = set(file_names)
    if not candidates:
        return set()
    unedited_names = set()
    for record in folder.glob(f".*{RECORD_SUFFIX}"):
        for name, sha256 in read_record(record):
            if name in candidates and file_hash(folder, name) == sha256:
                unedited_names.add(name)
    return unedited_names


def require_writable_names(folder: Path, file_names: Iterable[str]) -> None:
    """Raise `SettingError` unless each name is unused, or is that of an empty file or of an unedited output."""
    existing = [name for name in file_names if _holds_something(folder / name)]
    output_names = unedited_outputs(folder, existing)
    for name in existing:
        if name not in output_names:
            raise SettingError(
                f"This would overwrite {folder / name}, which Treadle did not write, or which was changed since. "
                "Move it away, or name another place."
            )


def require_replaceable(path: Path) -> None:
    """Raise `SettingError` if writing to `path` would overwrite a file of the user's."""
    require_local(path, "An output")
    require_writable_names(path.parent, [path.name])


def write_output(path: Path, content: bytes) -> None:
    """Write an output of one file. A kill leaves the old file or the new one, and either is known as Treadle's."""

    def write(file: IO[bytes]) -> str:
        file.write(content)
        return hashlib.sha256(content).hexdigest()

    stream_output(path, write)


def stream_output(path: Path, write: FileWriter) -> None:
    """Do as `write_output`, for a content that is too large to copy in memory."""
    require_replaceable(path)
    make_folder(path.parent)
    record = record_path(path.parent, path.name)
    with atomic_write(path) as file:
        new_entry = (path.name, write(file))
        write_record(record, [*read_record(record), new_entry])
    write_record(record, [new_entry])


def without_outputs(folder: Path, entries: Sequence[str]) -> list[str]:
    """Return a folder's `entries` without its outputs, a run's own files, and subfolders that hold nothing else."""
    return list(_not_outputs(folder, entries, 0))


def outputs_among(paths: Iterable[Path]) -> set[Path]:
    """Return those of the files that are unedited outputs. A shell's pattern may have brought them along."""
    names_by_folder = defaultdict(list)
    for path in paths:
        names_by_folder[path.parent].append(path.name)
    outputs: set[Path] = set()
    for folder, file_names in names_by_folder.items():
        output_names = unedited_outputs(folder, file_names) | _unedited_predictions(folder, file_names)
        outputs.update(folder / name for name in output_names)
    return outputs


def _not_outputs(folder: Path, entries: Sequence[str], depth: int) -> Iterator[str]:
    output_names = _files_of_run(folder, entries) | _unedited_predictions(folder, entries)
    if any(name.endswith(RECORD_SUFFIX) for name in entries):
        output_names |= unedited_outputs(folder, entries)
    for name in entries:
        if name in output_names:
            continue
        if name.startswith(".") or not _is_output_folder(folder / name, depth):
            yield name


def _is_output_folder(path: Path, depth: int) -> bool:
    """Return whether `path` is a folder that holds outputs, and nothing of the user's."""
    try:
        entries = os.listdir(path)  # noqa: PTH208
    except OSError:  # a file, or a folder whose reader will name the cause
        return False
    if not any(not name.startswith(".") or name.endswith(STAGING_SUFFIX) for name in entries):
        return False
    if depth >= _MAX_SEARCH_DEPTH and not (
        PREDICTIONS_MARKER in entries or _lists_a_run(entries) or _lists_a_sweep(entries)
    ):
        return False
    return all(name.startswith(".") for name in _not_outputs(path, entries, depth + 1))


def _files_of_run(folder: Path, entries: Sequence[str]) -> set[str]:
    """Return the names that a run or a sweep uses in this folder. The user's data may lie beside them."""
    if _lists_a_run(entries):
        run_names = _NAMES_IN_A_RUN | unrecorded_outputs(set(entries))
        if _holds_other_pictures(folder / _PICTURES):
            run_names.remove(_PICTURES)
        return run_names
    if _lists_a_sweep(entries):
        return _NAMES_IN_A_SWEEP
    if folder.parent.name == _PICTURES and names.is_run(folder.parent.parent):
        return set(filter(names.PICTURE.fullmatch, entries))
    return set()


def _holds_other_pictures(pictures: Path) -> bool:
    """Return whether a run's `pictures/` has files that are not named like the run's."""
    for _, _, file_names in os.walk(pictures):
        if any(not name.startswith(".") and not names.PICTURE.fullmatch(name) for name in file_names):
            return True
    return False


def _unedited_predictions(folder: Path, entries: Sequence[str]) -> set[str]:
    """Return the entries that are predicted images, as Treadle wrote them.

    One that was corrected is the user's. So is a copy of their folder, which has left the record behind.
    """
    folder = folder.absolute()
    marked = next((path for path in (folder, *folder.parents) if os.path.lexists(path / PREDICTIONS_MARKER)), None)
    if marked is None:
        return set()
    destination = marked.parent
    unedited_names = set()
    for record in destination.glob(f".*{RECORD_SUFFIX}"):
        with suppress(OSError):
            status = record.stat()
            hashes = _hashes_in(record, (status.st_ino, status.st_size, status.st_mtime_ns))
            for entry in entries:
                name = (folder / entry).relative_to(destination).as_posix()
                if name in hashes and file_hash(destination, name) == hashes[name]:
                    unedited_names.add(entry)
    return unedited_names


@lru_cache(maxsize=4)
def _hashes_in(record: Path, version: tuple[int, ...]) -> dict[str, str]:
    """Return a record's hashes by name. Each subfolder asks, so they are cached until the file's `version` changes."""
    return dict(read_record(record))


def _lists_a_run(entries: Sequence[str]) -> bool:
    return names.INVENTORY in entries or (names.METADATA in entries and "log.txt" in entries)


def _lists_a_sweep(entries: Sequence[str]) -> bool:
    return names.SWEEP in entries and names.LOCK in entries


def _holds_something(path: Path) -> bool:
    """Return whether anything but an empty file is at `path`."""
    if path.is_symlink():
        return True
    return path.exists() and (not path.is_file() or path.stat().st_size > 0)
