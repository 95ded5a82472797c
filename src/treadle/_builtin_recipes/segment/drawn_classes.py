"""The classes of a run whose labels are shapes: their names, their values in predicted masks, and their colours."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from itertools import count

from treadle.errors import DataError, SettingError
from treadle.recipes.files import natural_order
from treadle.recipes.outputs import brief_list
from treadle.recipes.tables import label_key, unify_spellings
from treadle.vision.drawing import distinct_colours

from . import codes
from .class_names import class_named, means_background, means_unlabelled
from .drawn_masks import DrawnMask, ShapeSource
from .facts import SegmentFacts
from .masks import IGNORED, Legend
from .pair import Pair
from .settings import SegmentSettings

_BACKGROUND = "background"


def name_drawn_classes(pairs: Sequence[Pair], settings: SegmentSettings, say: Callable[[str], None]) -> SegmentFacts:
    """Return the facts that `name_classes` gives for masks, and the class of each label."""
    masks = [pair.drawn for pair in pairs if pair.drawn]
    source = masks[0].source
    label_counts: Counter[str] = Counter()
    for mask in masks:
        label_counts.update(mask.label_counts)
    spelled = unify_spellings(label_counts.elements(), spelling=settings.spelling, what="classes", say=say)
    is_exhaustive = source.is_exhaustive if settings.outside == "auto" else settings.outside == _BACKGROUND

    names = {label: name for label, name in spelled.items() if not means_unlabelled(name)}
    background = next(filter(means_background, sorted(names.values())), _BACKGROUND)
    names = {label: background if means_background(name) else name for label, name in names.items()}
    all_names = {*names.values(), background} if is_exhaustive else set(names.values())
    value_of = _values(all_names, names, source.ids, background)
    name_of_value = _renamed(value_of, settings, background if is_exhaustive else None)
    classes = list(dict.fromkeys(name_of_value.values()))
    if not 2 <= len(classes) < IGNORED:
        remedy = " If all its objects are drawn, pass outside=background." if len(classes) == 1 else ""
        raise DataError(
            f"Segmenting takes 2 to 254 classes, and {source.description} has {len(classes)}: "
            f"{brief_list(classes)}.{remedy}"
        )

    def index_of(name: str | None) -> int:
        value = value_of.get(name or "")
        return classes.index(name_of_value[value]) if value in name_of_value else IGNORED

    spans = [(value, value, classes.index(name)) for value, name in name_of_value.items()]
    free_values = [value for value in (0, 255) if value not in name_of_value]
    spans += [(value, value, IGNORED) for value in free_values]
    palette = _palette(value_of, names, source, background)
    legend = Legend(tuple(spans), "refuse", False, palette, trusts_indices=True, no_data=next(iter(free_values), None))
    _explain(source, label_counts.total(), name_of_value, settings, say, is_exhaustive=is_exhaustive)
    mean_without = tuple(class_named(name, classes, "mean_without") for name in settings.mean_without or ())
    if set(mean_without) >= set(classes):
        raise SettingError("mean_without leaves no class.")
    outside = index_of(background) if is_exhaustive else IGNORED
    left_out = set(value_of) - set(name_of_value.values()) if _picks_by_name(settings, value_of) else set()
    return {
        "classes": classes,
        "legend": asdict(legend),
        "mean_without": mean_without,
        "suffix": ".tif" if source.is_on_map or pairs[0].image.suffix.lower() in (".tif", ".tiff") else ".png",
        "one_bit": False,
        "labels": {label: outside if names.get(label) in left_out else index_of(names.get(label)) for label in spelled},
        "outside": outside,
    }


def class_of_label(label: str, mask: DrawnMask, facts: SegmentFacts) -> int | None:
    """Return a label's class, also in other data than the run's: by its name, or else by its number."""
    known = facts.get("labels", {})
    if label in known:
        return known[label]
    classes = facts["classes"]
    by_key = {label_key(name): index for name, index in [*zip(classes, count()), *known.items()]}
    if label_key(label) in by_key:
        return by_key[label_key(label)]
    if means_unlabelled(label):
        return IGNORED
    if mask.source.is_unnamed and len(classes) == 2:
        return 1
    if re.fullmatch("[0-9]{1,5}", label):
        value = int(label)
    elif label in mask.source.ids and all(name.isdecimal() for name in classes):
        value = mask.source.ids[label]
    else:
        return None
    return next(
        (index for first, last, index in reversed(Legend.from_facts(facts).spans) if first <= value <= last), None
    )


def class_outside(mask: DrawnMask, facts: SegmentFacts, settings: SegmentSettings) -> int:
    """Return the class of the pixels that no shape covers."""
    if settings.outside == "auto" and "outside" in facts:
        return facts["outside"]
    if settings.outside == "unlabelled" or (settings.outside == "auto" and not mask.source.is_exhaustive):
        return IGNORED
    if facts.get("outside", IGNORED) != IGNORED:
        return facts["outside"]
    backgrounds = [index for index, name in enumerate(facts["classes"]) if means_background(name) or name == "0"]
    return next(iter(backgrounds), IGNORED)


def _values(all_names: set[str], names: Mapping[str, str], ids: Mapping[str, int], background: str) -> dict[str, int]:
    """Return each class's value, in their order. They are the data's own ids, if each class has one of its own."""
    drawn_names = sorted(all_names - {background}, key=natural_order)
    value_of = {name: ids[label] for label, name in sorted(names.items()) if label in ids}
    are_usable = (
        len(set(value_of.values())) == len(value_of) and max(value_of.values(), default=0) < codes.LARGEST_VALUE
    )
    if not are_usable or not value_of.keys() >= set(drawn_names):
        value_of = dict(zip(drawn_names, count(1)))
    if background in all_names and background not in value_of:
        value_of[background] = next(value for value in count() if value not in value_of.values())
    return dict(sorted(value_of.items(), key=lambda item: (item[0] != background, item[1])))


def _picks_by_name(settings: SegmentSettings, value_of: Mapping[str, int]) -> bool:
    """Return whether `classes` lists some of the data's own classes, and not new names for the values."""
    drawn_keys = {label_key(name) for name in value_of if not means_background(name)}
    return isinstance(settings.classes, tuple) and any(label_key(name) in drawn_keys for name in settings.classes)


