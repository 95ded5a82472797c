"""The inventory, `treadle-files.txt`: the files that a run has written, and so the only ones it may replace or delete.

A line is added before its file takes its name, so whatever a kill leaves behind is listed. The lines are
`wrote NAME DIGEST` and `removed NAME`. The digest is the start of the content's SHA-256, or `any`. The logs and
`run.json` are not listed: a run does not start in a folder where their names are taken.
"""

import hashlib
import threading
from contextlib import suppress
from pathlib import Path

from treadle._migration.folder import guess_written_files
from treadle._run import names
from treadle._run.files import open_to_append, read_optional_json, reporting_write_errors, sync_file, write_atomically
from treadle._run.guards import require_still_ours
from treadle._run.reading import complete_lines
from treadle.errors import warn

_ANY_CONTENT = "any"
_DIGEST_LENGTH = 16
_HEADING = "# Treadle replaces and deletes only the files that it has listed here.\n"

shared_inventories: dict[Path, "Inventory"] = {}
"""The inventory of each run whose lock this process holds."""


def inventory_of(folder: Path) -> "Inventory":
    """Return the inventory that all writers share while the run is locked, or else read it from the disk."""
    return shared_inventories.get(folder) or Inventory(folder)


class Inventory:
    """Tells a run's own files from the user's, and writes and deletes files without touching the user's."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path = folder / names.INVENTORY
        self._digests: dict[str, set[str]] = {}
        """For each file's name, the digests of all that the run has written under it."""
        self._removed: set[str] = set()
        self._warned_of: set[Path] = set()
        self._append_lock = threading.Lock()  # the checkpoint writer has a thread of its own
        if self._path.exists():
            for line in complete_lines(self._path):
                self._apply_line(line.decode(errors="replace"))
        elif names.is_run(folder):
            for path in guess_written_files(folder, read_optional_json):
                self._digests[self._name(path)] = {_ANY_CONTENT}

    def ever_wrote(self, path: Path, sha256: str | None = None) -> bool:
        """Return whether the run has at any time written this name; with this hash, if one is given."""
        digests = self._digests.get(self._name(path), set())
        if sha256 is None:
            return bool(digests)
        return _ANY_CONTENT in digests or sha256[:_DIGEST_LENGTH] in digests

    def is_listed(self, path: Path) -> bool:
        """Return whether the run has written this name, and has not removed it since."""
        return self.ever_wrote(path) and self._name(path) not in self._removed

    def owns(self, path: Path) -> bool:
        """Return whether the file exists, and holds what the run wrote."""
        if not self.is_listed(path) or not path.is_file():
            return False
        if _ANY_CONTENT in self._digests[self._name(path)]:
            return True
        with suppress(OSError), path.open("rb") as file:
            return self.ever_wrote(path, hashlib.file_digest(file, "sha256").hexdigest())
        return False

    def is_foreign(self, path: Path) -> bool:
        """Return whether something is at `path` that the run did not write, or that was changed since."""
        return path.exists() and not self.owns(path)

    def refuse_if_foreign(self, path: Path) -> None:
        if self.is_foreign(path):
            names.refuse_to_overwrite(self._folder, [path])

    def add(self, path: Path, sha256: str = _ANY_CONTENT, *, durable: bool = True) -> None:
        """List a file. Call this before the file takes its name."""
        name = self._name(path)
        digest = sha256[:_DIGEST_LENGTH]
        if not (self.is_listed(path) and digest in self._digests[name]):
            self._append(f"wrote {name} {digest}\n", durable=durable)

    def note_removed(self, path: Path) -> None:
        self._append(f"removed {self._name(path)}\n", durable=False)

    def write_result(self, path: Path, content: bytes, *, durable: bool = True) -> None:
        """Write a file and list its hash, so that it stops being the run's once somebody changes it."""
        self.refuse_if_foreign(path)
        self.add(path, hashlib.sha256(content).hexdigest(), durable=durable)
        write_atomically(path, content, durable=durable)

    def write_detail(self, path: Path, content: bytes) -> bool:
        """Write a file that is rewritten often, and that a run can do without. Return whether it was written."""
        if self.is_foreign(path):
            if path not in self._warned_of:
                self._warned_of.add(path)
                warn(f"{path} is not Treadle's, so it stays as it is. Move it away for the run to write its own.")
            return False
        self.add(path)
        write_atomically(path, content)
        return True

    def remove(self, path: Path) -> None:
        """Delete a file, if it is the run's."""
        if self.owns(path):
            require_still_ours(path)
            with reporting_write_errors(path):
                path.unlink()
            self.note_removed(path)

    def create(self) -> None:
        """Write the inventory, if it is not on the disk yet. From then on the folder counts as a run."""
        if self._path.exists():
            return
        lines = [_HEADING]
        for name, digests in self._digests.items():
            lines += [f"wrote {name} {digest}\n" for digest in digests]
        write_atomically(self._path, "".join(lines).encode(errors="replace"), durable=True)

    def _append(self, line: str, *, durable: bool) -> None:
        require_still_ours(self._path)
        with self._append_lock, reporting_write_errors(self._path):
            self.create()
            separator = b"" if self._ends_with_newline() else b"\n"  # a full disk or a power cut may have cut it short
            with open_to_append(self._path) as log:
                require_still_ours(self._path)  # the folder may have been replaced just before the file was opened
                log.write(separator + line.encode())
                if durable:
                    sync_file(log)
            self._apply_line(line)

    def _ends_with_newline(self) -> bool:
        with self._path.open("rb") as file:
            file.seek(max(self._path.stat().st_size - 1, 0))
            return file.read() == b"\n"

    def _apply_line(self, line: str) -> None:
        match line.split():
            case ["wrote", name, digest]:
                self._digests.setdefault(name, set()).add(digest)
                self._removed.discard(name)
            case ["removed", name]:
                self._removed.add(name)

    def _name(self, path: Path) -> str:
        return path.relative_to(self._folder).as_posix()
