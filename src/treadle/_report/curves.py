"""Downsampling the values of every step of a long run to what a chart can show, without losing a spike."""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from treadle._run.files import read_optional_json, to_json
from treadle._run.inventory import inventory_of
from treadle._run.reading import complete_lines
from treadle._run.validation import MAX_COUNT, Count, is_valid

Points = list[tuple[float, float]]

_MAX_BUCKETS = 1000
_MAX_NAMES = 64
_MAX_GROUP = 15
_MAX_VALUE = 1e300  # a chart's axis needs room beyond its values
_MIN_BUCKETS_PER_MEAN = 4
_MIN_WIDTH_TO_CACHE = 8
_MAX_LINE_BYTES = 2**16
_ERRORS_OF_DAMAGED_JSON = (ValueError, LookupError, TypeError, AttributeError, RecursionError)

GROUP_LEARNING_RATE = re.compile(r"lr/([0-9]{1,9})")
"""The name of the learning rate of each parameter group but the first."""

_StoredStatistics = dict[str, list[Annotated[float, Field(gt=-_MAX_VALUE, lt=_MAX_VALUE)]]]


@dataclass(slots=True)
class Statistics:
    """Of one value, such as the loss, over a bucket's steps."""

    lowest: float
    lowest_step: int
    highest: float
    highest_step: int
    total: float
    count: int

    def merged_with(self, other: "Statistics") -> "Statistics":
        lowest, lowest_step = min((self.lowest, self.lowest_step), (other.lowest, other.lowest_step))
        highest, highest_step = max((self.highest, self.highest_step), (other.highest, other.highest_step))
        total = self.total + other.total
        return Statistics(lowest, lowest_step, highest, highest_step, total, self.count + other.count)

    def to_list(self) -> list[float]:
        return [self.lowest, self.lowest_step, self.highest, self.highest_step, self.total, self.count]


@dataclass(slots=True)
class Bucket:
    """A stretch of neighbouring steps."""

    last_step: int
    log_offset: int
    """Where the line of its last step ends in `steps.jsonl`."""
    statistics: dict[str, Statistics]

    def to_list(self) -> list[object]:
        """Return the bucket as `curves.json` stores it."""
        statistics = {name: entry.to_list() for name, entry in self.statistics.items()}
        return [self.last_step, self.log_offset, statistics]

    @classmethod
    def from_list(cls, stored: Any) -> "Bucket":
        """Undo `to_list`. Raise `ValueError` or `TypeError` for anything else."""
        last_step, log_offset, stored_statistics = stored
        if not is_valid([last_step, log_offset], list[Count]) or not is_valid(stored_statistics, _StoredStatistics):
            raise ValueError("not a bucket")
        statistics = {name: Statistics(*numbers) for name, numbers in stored_statistics.items()}
        if any(entry.count < 1 for entry in statistics.values()):
            raise ValueError("statistics of no steps")
        return cls(last_step, log_offset, statistics)


