"""A run's seed: the Trainer's `seed=`, or else a stored run's own, or else that of `treadle.seed`, or else 0."""

from contextlib import suppress
from pathlib import Path

from treadle import _seeding
from treadle._checkpoint import tensorfile
from treadle._checkpoint.store import CheckpointStore
from treadle._distributed.world import World
from treadle._run.metadata import failed_before_first_update, read_metadata
from treadle.errors import RunError, require_whole_number


class RunSeed:
    """The seed as its `value`. Without an explicit seed, that is provisional until `resolve` has seen the folder."""

    def __init__(self, explicit_seed: int | None, world: World) -> None:
        self._world = world
        self._is_explicit = explicit_seed is not None
        self.from_script: int | None = None
        """The value of `treadle.seed`, where that is what a new run follows."""
        if self._is_explicit:
            self.value = require_whole_number("seed", explicit_seed, 0)
        else:
            self.from_script = _seeding.script_seed()
            self.value = self.from_script or 0

    def resolve(self, folder: Path | None, *, this_rank_only: bool = False) -> None:
        """Decide the seed for the run in `folder`. Unless `this_rank_only`, all ranks call this and take rank 0's."""
        if self._is_explicit:
            return
        if this_rank_only:
            self.value, self.from_script = self._look_up(folder)
        else:
            self.value, self.from_script = self._world.on_main(lambda: self._look_up(folder))

    def _look_up(self, folder: Path | None) -> tuple[int, int | None]:
        """Return the run's seed, and that of `treadle.seed`."""
        from_script = _seeding.script_seed() if self.from_script is None else self.from_script
        stored = _stored_seed(folder) if folder else None
        if stored is not None:
            return stored, from_script
        return from_script or 0, from_script


def _stored_seed(folder: Path) -> int | None:
    """Return the seed in the newest readable checkpoint. One that cannot be read is for the resume to report."""
    if not folder.is_dir() or failed_before_first_update(read_metadata(folder) or {}):
        return None
    for path in reversed(CheckpointStore(folder).list_checkpoints()):
        with suppress(RunError, TypeError, LookupError, ValueError):
            return int(tensorfile.read(path / "state.safetensors", "identity")["fixed"]["seed"])
    return None
