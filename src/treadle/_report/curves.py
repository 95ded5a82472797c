"""A value at every step of a long run, thinned to what a chart can show without losing a spike."""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from treadle._run.files import read_json, to_json
from treadle._run.inventory import inventory_of
from treadle._run.reading import COUNT, misfit, whole_lines

Points = list[tuple[float, float]]

_BUCKETS, _MOST_NAMES, _WORTH_KEEPING = 1000, 24, 8
_NOTES = "curves.json"
_LARGEST = 1e300  # a chart's axis needs room beyond its values


class Envelope:
    """Neighbouring steps share a bucket, which keeps their lowest value, their highest, and their mean."""

    def __init__(self, width: int = 1, buckets: Iterable[Any] = (), most: int = _BUCKETS) -> None:
        self.width, self._most = width, most
        self.buckets: list[list[Any]] = list(buckets)
        """Each is its last step, a mark of the caller's, and by name: the lowest with its step, the highest with its
        step, the sum and the count."""
        self.names = dict.fromkeys(name for bucket in self.buckets for name in bucket[2])

    def add(self, step: int, values: Mapping[str, Any], mark: int = 0) -> None:
        if type(step) is not int or not (self.buckets[-1][0] if self.buckets else 0) <= step < COUNT.stop:
            return  # steps that go back and forth could never be thinned
        if not self.buckets or (step - 1) // self.width != (self.buckets[-1][0] - 1) // self.width:
            self.buckets.append([step, mark, {}])
        bucket = self.buckets[-1]
        bucket[0], bucket[1], held = step, mark, bucket[2]
        for name, value in values.items():
            if not isinstance(value, (int, float)) or not -_LARGEST < value < _LARGEST:
                continue
            if own := held.get(name):
                if value < own[0]:
                    own[0], own[1] = value, step
                elif value > own[2]:
                    own[2], own[3] = value, step
                own[4] += value
                own[5] += 1
            elif name in self.names or len(self.names) < _MOST_NAMES:
                held[name], self.names[name] = [value, step, value, step, value, 1], None
        if len(self.buckets) > self._most:
            self.thinned(self._most)

    def thinned(self, most: int) -> "Envelope":
        while len(self.buckets) > most:
            self._halve()
        return self

    def extremes(self, name: str) -> Points:
        """Real values, at their own steps."""
        held = (bucket[2][name] for bucket in self.buckets if name in bucket[2])
        return [point for own in held for point in sorted({(own[1], own[0]), (own[3], own[2])})]

    def means(self, name: str, most: int = 120) -> Points:
        held = [(bucket[0], *bucket[2][name][4:]) for bucket in self.buckets if name in bucket[2]]
        size = max(len(held) // most, 4)
        runs = (list(zip(*held[start : start + size], strict=True)) for start in range(0, len(held), size))
        return [(round(sum(steps) / len(steps)), sum(totals) / sum(counts)) for steps, totals, counts in runs]

    def _halve(self) -> None:
        self.width, before, self.buckets = 2 * self.width, self.buckets, []
        for step, mark, held in before:
            if self.buckets and (step - 1) // self.width == (self.buckets[-1][0] - 1) // self.width:
                for name, own in self.buckets.pop()[2].items():
                    other = held.get(name, [*own[:4], 0, 0])
                    held[name] = [
                        *min(own[:2], other[:2]),
                        *max(own[2:4], other[2:4]),
                        own[4] + other[4],
                        own[5] + other[5],
                    ]
            self.buckets.append([step, mark, held])


class StepCurves:
    """Follows `steps.jsonl`. What it has read of a long one is kept in the run, so a resume reads only the rest."""

    def __init__(self, folder: Path) -> None:
        self._path, self._notes, self.envelope = folder / "steps.jsonl", folder / _NOTES, Envelope()
        with suppress(OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            notes, size = read_json(self._notes), self._path.stat().st_size
            kept = [bucket for bucket in notes["buckets"] if bucket[1] <= size]  # a resume cuts the log back
            with self._path.open("rb") as file:
                file.seek(max(kept[-1][1] - 2**16, 0))
                last = json.loads(file.read(min(kept[-1][1], 2**16)).splitlines()[-1])
            if last["step"] == kept[-1][0] and _are_sound(notes["width"], kept):
                self.envelope = Envelope(notes["width"], kept)

    def read(self) -> Envelope:
        envelope = self.envelope
        end = envelope.buckets[-1][1] if envelope.buckets else 0
        for line in whole_lines(self._path, end):
            end += len(line)
            with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                values = json.loads(line)
                envelope.add(values.pop("step"), values, end)
        return envelope

    def keep(self) -> None:
        inventory = inventory_of(self._notes.parent)
        if self.envelope.width >= _WORTH_KEEPING:
            notes = {"width": self.envelope.width, "buckets": self.envelope.buckets}
            inventory.write_detail(self._notes, to_json(notes).encode())
        else:
            inventory.remove(self._notes)


def _are_sound(width: Any, buckets: list[Any]) -> bool:
    places = [width - 1, *(place for step, mark, _ in buckets for place in (step, mark))]
    held = [own for bucket in buckets for own in bucket[2].values()]
    are_numbers = all(len(own) == 6 and own[5] >= 1 and all(-_LARGEST < n < _LARGEST for n in own) for own in held)
    return are_numbers and not misfit(places, [COUNT])
