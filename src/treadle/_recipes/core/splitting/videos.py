"""Keeping the frames of a video on one side of a split, or else far enough apart in time."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from itertools import groupby

from treadle._recipes.core.splitting import holding_out, notes
from treadle._recipes.core.splitting.copies import lowest_linked_indices
from treadle._recipes.core.splitting.draft import Draft
from treadle._recipes.core.wording import brief_list
from treadle._vision.frame_sequences import Frame, Videos
from treadle.errors import DataError

_MAX_SHARE_OF_CLASS = 0.95
"""If one video or group has more of a class, the rest is too little to be held out."""
_MIN_FRAMES_TO_CUT = 10
_GAP_SHARE = 1 / 4
_MIN_GAP = 2
_MAX_GAP = 30
"""The frames that are left out on each side of a held-out stretch: that share of its length, within these limits."""
_MAX_SHARE_LEFT_OUT = 0.5
_MAX_SHARE_IN_GAPS = 0.9
_REMEDY = "If they are no frames, give copies=exact."


class VideoSplitter:
    """The steps of a split that concern the frames in a draft. Groups that the user has given come first."""

    def __init__(self, draft: Draft, videos: Videos) -> None:
        self.draft = draft
        self.frames = videos.frames
        self.near_pairs = videos.near_pairs
        sources = Counter(group for group, _ in {(item.group, item.source or item.name) for item in draft.items})
        groups = {group for group, count in sources.items() if group and count > 1 and draft.has_groups}
        self.ungrouped = {index for index in self.frames if draft.items[index].group not in groups}
        self.given_items = draft.items
        self.given_splits = list(draft.splits)

    def leave_out_scored_clips(self) -> None:
        """Leave out the training frames of the clips that the data's own split scores, unless that costs too much.

        Then the data may hold out stretches of time, which `leave_out_borders` sets apart. Single frames are refused.
        """
        draft = self.draft
        scored = {self.frames[index] for index in self.ungrouped if draft.splits[index] in ("val", "test")}
        clips = {frame.clip for frame in scored}
        train = draft.members("train")
        shared = [index for index in train if index in self.ungrouped and self.frames[index].clip in clips]
        if not shared:
            return
        text = (
            f"{len(shared):,} of the {len(train):,} training {draft.terms.samples} are frames of videos that val or "
            f"test has frames of too ({draft.first_names(shared)})"
        )
        if draft.settings.shared_groups:
            draft.findings.append(f"{text}, so the score will not hold for new videos.")
        elif not self._classes_mostly_in(shared, train, _MAX_SHARE_LEFT_OUT):
            draft.findings.append(f"{text}, and are left out. shared_groups=true keeps them. {_REMEDY}")
            draft.leave_out(shared)
        elif self._are_interleaved(scored, {self.frames[index] for index in shared}):
            raise DataError(
                f"{text}, and the scored frames lie between them, so the score would be too high. Put each video in "
                "one split, or take the splits out of the data to have them drawn by video. Give shared_groups=true "
                f"if that is the score you want. {_REMEDY}"
            )

    def hold_out(self, shares: Mapping[str, float]) -> None:
        """Hold out one split after the other, so that test gets a whole video even if none is left for val."""
        if shares:
            self.tie(min(shares.values()))  # new frames go where the earlier run had their video
        shares = holding_out.keep_earlier_splits(self.draft, shares)
        pool_size = len(self.draft.members("train"))
        for split, share in shares.items():
            share_of_rest = min(share * pool_size / max(len(self.draft.members("train")), 1), 1)
            self.tie(share_of_rest)
            holding_out.hold_out(self.draft, {split: share_of_rest})

    def tie(self, share: float, fewest_stretches: int = 2) -> None:
        """Tie the training frames by group, video, clip or stretch: the first that lets their class be split."""
        draft = self.draft
        pool = draft.members("train")
        frames = self.frames
        units: dict[int, Hashable] = {
            index: frames[index].video if index in self.ungrouped else self.given_items[index].group
            for index in pool
            if index in frames
        }
        stretches = self._stretches(pool, share, fewest_stretches)
        # A lone cut is often a sudden motion, and would cost half of the video.
        num_clips = Counter(video for video, _ in {(frame.video, frame.clip) for frame in frames.values()})
        finer_units: list[Callable[[int], Hashable]] = [
            lambda index: frames[index].video,
            lambda index: (frames[index].video, frames[index].clip if num_clips[frames[index].video] > 2 else None),
            stretches.__getitem__,
        ]
        freed: set[int] = set()
        self._set_ties(units, freed)
        separable = self.ungrouped if self._can_spare_clusters(pool) else frames
        for unit_of in finer_units:
            crowded = self._in_main_clusters(pool)
            if freed and len(draft.clusters(pool, by_group=draft.has_groups)) < fewest_stretches:  # for the folds
                crowded = pool
            if not (crowded := [index for index in crowded if index in separable]):
                return
            units |= {index: unit_of(index) for index in crowded}
            freed.update(crowded)
            self._set_ties(units, freed)
        if len(self._in_main_clusters(pool)) == len(pool):
            raise self._no_fair_split(pool)

    def leave_out_borders(self) -> None:
        """Leave out the training frames that are near scored frames of their video, and say that a video was parted."""
        draft = self.draft
        draft.items = [
            item._replace(group=given.group) for item, given in zip(draft.items, self.given_items, strict=True)
        ]
        train = draft.members("train")
        scored = self._in_need_of_gaps(train)
        borders = self._frames_near(scored, train)
        # A brief event may lie wholly in the gap of another class, whose score it cannot raise.
        for label in self._classes_mostly_in(borders, train, _MAX_SHARE_IN_GAPS):
            own = [index for index in borders if draft.items[index].stratum == label]
            needed = self._frames_near([index for index in scored if draft.items[index].stratum == label], own)
            if self._classes_mostly_in(needed, train, _MAX_SHARE_IN_GAPS):
                raise self._no_fair_split(needed)
            borders = sorted({*borders} - {*own} | {*needed})
        if not borders:
            self._note_parted_groups()
            self._note_few_videos()
            return
        draft.leave_out(borders)
        draft.findings.append(
            f"Some val or test {draft.terms.samples} are stretches of a video that is trained on, so the score may "
            f"not hold for new videos. {len(borders):,} training frames near them are left out: "
            f"{draft.first_names(borders)}. {_REMEDY}"
        )

    def _note_parted_groups(self) -> None:
        draft = self.draft
        drawn = [index for index in self.frames if self.given_splits[index] == "train"]
        scored = {draft.items[index].group for index in drawn if draft.splits[index] in ("val", "test")}
        if parted := sorted(group for group in draft.groups("train") if group in scored):
            draft.findings.append(
                f"Whole videos are held out, but their {draft.terms.groups} ({brief_list(parted)}) are too few for "
                f"that. The score may not hold for new {draft.terms.groups}."
            )

    def _note_few_videos(self) -> None:
        draft = self.draft
        for split in ("val",) if draft.settings.folds else ("val", "test"):  # the folds are scored together
            members = draft.members(split)
            drawn = [index for index in members if index in self.ungrouped and self.given_splits[index] == "train"]
            count = len({self.frames[index].video for index in drawn})
            if count < notes.FEW_GROUPS and len(drawn) > len(members) / 2:
                draft.findings.append(
                    f"{len(drawn):,} {split} {draft.terms.samples} are frames of only {count} video(s), held out "
                    f"whole: {draft.first_names(drawn)}. Other videos may score differently. {_REMEDY}"
                )

    def _no_fair_split(self, indices: Sequence[int]) -> DataError:
        return DataError(
            f"There is no fair split: {self.draft.first_names(indices)} are frames of a video that can neither be held "
            f"out whole nor be cut into stretches that differ. Add other videos, or longer ones. {_REMEDY}"
        )

    def _in_need_of_gaps(self, train: Sequence[int]) -> list[int]:
        """Return the scored frames that need a gap. Groups that cut across time say that the order is no video's."""
        draft = self.draft
        trained = {self.frames[index] for index in train if index in self.frames}
        trained_clips = {frame.clip for frame in trained}
        trained_groups = draft.groups("train")
        scored = {index for index in self.frames if self._needs_gap(index, trained_clips)}
        in_whole_groups = {index for index in scored - self.ungrouped if draft.items[index].group not in trained_groups}
        if self._are_interleaved({self.frames[index] for index in in_whole_groups}, trained):
            scored -= in_whole_groups
        return sorted(scored)

    def _frames_near(self, scored: Sequence[int], among: Sequence[int]) -> list[int]:
        scored_frames = {self.frames[index] for index in scored}
        near = {one for pair in self.near_pairs for one, other in (pair, pair[::-1]) if other in scored_frames}
        times = _with_gaps(scored_frames)
        frames = {index: self.frames[index] for index in among if index in self.frames}
        return [index for index, frame in frames.items() if frame in near or (frame.video, frame.time) in times]

    def _needs_gap(self, index: int, trained_clips: Collection[int]) -> bool:
        """What seems a cut may be a sudden motion. So only the user can vouch for one, by a group or a split."""
        if self.draft.splits[index] not in ("val", "test"):
            return False
        is_parted = self.frames[index].clip in trained_clips
        if self.given_splits[index] == "train":
            return is_parted or index in self.ungrouped
        return is_parted and index in self.ungrouped and not self.draft.settings.shared_groups

    def _set_ties(self, units: Mapping[int, Hashable], freed: Collection[int]) -> None:
        """Tie the frames of each unit. Those that are `freed` are no longer held by their groups and near copies."""
        draft = self.draft
        firsts: dict[Hashable, int] = {}
        links = [(index, firsts.setdefault(unit, index)) for index, unit in units.items()]
        links += [
            (index, first) for index, first in enumerate(draft.bursts) if index not in freed and first not in freed
        ]
        draft.ties = lowest_linked_indices(len(draft.items), links)
        draft.items = [
            item._replace(group=None if index in freed else given.group)
            for index, (item, given) in enumerate(zip(draft.items, self.given_items, strict=True))
        ]

    def _in_main_clusters(self, pool: Sequence[int]) -> list[int]:
        """Return the samples of each class that is nearly all one cluster."""
        items = self.draft.items
        class_sizes = Counter(items[index].stratum for index in pool)
        found = []
        for members in self.draft.clusters(pool, by_group=self.draft.has_groups).values():
            counts = Counter(items[index].stratum for index in members)
            labels = {
                label for label, count in counts.items() if count > max(_MAX_SHARE_OF_CLASS * class_sizes[label], 1)
            }
            found += [index for index in members if items[index].stratum in labels]
        return found

    def _can_spare_clusters(self, pool: Sequence[int]) -> bool:
        """Return whether enough clusters can be held out whole, without taking a class out of training."""
        crowded = set(self._in_main_clusters(pool))
        clusters = self.draft.clusters(pool, by_group=self.draft.has_groups).values()
        num_needed = sum(len(members) for members in clusters if not crowded.isdisjoint(members))
        return num_needed <= _MAX_SHARE_OF_CLASS * len(pool)

    def _stretches(self, pool: Sequence[int], share: float, fewest: int) -> dict[int, Hashable]:
        """Cut each class's frames of each video into stretches of that share. Return each frame's."""
        keys = {
            index: (self.frames[index].video, self.draft.items[index].stratum) for index in pool if index in self.frames
        }
        times = defaultdict(set)
        for index, key in keys.items():
            times[key].add(self.frames[index].time)
        numbers = {}
        for key, own in times.items():
            count = max(len(own) // math.ceil(share * len(own) - 1e-9), fewest)
            count = count if len(own) >= _MIN_FRAMES_TO_CUT else 1
            numbers[key] = {time: rank * count // len(own) for rank, time in enumerate(sorted(own))}
        return {index: (*key, numbers[key][self.frames[index].time]) for index, key in keys.items()}

    def _classes_mostly_in(self, indices: Sequence[int], train: Sequence[int], max_share: float) -> list[Hashable]:
        counts, totals = (Counter(self.draft.items[index].stratum for index in members) for members in (indices, train))
        return [label for label, count in counts.items() if count > max_share * totals[label]]

    def _are_interleaved(self, scored: Collection[Frame], trained: Collection[Frame]) -> bool:
        """A whole stretch has training frames only at its ends."""
        beside = {(frame.video, frame.time + step) for frame in trained for step in (-1, 0, 1)}
        clips = {frame.clip for frame in trained}
        is_beside = [(frame.video, frame.time) in beside for frame in scored if frame.clip in clips]
        return sum(is_beside) > max(2, len(is_beside) / 2)


def _with_gaps(frames: Collection[Frame]) -> set[tuple[int, int]]:
    """Return the videos and times of these frames, and of the gaps around each of their stretches."""
    times = set()
    ordered = enumerate(sorted(frames))
    for (video, _), run in groupby(ordered, lambda pair: (pair[1].video, pair[1].time - pair[0])):
        stretch = [frame.time for _, frame in run]
        gap = min(max(math.ceil(_GAP_SHARE * len(stretch)), _MIN_GAP), _MAX_GAP)
        times |= {(video, time) for time in range(stretch[0] - gap, stretch[-1] + gap + 1)}
    return times
