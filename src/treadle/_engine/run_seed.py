"""A run's seed: the Trainer's `seed=`, a stored run's own or its parent's, that of `treadle.seed`, or else 0."""

from contextlib import suppress
from pathlib import Path

from treadle import _seeding
from treadle._distributed.world import World
from treadle._engine.stored_state import peek_state
from treadle._remote import reading
from treadle._remote.location import locate
from treadle._run.metadata import failed_before_first_update, read_metadata
from treadle.errors import require_whole_number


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

    def resolve(self, folder: Path | None, parent: Path | None = None, *, this_rank_only: bool = False) -> None:
        """Decide the seed for the run in `folder`, which may be about to branch from the run or checkpoint `parent`.

        Unless `this_rank_only`, all ranks call this and take rank 0's.
        """
        if self._is_explicit:
            return
        if this_rank_only:
            self.value, self.from_script = self._look_up(folder, parent)
        else:
            self.value, self.from_script = self._world.on_main(lambda: self._look_up(folder, parent))

    def _look_up(self, folder: Path | None, parent: Path | None) -> tuple[int, int | None]:
        """Return the run's seed, and that of `treadle.seed`."""
        from_script = _seeding.script_seed() if self.from_script is None else self.from_script
        is_branch = parent is not None and (parent.exists() or locate(parent) is not None)
        if folder:
            with reading.fetched(folder, reading.STATE) as run:
                stored = None if _may_start_afresh(run, is_branch=is_branch) else _stored_seed(run)
            if stored is not None:
                return stored, from_script
        parent_seed = _stored_seed(parent) if parent else None
        if parent and parent_seed is not None:
            parent_script_seed = peek_state(parent, "script seed")
            asks_for_other_seed = None not in (from_script, parent_script_seed) and from_script != parent_script_seed
            if not asks_for_other_seed:
                return parent_seed, from_script
        return from_script or 0, from_script


def _may_start_afresh(folder: Path, *, is_branch: bool) -> bool:
    metadata = (read_metadata(folder) if folder.is_dir() else None) or {}
    return failed_before_first_update(metadata) and (is_branch or "parent" not in metadata)


def _stored_seed(source: Path) -> int | None:
    with suppress(TypeError, LookupError, ValueError):
        return int(peek_state(source, "identity")["fixed"]["seed"])
    return None
