"""Whether a `fit` was given the same data as the run had, as far as a sample of each set's content can tell."""

from typing import NamedTuple

from treadle._data.fingerprints.content import ContentFingerprint, content_fingerprint, same_content
from treadle._distributed.world import World
from treadle._engine.plan import FitPlan

ContentBySet = dict[str, ContentFingerprint | None]
"""By the name of the set: `train`, `val` and so on."""


class _SampledSet(NamedTuple):
    dataset: object
    sampler_indices: object
    content: ContentFingerprint | None


class DataSignature:
    """A fingerprint of each data set. Each is sampled once, before the run has had a chance to change it."""

    def __init__(self, world: World) -> None:
        self.follows_own_fit = False
        """Whether this Trainer has been through an earlier `fit` of the run, as in a script that trains in stages."""
        self._world = world
        self._sets: dict[str, _SampledSet] = {}
        self._earlier_contents: list[ContentBySet] = []
        """What the run was trained on before its data was changed."""

    def sample(self, plan: FitPlan, seed: int) -> None:
        """Sample the sets of a new `fit`, except for those that the last one had too."""
        self.follows_own_fit = bool(self._sets)
        self._earlier_contents = []
        self._sets = {name: self._sample_set(name, feed.loader, seed) for name, feed in plan.feeds.items()}

    def changed_sets(self, saved: list[ContentBySet], *, is_earlier_stage: bool) -> list[str]:
        """Return the names of the sets that differ from the checkpoint's latest, and carry its list on.

        An earlier stage of a script may have any of the data that the run has had.
        """
        if not saved:
            return []
        differing_by_stage = [self._sets_differing_from(contents) for contents in saved]
        matches_some_stage = not all(differing_by_stage)
        if is_earlier_stage and matches_some_stage:
            return []
        changed = differing_by_stage[-1]
        self._earlier_contents = saved if changed else saved[:-1]
        return changed

    def state_dict(self) -> list[ContentBySet]:
        current = {name: sampled.content for name, sampled in self._sets.items()}
        return [*self._earlier_contents, current]

    def _sets_differing_from(self, saved: ContentBySet) -> list[str]:
        return [name for name, sampled in self._sets.items() if not same_content(saved.get(name), sampled.content)]

    def _sample_set(self, name: str, loader: object, seed: int) -> _SampledSet:
        dataset = getattr(loader, "dataset", loader)
        indices = getattr(getattr(loader, "sampler", None), "indices", None)
        previous = self._sets.get(name)
        if previous and previous.dataset is dataset and previous.sampler_indices is indices:
            return previous
        return _SampledSet(dataset, indices, self._world.on_main(lambda: content_fingerprint(loader, seed)))
