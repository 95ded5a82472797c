"""The classes: from the settings, a preset, a file or the masks themselves. Where only the user can know, it asks."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle._recipes.samples import Say
from treadle._recipes.segment import codes, isprs
from treadle._recipes.segment.legend_files import legends_in
from treadle._recipes.segment.masks import IGNORED, Legend
from treadle._recipes.segment.settings import SegmentSettings
from treadle._recipes.segment.survey import Survey
from treadle.errors import DataError, SettingError

_UNLABELLED = {"void", "unlabeled", "unlabelled", "ignore", "ignored"}
_MOST_TO_PASTE = 40


class _Source(NamedTuple):
    """Names by code, with what their source would choose for three settings."""

    names: Mapping[str, str]
    ignore: Sequence[str] | None = None
    unknown: str = "refuse"
    mean_without: Sequence[str] = ()


def name_classes(survey: Survey, settings: SegmentSettings, data: Path, say: Say, *, is_isprs: bool) -> dict[str, Any]:
    """The facts: the classes, the legend, and the classes that the means leave out."""
    source = _source(survey, settings, data, say, is_isprs=is_isprs)
    named = [(*codes.parse(key), name) for key, name in source.names.items()]
    ignore = source.ignore if settings.ignore is None else settings.ignore
    if ignore is None:
        is_class = any(first <= 255 <= last for first, last, _ in named) if named else survey.shares.keys() <= {0, 255}
        ignore = () if is_class or survey.is_coloured else ("255",)
        others = sum(share for code, share in survey.shares.items() if code not in (0, 255))
        if ignore and not named and survey.shares.get(255, 0) > 3 * others:
            raise DataError(
                f"The masks of {data} are nearly all 0 and 255, but also hold other values. Say what 255 is, with one "
                "of:\n  classes='{0: background, 1-255: object}'\n  ignore=255"
            )
    ignored = list(map(codes.parse, ignore))
    named = named or [(code, code, survey.written(code)) for code in survey.shares]
    named = [own for own in named if not any(low <= own[0] and own[1] <= high for low, high in ignored)]
    classes = list(dict.fromkeys(name for _, _, name in named))
    if len(classes) >= IGNORED and not source.names:
        common = [code for code, share in survey.shares.items() if share > 0.005]
        raise DataError(
            f"The masks have too many values or colours to be labels: {survey.busiest()}. If they were saved as JPEG "
            f"or resized smoothly, name the true ones:\n{_to_paste(survey, common)}\nunknown: nearest"
        )
    if not 2 <= len(classes) < IGNORED:
        raise DataError(f"Segmenting takes 2 to 254 classes, and {data} has {len(classes)}: {', '.join(classes[:9])}")
    without = source.mean_without if settings.mean_without is None else settings.mean_without
    for stray in set(settings.mean_without or ()) - set(classes):
        raise SettingError(f"mean_without names {stray!r}, which is none of {', '.join(classes)}.")
    if set(without) >= set(classes):
        raise SettingError("mean_without leaves no class.")
    spans = [(first, last, classes.index(name)) for first, last, name in named] + [(*own, IGNORED) for own in ignored]
    unknown, by_index = settings.unknown or source.unknown, settings.palette == "indices"
    legend = Legend(tuple(spans), unknown, survey.is_coloured, survey.palette, by_index)
    _explain(survey, legend, ignore, say, is_named=bool(source.names))
    return {"classes": classes, "legend": asdict(legend), "mean_without": without, "suffix": survey.suffix}


def _source(survey: Survey, settings: SegmentSettings, data: Path, say: Say, *, is_isprs: bool) -> _Source:
    if isinstance(settings.classes, dict) and settings.classes:
        return _Source(settings.classes)
    if settings.classes and survey.is_coloured:
        paste = _to_paste(survey, list(survey.shares))
        raise SettingError(f"These masks hold colours, so classes must say which is which:\n{paste}")
    if settings.classes and len(settings.classes) == 2 and survey.shares.keys() == {0, 255}:
        return _Source(dict(zip(("0", "255"), settings.classes, strict=True)))
    if settings.classes:
        return _Source({str(value): name for value, name in enumerate(settings.classes)})
    if is_isprs:
        say("This is the ISPRS benchmark: its classes and splits are used, and the means leave out clutter.")
        unknown = "nearest" if survey.is_coloured else "refuse"  # two of Potsdam's masks are slightly off the palette
        return _Source(*isprs.legend(is_coloured=survey.is_coloured), unknown, isprs.NOT_IN_THE_MEAN)
    if survey.is_blurred_binary():
        say("The masks are black and white with soft edges: a pixel counts as the nearer of the two.")
        return _Source({"0": "background", "255": "object"}, unknown="nearest")
    for path, legends in legends_in(data, say):
        for names in legends:
            known = {codes.parse(key)[0] for key in names} | (set() if survey.is_coloured else {255})
            if survey.shares.keys() == {0, 255} and "255" not in names and not survey.is_coloured:
                names = dict(zip(("0", "255"), names.values(), strict=True)) if len(names) == 2 else {}
            if names and sum(survey.shares.get(code, 0) for code in known) > 0.99:
                shown = ", ".join(f"{key} is {name}" for key, name in list(names.items())[:12])
                say(f"The classes are named in {path}: {shown}{', ...' if len(names) > 12 else '.'}")
                void = [key for key, name in names.items() if name.strip("_").casefold() in _UNLABELLED]
                is_spare = not survey.is_coloured and "255" not in names
                return _Source(names, void + ["255"] * is_spare) if len(names) - len(void) > 1 else _Source(names)
        say(f"{path} does not list what the masks hold, and is passed over.")
    return _Source({})


def _explain(survey: Survey, legend: Legend, ignore: Sequence[str], say: Say, *, is_named: bool) -> None:
    found = np.array(list(survey.shares))
    classes = legend.classes_of(found)
    ignored, stray = (list(map(survey.written, found[classes == own][:12].tolist())) for own in (IGNORED, -1))
    if ignored and legend.unknown != "nearest":
        say(f"Ignored as unlabelled: {', '.join(ignored)}.")
    if not is_named:
        paste = _to_paste(survey, found[classes != IGNORED].tolist())
        say(
            f"With no legend, each {'colour' if survey.is_coloured else 'value'} of the masks is a class. To name, "
            f"merge or ignore some, put this in a file of settings and edit it:\n{paste}\nignore: {json.dumps(ignored)}"
        )
    elif stray:
        say(
            "The masks hold values or colours that no class stands for. Add them to classes, or give one of these "
            f"settings:\n  ignore: {json.dumps([*(ignore if ignored else ()), *stray])}\n  unknown: ignore\n"
            "  unknown: nearest"
        )


def _to_paste(survey: Survey, shown: Sequence[int]) -> str:
    lines = [
        f"  '{survey.written(code)}': class_{number}  # {survey.shares[code]:.2%} of the pixels"
        for number, code in enumerate(shown[:_MOST_TO_PASTE])
    ]
    more = [f"  # and {len(shown) - _MOST_TO_PASTE} more"] if shown[_MOST_TO_PASTE:] else []
    return "\n".join(["recipe: segment", "classes:", *lines, *more])
