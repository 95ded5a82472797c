"""A run's seed: the one that was named, or else a stored run's own, or else that of `treadle.seed`."""

from contextlib import suppress
from pathlib import Path

from treadle import _seeding
from treadle._checkpoint import tensorfile
from treadle._checkpoint.store import CheckpointStore
from treadle._distributed.world import World
from treadle._run.metadata import failed_untrained, read_metadata
from treadle.errors import RunError, whole_number


class RunSeed:
    def __init__(self, named: int | None, world: World) -> None:
        self._named = None if named is None else whole_number("seed", named, 0)
        self._world = world
        self.from_script = _seeding.script_seed() if named is None else None
        """The value of `treadle.seed`, where that is what a new run follows."""
        self.value = (self.from_script if self._named is None else self._named) or 0

    def settle(self, folder: Path | None, *, is_alone: bool = False) -> None:
        """Every rank must call this, unless it `is_alone`. All take rank 0's seed."""

        def find() -> tuple[int, int | None]:
            from_script = _seeding.script_seed() if self.from_script is None else self.from_script
            stored = _stored_seed(folder) if folder else None
            return (from_script or 0) if stored is None else stored, from_script

        if self._named is None:
            self.value, self.from_script = find() if is_alone else self._world.on_main(find)


def _stored_seed(folder: Path) -> int | None:
    """A checkpoint that cannot be read is for the resume to report."""
    if not folder.is_dir() or failed_untrained(read_metadata(folder) or {}):
        return None
    for path in reversed(CheckpointStore(folder).own_checkpoints()):
        with suppress(RunError, TypeError, LookupError, ValueError):
            return int(tensorfile.read(path / "state.safetensors", "identity")["fixed"]["seed"])
    return None
