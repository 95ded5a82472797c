"""The training order as a run goes through it, and what a checkpoint must hold to go on from the middle of an epoch.

An epoch of stock samplers that the run has not changed follows from the seed, so nothing is saved. Any other may depend
on what training had come to when it was drawn, so the rest of it is saved. An epoch that is too long for that is drawn
again, with the sampler as it was at the time, and checked against a digest.
"""

import copy
import itertools
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from treadle._data.changes.reach import Path
from treadle._data.changes.tracker import DataChangeTracker
from treadle._data.sampling.epoch_lengths import EpochLengths, lengths_by_trial
from treadle._data.sampling.order import Order, digest_of_indices, size_of
from treadle._data.sampling.samplers import Stretch, declared_length, untouched
from treadle.errors import SettingError

_INDEX_TYPES = {"int": int, "int64": np.int64, "tensor": torch.Tensor}


class TrainingOrder:
    def __init__(self, loader: DataLoader, seed: int, changes: DataChangeTracker) -> None:
        self.position = (0, 0)
        """The epoch and the number of the next batch."""
        self._seed = seed
        self._changes = changes
        self._as_given = untouched(loader)
        self._order = Order(loader, seed, training=True)
        self.batch_size = self._order.batch_size
        self.is_plain = self._order.is_plain
        self.upcoming = self._order.upcoming
        self._changes_at_draws: list[tuple[int, dict[str, Any]]] = []
        """The run's changes when the first stretch of this epoch was drawn, and when the last two were."""
        self._was_restored = False
        """Whether the rest of this epoch came from a checkpoint."""
        self._refusal: SettingError | None = None
        # An iterator cannot be put back, so its first draw stands. Any other is drawn again after `on_start`.
        self._can_rewind = self._order.is_stock or not changes.sampler_holds_iterator()
        with changes.undoing(enabled=self._can_rewind and not self._order.is_stock):
            self.description = self._order.describe()
            self.first_stretch = first = self._order.stretch_at(0, 0)
            self.batches_per_epoch = first.stop if first.ends_epoch else declared_length(loader)
        if self._can_rewind:
            self._order.start_over()
        self._lengths = EpochLengths(self.batches_per_epoch, None if self._order.is_stock else self._forecast)

    def steps_in(self, epochs: float) -> float:
        upcoming = declared_length(self._order.loader) if self._order.is_stock else None
        steps = self._lengths.steps_in(epochs, upcoming)
        if epochs and not steps:
            raise self._order.endless()
        return steps

    def describe_whole_epoch(self) -> str:
        with self._changes.undoing():
            return self._trial_order().describe(whole_epoch=True)

    def stretch_at(self, epoch: int, number: int) -> Stretch:
        """The stretch that holds the next batch, drawn now unless it has been."""
        if self._refusal:
            raise self._refusal
        current = self._order.current
        if not self.is_plain and not (current and current.holds(epoch, number)):
            self._was_restored = False
            earlier = self._changes_at_draws if number else []
            now = (number, copy.deepcopy(self._changes.state_dict()))
            self._changes_at_draws = [*earlier[:1], *earlier[1:][-1:], now]
        stretch = self._order.stretch_at(epoch, number)
        if not stretch.holds(epoch, number):
            raise SettingError(
                f"The run is at batch {number + 1} of epoch {epoch + 1}, but the sampler now ends that epoch after "
                f"{stretch.stop}. Set it back, or name another folder for a new run."
            )
        length = stretch.stop if stretch.ends_epoch else declared_length(self._order.loader)
        if length:
            self._lengths.note(epoch, length)
        return stretch

    def batch_of_step(self, step: int) -> tuple[Stretch, int]:
        """The stretch that holds the batch of any step, from 1, and its number in the epoch."""
        current = self._order.current
        if current and (self._lengths.seen or not current.epoch):
            number = step - 1 - int(self._lengths.steps_in(current.epoch, None))
            if current.holds(current.epoch, number):
                return current, number
        with self._changes.undoing():
            order = self._trial_order()
            epoch, number = order.place_of(step - 1)
            return order.stretch_at(epoch, number), number

    def state_dict(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """`changes` are those that the run has made by now."""
        number = self.position[1]
        current = self._order.current
        state: dict[str, Any] = {}
        if self._lengths.seen not in ({}, {0: self.batches_per_epoch}):
            state["lengths"] = self._lengths.seen
        if number and current and self.is_plain:
            if size_of(current) != self._order.size or state:
                state["size"] = size_of(current)
        elif number and current and (changes or self._may_differ_from_seeded()):
            rest = _packed(current.batches[number - current.start :]) if current.ends_epoch else None
            if rest:
                state["rest of epoch"] = rest
            else:
                state["changes at draws"] = self._changes_at_draws
                state["digest"] = digest_of_indices(current.batches)
        if not self._order.is_stock and self.position != (0, 0):
            state["has hidden state"] = "descriptions" in changes or self._changes.sampler_holds_hidden_state()
        return state and state | {"position": self.position}

    def load_state_dict(self, state: Mapping[str, Any], keep: list[Path]) -> None:
        """Bring the sampler to the saved position. The run's changes as of then are for the caller to restore."""
        self._refusal = None
        current = self._order.current
        has_drawn_further = current is not None and (current.epoch, current.start) == self.position
        if state.get("position") == self.position and not (has_drawn_further and not self._was_restored):
            return  # an earlier `fit` ended there
        epoch, number = self.position = state.get("position", (0, 0))
        order = self._order
        self._changes_at_draws = []
        self._was_restored = False
        first = {} if self.batches_per_epoch is None else {0: self.batches_per_epoch}
        self._lengths.restore(dict(state.get("lengths", first)), max(1, epoch + (number > 0)))
        if self._can_rewind:
            order.start_over()
        if not state:
            return
        if "size" in state:
            order.current = order.plain_epoch(epoch, state["size"])
        if state.get("has hidden state"):
            self._changes.load_state_dict({}, keep)
            for earlier in range(order.next_epoch, epoch + ("rest of epoch" in state)):
                with suppress(Exception):  # it may need what training had told it, and that is restored afterwards
                    for _ in order.stretches(earlier):
                        pass
        order.next_epoch = max(order.next_epoch, epoch + ("rest of epoch" in state))
        if "rest of epoch" in state:
            order.current = Stretch(epoch, number, _unpacked(state["rest of epoch"]), True)
            self._was_restored = True
        elif "digest" in state:
            self._draw_again(state, keep)

    def _draw_again(self, state: Mapping[str, Any], keep: list[Path]) -> None:
        epoch, number = self.position
        self._changes_at_draws = list(state["changes at draws"])
        for start, changes in self._changes_at_draws:
            if start:
                self._order.stretch_at(epoch, start - 1)
            self._changes.load_state_dict(changes, keep)
            self._order.stretch_at(epoch, start)
        if digest_of_indices(self._order.stretch_at(epoch, number - 1).batches) != state["digest"]:
            self._refusal = SettingError(
                f"The sampler does not give the batches of epoch {epoch + 1} that it gave before, so it depends on "
                "something that is not saved. Treadle saves the rest of an epoch of up to 32,768 integer indices, or "
                "500,000 if the sampler has a __len__: keep its epochs within that, in a new run."
            )

    def _may_differ_from_seeded(self) -> bool:
        was_changed = any(changes for _, changes in self._changes_at_draws)
        return not self._order.is_stock or self._was_restored or was_changed

    def _trial_order(self) -> Order:
        return Order(untouched(self._as_given), self._seed, training=True)

    def _forecast(self, count: int) -> list[int]:
        if not self._can_rewind and self._as_given is self._order.loader:  # it could not even be copied
            return []
        may_draw = self._can_rewind and not self._changes.sampler_holds_model()
        with self._changes.undoing():
            return lengths_by_trial(self._trial_order(), count, may_draw=may_draw)


def _packed(batches: Sequence[Sequence[Any]]) -> dict[str, Any] | None:
    """Batches of integers as two arrays. `None` for any other indices."""
    indices = list(itertools.chain.from_iterable(batches))
    kinds = set(map(type, indices))
    name = next((name for name, kind in _INDEX_TYPES.items() if kinds == {kind}), None)
    if name is None or (name == "tensor" and any(index.ndim or index.dtype != torch.int64 for index in indices)):
        return None
    flat = np.fromiter(indices, np.int64, len(indices))
    return {"type": name, "indices": flat, "sizes": np.array([len(batch) for batch in batches])}


def _unpacked(packed: Mapping[str, Any]) -> list[list[Any]]:
    flat = packed["indices"]
    indices = iter({"int": flat.tolist, "int64": lambda: flat, "tensor": lambda: torch.tensor(flat)}[packed["type"]]())
    return [list(itertools.islice(indices, size)) for size in packed["sizes"].tolist()]
