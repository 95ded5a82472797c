"""Whether a `fit` was given the run's own data, judged by a sample of each set's content."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from treadle._data.fingerprints.content import Content, same_content, sample_content
from treadle._distributed.world import World
from treadle._engine.plan import FitPlan

Contents = dict[str, Content | None]
"""By the name of the set: `train`, `val` and so on."""


class _Sampled(NamedTuple):
    dataset: Any
    chosen_indices: Any
    content: Content | None


class DataSignature:
    """Each data set is sampled once, before the run has had a chance to change it."""

    def __init__(self, world: World) -> None:
        self._world = world
        self._sampled: dict[str, _Sampled] = {}
        self._earlier: list[Contents] = []
        """What the run was trained on before its data was changed."""
        self.follows_own_fit = False
        """Whether this Trainer has been through an earlier `fit` of the run, as in a script that trains in stages."""

    def sample(self, plan: FitPlan, seed: int) -> None:
        self.follows_own_fit = bool(self._sampled)
        self._earlier = []
        self._sampled = {name: self._sample(name, feed.loader, seed) for name, feed in plan.feeds.items()}

    def changed_sets(self, saved: list[Contents], *, is_behind: bool) -> list[str]:
        """Compare with the checkpoint, and carry its list on. An earlier stage may have any of the run's data."""
        differences = [self._differing_from(contents) for contents in saved]
        if not differences or (is_behind and not all(differences)):
            return []
        self._earlier = saved if differences[-1] else saved[:-1]
        return differences[-1]

    def state_dict(self) -> list[Contents]:
        return [*self._earlier, {name: sampled.content for name, sampled in self._sampled.items()}]

    def _differing_from(self, saved: Mapping[str, Content | None]) -> list[str]:
        return [name for name, sampled in self._sampled.items() if not same_content(saved.get(name), sampled.content)]

    def _sample(self, name: str, loader: Any, seed: int) -> _Sampled:
        dataset = getattr(loader, "dataset", loader)
        indices = getattr(getattr(loader, "sampler", None), "indices", None)
        known = self._sampled.get(name)
        if known and known.dataset is dataset and known.chosen_indices is indices:
            return known
        return _Sampled(dataset, indices, self._world.on_main(lambda: sample_content(loader, seed)))
