"""What a command writes where the user says: predictions, pictures, charts, pages and ONNX files.

Beside each output lies a hidden record, `.NAME.treadle`, with the hash of each of its files. A file is Treadle's while
it has that hash. Only such files are replaced or deleted, and they are never taken for data.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from treadle._run import names
from treadle._run.files import make_folder, replacing, write_file
from treadle._run.reading import whole_lines
from treadle.errors import RunError, SettingError

PREDICTED = ".treadle-predictions"
"""Marks a folder that Treadle made for predicted images."""
RECORD_SUFFIX = ".treadle"
STAGING_SUFFIX = ".treadle-partial"

_RECORD_LINE = re.compile(rb'([0-9a-f]{64}) (".+")\n')
_OF_A_RUN = {
    *names.FOLDERS,
    *names.COMMAND_FOLDERS,
    *names.LOGS,
    *names.DETAILS,
    *names.RESULTS,
    *(names.INVENTORY, names.OWNER, names.REPORT, "run.json", "lock"),
}
_DEEPEST_LOOK = 4


def record_path(folder: Path, output: str) -> Path:
    return folder / f".{output}{RECORD_SUFFIX}"


def recorded(record: Path) -> Iterator[tuple[str, str]]:
    """Each file's name within the record's folder, and its hash. A stranger's record names nothing outside."""
    with suppress(RunError):
        for line in whole_lines(record):
            with suppress(ValueError):
                if match := _RECORD_LINE.fullmatch(line):
                    name = json.loads(match[2])
                    if not Path(name).anchor and ".." not in Path(name).parts and "\0" not in name:
                        yield name, match[1].decode()


def write_record(record: Path, hashes: Iterable[tuple[str, str]]) -> None:
    with replacing(record) as file:
        file.writelines(f"{sha256} {json.dumps(name)}\n".encode() for name, sha256 in hashes)


def is_plain_file(folder: Path, name: str) -> bool:
    """Whether it is a file that is reached by no link within the folder."""
    steps = (Path(name), *Path(name).parents[:-1])
    return (folder / name).is_file() and not any((folder / step).is_symlink() for step in steps)


def hash_of(folder: Path, name: str) -> str | None:
    with suppress(OSError):
        if is_plain_file(folder, name):
            with (folder / name).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def unedited(folder: Path, wanted: Iterable[str]) -> set[str]:
    """Those of the names whose files hold what some output in the folder wrote."""
    candidates = set(wanted)
    return {
        name
        for record in (folder.glob(f".*{RECORD_SUFFIX}") if candidates else ())
        for name, sha256 in recorded(record)
        if name in candidates and hash_of(folder, name) == sha256
    }


def require_free(folder: Path, wanted: Iterable[str]) -> None:
    """Refuse unless each name is unused, or is that of an empty file or of an unedited output."""
    taken = [name for name in wanted if _holds_something(folder / name)]
    ours = unedited(folder, taken)
    for name in taken:
        if name not in ours:
            raise SettingError(
                f"This would overwrite {folder / name}, which Treadle did not write, or which was changed since. "
                "Move it away, or name another place."
            )


def require_replaceable(path: Path) -> None:
    require_free(path.parent, [path.name])


def write_output(path: Path, content: bytes) -> None:
    """Write an output of one file. A kill leaves the old file or the new one, and either is known as Treadle's."""
    require_replaceable(path)
    make_folder(path.parent)
    record = record_path(path.parent, path.name)
    new = (path.name, hashlib.sha256(content).hexdigest())
    write_record(record, [*recorded(record), new])
    write_file(path, content, durable=True)
    write_record(record, [new])


def without_outputs(folder: Path, listed: Sequence[str]) -> list[str]:
    """A folder's names, without the outputs, runs and sweeps in it, and the folders that hold nothing else."""
    return list(_not_outputs(folder, listed, 0))


def _not_outputs(folder: Path, listed: Sequence[str], depth: int) -> Iterator[str]:
    ours = unedited(folder, listed) if any(name.endswith(RECORD_SUFFIX) for name in listed) else set()
    if _is_run(listed):
        ours |= _OF_A_RUN
    for name in listed:
        if name not in ours and (name.startswith(".") or not _is_output_folder(folder / name, depth)):
            yield name


def _is_output_folder(path: Path, depth: int) -> bool:
    try:
        listed = os.listdir(path)  # noqa: PTH208
    except OSError:  # a file, or a folder whose reader will name the cause
        return False
    if PREDICTED in listed or _is_run(listed) or {"sweep.json", "lock"} <= set(listed):
        return True
    has_content = any(not name.startswith(".") or name.endswith(STAGING_SUFFIX) for name in listed)
    if not has_content or depth == _DEEPEST_LOOK:
        return False
    return all(name.startswith(".") for name in _not_outputs(path, listed, depth + 1))


def _is_run(listed: Sequence[str]) -> bool:
    return names.INVENTORY in listed or ("run.json" in listed and "log.txt" in listed)


def _holds_something(path: Path) -> bool:
    return path.is_symlink() or (path.exists() and (not path.is_file() or path.stat().st_size > 0))
