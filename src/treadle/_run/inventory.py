"""`treadle-files.txt`: the files that a run has written, which are the only ones that it replaces or deletes.

A line is added before its file takes its name, so whatever a kill leaves behind is listed. The lines are
`wrote NAME MARK` and `removed NAME`. The mark is the start of a hash of the content, or `any`. The logs and `run.json`
are not listed: a run does not start in a folder where their names are taken.
"""

import hashlib
import math
import re
import threading
from contextlib import suppress
from pathlib import Path

from treadle._run import names
from treadle._run.files import open_to_append, read_json, sync_file, write_file, writing
from treadle._run.guards import require_still_ours
from treadle._run.reading import whole_lines
from treadle.errors import warn

ANY_CONTENT = "any"
_MARK_LENGTH = 16
_HEADING = "# Treadle replaces and deletes only the files that it has listed here.\n"

of_locked_folders: dict[Path, "Inventory"] = {}


def inventory_of(folder: Path) -> "Inventory":
    """The one that all writers of a run share while it has the lock, or else one that is read now."""
    return of_locked_folders.get(folder) or Inventory(folder)


class Inventory:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.path = folder / names.INVENTORY
        self._marks: dict[str, set[str]] = {}
        self._removed: set[str] = set()
        self._warned_of: set[Path] = set()
        self._appending = threading.Lock()  # the checkpoint's writer has a thread of its own
        if self.path.exists():
            for line in whole_lines(self.path):
                self._take_in(line.decode(errors="replace"))
        elif names.is_run(folder):
            self._marks = {self._name(path): {ANY_CONTENT} for path in _guess_files(folder)}

    def ever_wrote(self, path: Path, sha256: str | None = None) -> bool:
        """Whether the run has at any time written this name; with this hash, if one is given."""
        marks = self._marks.get(self._name(path), set())
        return bool(marks if sha256 is None else marks & {ANY_CONTENT, sha256[:_MARK_LENGTH]})

    def lists(self, path: Path) -> bool:
        """Whether the run has written this name, and has not removed it since."""
        return self.ever_wrote(path) and self._name(path) not in self._removed

    def owns(self, path: Path) -> bool:
        """Whether there is a file, and it holds what the run wrote."""
        if not self.lists(path) or not path.is_file():
            return False
        if ANY_CONTENT in self._marks[self._name(path)]:
            return True
        with suppress(OSError), path.open("rb") as file:
            return self.ever_wrote(path, hashlib.file_digest(file, "sha256").hexdigest())
        return False

    def is_foreign(self, path: Path) -> bool:
        return path.exists() and not self.owns(path)

    def add(self, path: Path, sha256: str = ANY_CONTENT, *, durable: bool = True) -> None:
        """Call this before the file takes its name."""
        if not (self.lists(path) and sha256[:_MARK_LENGTH] in self._marks[self._name(path)]):
            self._append(f"wrote {self._name(path)} {sha256[:_MARK_LENGTH]}\n", durable=durable)

    def note_removed(self, path: Path) -> None:
        self._append(f"removed {self._name(path)}\n", durable=False)

    def write_result(self, path: Path, content: bytes, *, durable: bool = True) -> None:
        """Write a file that stops being the run's once somebody changes it."""
        names.refuse_to_overwrite(self._folder, [path] if self.is_foreign(path) else [])
        self.add(path, hashlib.sha256(content).hexdigest(), durable=durable)
        write_file(path, content, durable=durable)

    def write_detail(self, path: Path, content: bytes) -> bool:
        """Write a file that is rewritten often, and that a run can do without. Gives whether it was written."""
        if self.is_foreign(path):
            if path not in self._warned_of:
                self._warned_of.add(path)
                warn(f"{path} is not Treadle's, so it stays as it is. Move it away for the run to write its own.")
            return False
        self.add(path)
        write_file(path, content)
        return True

    def remove(self, path: Path) -> None:
        """Delete a file, if it is the run's."""
        if self.owns(path):
            require_still_ours(path)
            with writing(path):
                path.unlink()
            self.note_removed(path)

    def create(self) -> None:
        """Put the list on the disk, if it is not there. From then on the folder counts as a run."""
        if not self.path.exists():
            lines = [f"wrote {name} {mark}\n" for name, marks in self._marks.items() for mark in marks]
            write_file(self.path, "".join([_HEADING, *lines]).encode(errors="replace"), durable=True)

    def _append(self, line: str, *, durable: bool) -> None:
        require_still_ours(self.path)
        with self._appending, writing(self.path):
            self.create()
            with self.path.open("rb") as file:
                file.seek(max(self.path.stat().st_size - 1, 0))
                is_cut_short = file.read() != b"\n"  # by a full disk or a power cut
            with open_to_append(self.path) as log:
                log.write(b"\n" * is_cut_short + line.encode())
                if durable:
                    sync_file(log)
            self._take_in(line)

    def _take_in(self, line: str) -> None:
        match line.split():
            case ["wrote", name, mark]:
                self._marks.setdefault(name, set()).add(mark)
                self._removed.discard(name)
            case ["removed", name]:
                self._removed.add(name)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()


def _guess_files(folder: Path) -> list[Path]:
    """The files of a run that has no list, as in format 1. What is in doubt is left out."""
    record = read_json(folder / "run.json")
    has_ended = record.get("status") != "running" and isinstance(record.get("step"), int)
    last_step = record["step"] if has_ended else math.inf

    def reached(glob: str, pattern: re.Pattern[str]) -> list[Path]:
        paths = names.matching(folder, glob, pattern)
        return [path for path in paths if int(path.name.removeprefix("step-")[:10]) <= last_step]

    found = [folder / name for name in names.DETAILS if (folder / name).exists()]
    found += reached("pictures/*/step-*", names.PICTURE)
    for name, keys in (("scores.json", {"split", "weights", "scores"}), ("slim.json", {"before", "after"})):
        if keys <= read_json(folder / name).keys():
            found.append(folder / name)
    most_checkpoints = 2 if has_ended else 3  # a kill may have come before the oldest was pruned
    for checkpoint in reached("checkpoints/step-*", names.CHECKPOINT)[-most_checkpoints:]:
        found.append(checkpoint)
        weights = read_json(checkpoint / "manifest.json").get("weights")
        if isinstance(weights, dict):
            found += [folder / "weights" / name for name in weights if names.WEIGHTS.fullmatch(name)]
    return found