class Envelope:
    """Named values by step, downsampled: each `width` steps share a bucket, which keeps their extremes and their mean.

    Whenever there are more than `max_buckets`, the width doubles.
    """

    def __init__(self, width: int = 1, buckets: Iterable[Bucket] = (), max_buckets: int = _MAX_BUCKETS) -> None:
        self.width = width
        self.buckets = list(buckets)
        self._max_buckets = max_buckets
        self.names: dict[str, None] = {}
        """The values' names, as an ordered set."""
        for bucket in self.buckets:
            self.names |= dict.fromkeys(bucket.statistics)

    @property
    def is_full(self) -> bool:
        """Whether it takes no new names."""
        return len(self.names) >= _MAX_NAMES

    def add(self, step: int, values: Mapping[str, object], log_offset: int = 0) -> None:
        """Add a step's values. What is not a finite number is left out, and so is a step before the last one."""
        previous_step = self.buckets[-1].last_step if self.buckets else 0
        if type(step) is not int or not previous_step <= step <= MAX_COUNT:
            return  # steps that go back and forth could never be downsampled
        if not self._belongs_in_last_bucket(step):
            self.buckets.append(Bucket(step, log_offset, {}))
        bucket = self.buckets[-1]
        bucket.last_step = step
        bucket.log_offset = log_offset
        for name, value in values.items():
            if not isinstance(value, (int, float)) or not -_MAX_VALUE < value < _MAX_VALUE:
                continue
            if statistics := bucket.statistics.get(name):
                if value < statistics.lowest:
                    statistics.lowest = value
                    statistics.lowest_step = step
                elif value > statistics.highest:
                    statistics.highest = value
                    statistics.highest_step = step
                statistics.total += value
                statistics.count += 1
            elif name in self.names or not (self.is_full or _is_of_a_late_group(name)):
                bucket.statistics[name] = Statistics(value, step, value, step, total=value, count=1)
                self.names[name] = None
        if len(self.buckets) > self._max_buckets:
            self.downsample(self._max_buckets)

    def downsample(self, max_buckets: int) -> None:
        while len(self.buckets) > max_buckets:
            self._double_width()

    def extremes(self, name: str) -> Points:
        """Return each bucket's lowest and highest value, at the steps at which they occurred."""
        points: Points = []
        for bucket in self.buckets:
            if statistics := bucket.statistics.get(name):
                lowest = (statistics.lowest_step, statistics.lowest)
                highest = (statistics.highest_step, statistics.highest)
                points += sorted({lowest, highest})
        return points

    def means(self, name: str, num_points: int = 120) -> Points:
        """Return a smooth curve of at most about `num_points` points, each the mean over several buckets."""
        buckets = [bucket for bucket in self.buckets if name in bucket.statistics]
        group_size = max(len(buckets) // num_points, _MIN_BUCKETS_PER_MEAN)
        points: Points = []
        for start in range(0, len(buckets), group_size):
            group = buckets[start : start + group_size]
            step = round(sum(bucket.last_step for bucket in group) / len(group))
            total = sum(bucket.statistics[name].total for bucket in group)
            count = sum(bucket.statistics[name].count for bucket in group)
            points.append((step, total / count))
        return points

    def _belongs_in_last_bucket(self, step: int) -> bool:
        if not self.buckets:
            return False
        return (step - 1) // self.width == (self.buckets[-1].last_step - 1) // self.width

    def _double_width(self) -> None:
        narrow_buckets = self.buckets
        self.buckets = []
        self.width *= 2
        for bucket in narrow_buckets:
            if self._belongs_in_last_bucket(bucket.last_step):
                for name, earlier in self.buckets.pop().statistics.items():
                    later = bucket.statistics.get(name)
                    bucket.statistics[name] = earlier.merged_with(later) if later else earlier
            self.buckets.append(bucket)


@lru_cache(1024)
def _is_of_a_late_group(name: str) -> bool:
    """With a learning rate for each layer, those alone could fill an envelope."""
    match = GROUP_LEARNING_RATE.fullmatch(name)
    return match is not None and int(match[1]) > _MAX_GROUP


class StepCurves:
    """Reads `steps.jsonl` into an envelope as the log grows.

    A long run caches the envelope in `curves.json`, so that a resume reads only the rest of the log.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._log_path = folder / "steps.jsonl"
        self._cache_path = folder / "curves.json"
        self.envelope = self._read_cache() or Envelope()

    def read(self) -> Envelope:
        """Add the lines that are new since the last call, and return the envelope. Damaged lines are skipped."""
        envelope = self.envelope
        offset = envelope.buckets[-1].log_offset if envelope.buckets else 0
        for line in complete_lines(self._log_path, offset):
            offset += len(line)
            with suppress(*_ERRORS_OF_DAMAGED_JSON):
                values = json.loads(line)
                envelope.add(values.pop("step"), values, offset)
        return envelope

    def write_cache(self) -> None:
        """Write `curves.json`, or remove it if the log is short."""
        inventory = inventory_of(self._folder)
        if self.envelope.width >= _MIN_WIDTH_TO_CACHE:
            cache = {"width": self.envelope.width, "buckets": [bucket.to_list() for bucket in self.envelope.buckets]}
            inventory.write_detail(self._cache_path, to_json(cache).encode())
        else:
            inventory.remove(self._cache_path)

    def _read_cache(self) -> Envelope | None:
        """Return the cached envelope, unless it is missing, damaged or of another log."""
        with suppress(OSError, *_ERRORS_OF_DAMAGED_JSON):
            cache = read_optional_json(self._cache_path)
            log_size = self._log_path.stat().st_size
            buckets = [Bucket.from_list(stored) for stored in cache["buckets"]]
            buckets = [bucket for bucket in buckets if bucket.log_offset <= log_size]  # a resume cuts the log back
            matches_log = self._step_ending_at(buckets[-1].log_offset) == buckets[-1].last_step
            if matches_log and is_valid(cache["width"], Count) and cache["width"] >= 1:
                return Envelope(cache["width"], buckets)
        return None

    def _step_ending_at(self, offset: int) -> object:
        """Return the step in the log's line that ends at this byte."""
        length = min(offset, _MAX_LINE_BYTES)
        with self._log_path.open("rb") as file:
            file.seek(offset - length)
            line = file.read(length).splitlines()[-1]
        return json.loads(line)["step"]
