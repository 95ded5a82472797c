"""A run's `weights/`: the files of its labelled weights, and their index in a run that saves no checkpoints."""

from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from treadle._checkpoint.manifest import encode_manifest, read_weights_index
from treadle._migration import FORMAT
from treadle._run import names
from treadle._run.files import (
    FileWriter,
    atomic_write,
    make_folder,
    reporting_write_errors,
    size_and_time,
    write_atomically,
)
from treadle._run.guards import require_still_ours
from treadle._run.inventory import inventory_of


class WeightsFolder:
    """Writes and deletes the files in `weights/`, and leaves the user's alone."""

    def __init__(self, run: Path) -> None:
        self._run = run
        self.path = run / "weights"
        self._index = self.path / names.WEIGHTS_INDEX
        self.written: dict[str, tuple[int, int]] = {}
        """The size and time of each file that this object wrote, which spares hashing it before it goes."""

    def free_name(self, step: int, suffix: str, taken: Collection[str]) -> str:
        """Return a name for this step's weights that is not among `taken`, and not that of a file of the user's."""
        inventory = inventory_of(self._run)
        candidates = names.numbered(self.path / f"step-{step:010d}{suffix}.safetensors")
        return next(path.name for path in candidates if path.name not in taken and not inventory.is_foreign(path))

    def write(self, name: str, write: FileWriter) -> str:
        """Write a file atomically, and return its SHA-256."""
        inventory = inventory_of(self._run)
        path = self.path / name
        inventory.refuse_if_foreign(path)
        make_folder(self.path)
        with atomic_write(path) as file:
            sha256 = write(file)
            inventory.add(path, sha256)
        with reporting_write_errors(path):
            self.written[name] = size_and_time(path)
        return sha256

    def move_in(self, name: str, sha256: str, move: Callable[[Path], None]) -> None:
        """Add a file that is written already. `move` moves it to the path that it is given."""
        inventory = inventory_of(self._run)
        path = self.path / name
        inventory.refuse_if_foreign(path)
        with reporting_write_errors(path):
            inventory.add(path, sha256)
            move(path)
            self.written[name] = size_and_time(path)

    def remove_all_but(self, needed: Collection[str]) -> None:
        """Delete the run's weights whose names are not in `needed`."""
        inventory = inventory_of(self._run)
        for path in names.matching(self.path, "step-*", names.WEIGHTS):
            if path.name in needed:
                continue
            if self.written.pop(path.name, None) == size_and_time(path):
                require_still_ours(path)
                path.unlink()
                inventory.note_removed(path)
            else:
                inventory.remove(path)

    def read_index(self) -> dict[str, Any] | None:
        """Return the index, or None if there is none. Raise `DamagedCheckpointError` if it is damaged."""
        return read_weights_index(self._index) if self._index.exists() else None

    def write_index(self, step: int, fields: Mapping[str, object]) -> None:
        inventory = inventory_of(self._run)
        inventory.refuse_if_foreign(self._index)
        inventory.add(self._index)
        write_atomically(self._index, encode_manifest({"format": FORMAT, "step": step, **fields}), durable=True)

    def remove_index(self) -> bool:
        """Delete the index, and return whether there was one."""
        existed = self._index.exists()
        inventory_of(self._run).remove(self._index)
        return existed