def _renamed(value_of: Mapping[str, int], settings: SegmentSettings, background: str | None) -> dict[int, str]:
    """Return the name of each value that is a class, after the settings `classes` and `ignore`."""
    ignored = list(map(codes.parse, settings.ignore or ()))
    kept = {value: name for name, value in value_of.items() if not any(low <= value <= high for low, high in ignored)}
    if not settings.classes:
        return kept
    if _picks_by_name(settings, value_of):
        picked = [class_named(name, list(value_of), "classes") for name in settings.classes]
        return {value: name for value, name in kept.items() if name in picked or name == background}
    given = settings.classes
    if not isinstance(given, dict):
        given = {str(value): name for value, name in enumerate(given)}
    spans = [(*codes.parse(key), name) for key, name in given.items()]
    renamed = {value: name for value in kept for first, last, name in spans if first <= value <= last}
    renamed = {
        value: renamed.get(value, name) for value, name in kept.items() if value in renamed or name == background
    }
    if settings.unknown != "ignore" and (unnamed := [f"{value} ({kept[value]})" for value in kept.keys() - renamed]):
        raise SettingError(
            f"classes has no name for {brief_list(unnamed)}. Name each value, as in classes='{{1: forest, 2: water}}', "
            "or pass unknown=ignore."
        )
    return renamed


def _palette(
    value_of: Mapping[str, int], names: Mapping[str, str], source: ShapeSource, background: str
) -> tuple[tuple[int, int], ...]:
    """Return each value with its colour's code: the data's own colour if it has one."""
    drawn_names = [name for name in value_of if name != background]
    colours = {background: (0, 0, 0)} | dict(zip(drawn_names, distinct_colours(len(drawn_names)), strict=True))
    colours |= {name: source.colours[label] for label, name in names.items() if label in source.colours}
    return tuple((value, codes.colour_code(*colours[name])) for name, value in value_of.items())


def _explain(
    source: ShapeSource,
    num_shapes: int,
    name_of_value: Mapping[int, str],
    settings: SegmentSettings,
    say: Callable[[str], None],
    *,
    is_exhaustive: bool,
) -> None:
    values = [f"{value} is {name}" for value, name in name_of_value.items()]
    say(f"The labels are {num_shapes:,} shapes in {source.description}: {brief_list(values)}.")
    if settings.outside != "auto":
        return
    if is_exhaustive:
        say(f"The rest is background, since {source.reason}. If they are only samples, give outside=unlabelled.")
    else:
        say(f"The rest is unlabelled, since {source.reason}. If it is a class, give outside=background.")
