"""Splitting frames of videos: whole videos are held out, or else stretches of time.

Frames are split, not samples, so a recipe with a sample for each animal gets the same split as one with a sample for
each frame.
"""

from collections import defaultdict
from collections.abc import Sequence

from treadle._recipes.core.settings import Settings
from treadle._recipes.core.splits import shares_to_hold_out
from treadle._recipes.core.splitting import Split, SplitItem, SplitTerms, split_items
from treadle._recipes.core.wording import brief_list
from treadle._recipes.image.samples import Sample
from treadle._vision.files import natural_order
from treadle._vision.poses.stored_frames import is_stored_frame, stored_frame_number
from treadle.errors import DataError


def copies_mode(samples: Sequence[Sample], mode: str) -> str:
    """Return the setting `copies` as it applies to these samples. A fixed camera's frames all look alike."""
    return "exact" if mode == "near" and are_frames(samples) else mode


def are_frames(samples: Sequence[Sample]) -> bool:
    return all(sample.frame_kind for sample in samples)


def split_frames(
    samples: Sequence[Sample], items: Sequence[SplitItem], copies: Sequence[int], settings: Settings, terms: SplitTerms
) -> Split:
    """As `split_items`, for samples that all have a `frame_kind`. Each has an item and an entry in `copies`."""
    first_of_frame: dict[str, int] = {}
    for index in sorted(range(len(samples)), key=lambda index: natural_order(_time_key(samples[index]))):
        first_of_frame.setdefault(samples[index].source, index)
    labelled = [index for index in first_of_frame.values() if samples[index].frame_kind == "labelled"]
    frames = [items[index]._replace(name=samples[index].source) for index in labelled]

    findings = _check_shared_videos(frames, settings)
    groups = "videos"
    if (count := _stretches_per_video(frames, settings)) > 1:
        frames = _in_stretches(frames, count)
        groups = "stretches of time"
        findings.append(
            "There are too few videos to hold out a whole one, so a stretch of time is held out. It shows the same "
            "animals and scene, so the score will not hold for new videos. Label another video to find out."
        )
    terms = terms._replace(samples="frames", groups=groups)
    result = split_items(frames, [copies[index] for index in labelled], settings, terms)
    split_of = {frame.name: split for frame, split in zip(frames, result.splits, strict=True)}

    # Only some recipes have the empty frames, so they have no say. Each goes with a labelled frame of its video.
    latest = {(items[index].group, items[index].split): split_of[samples[index].source] for index in labelled[::-1]}
    for source, index in first_of_frame.items():
        item = items[index]
        alone = None if settings.folds and item.split == "test" else item.split or "train"
        split_of.setdefault(source, item.earlier_split or latest.get((item.group, item.split), alone))
        if samples[index].frame_kind == "labelled":
            latest[item.group, item.split] = split_of[source]
    return Split([split_of[sample.source] for sample in samples], findings + result.findings)


def _time_key(sample: Sample) -> str:
    """Return a text that orders a video's frames. Several packages may each have some of them."""
    return str(stored_frame_number(sample.image)) if is_stored_frame(sample.image) else sample.source


def _check_shared_videos(frames: Sequence[SplitItem], settings: Settings) -> list[str]:
    """Refuse the data's own split if it parts a video, even the only one. Return a finding if the user allows that."""
    scored_splits = ("test",) if settings.folds else ("val", "test")
    scored = {frame.group for frame in frames if frame.split in scored_splits}
    trained = {frame.group for frame in frames if frame.split not in scored_splits}
    shared = sorted(filter(None, trained & scored))
    if not shared:
        return []
    text = f"Frames of {brief_list(shared)} are both trained on and scored, so the score will not hold for new videos."
    if not settings.shared_groups:
        raise DataError(f"{text} Give named_splits=false to split the data anew, or shared_groups=true to keep it so.")
    return [text]


def _stretches_per_video(frames: Sequence[SplitItem], settings: Settings) -> int:
    """Return 1 if the videos are enough for the splits that are to be held out."""
    videos = {frame.group for frame in frames if frame.split in (None, "train")}
    if getattr(settings, "group_by", None) == "image":
        return 1
    if settings.folds:
        return 2 * settings.folds if len(videos) == 1 else 1
    shares = shares_to_hold_out({frame.split for frame in frames}, settings)
    if not shares or len(videos) > len(shares):
        return 1
    return max(round(1 / min(shares.values())), len(shares) + 1)


def _in_stretches(frames: Sequence[SplitItem], count: int) -> list[SplitItem]:
    """Cut each training video's frames, which are in order, into groups of equal size."""
    by_video = defaultdict(list)
    for frame in frames:
        if frame.split in (None, "train"):
            by_video[frame.group].append(frame.name)
    stretch_of: dict[str, str] = {}
    for names in by_video.values():
        for number in range(count):
            stretch = names[number * len(names) // count : (number + 1) * len(names) // count]
            stretch_of |= {name: f"{stretch[0]} to {stretch[-1].rpartition('/')[2]}" for name in stretch}
    return [frame._replace(group=stretch_of.get(frame.name, frame.group)) for frame in frames]
