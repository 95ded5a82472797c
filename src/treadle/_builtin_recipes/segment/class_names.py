"""Naming the classes of masks: from the settings, a preset, a legend file or the masks themselves.

Where only the user can know what a value stands for, the data is refused with the setting to give.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from treadle.errors import DataError, SettingError, did_you_mean
from treadle.recipes.outputs import brief_list
from treadle.recipes.tables import label_key, unify_spellings

from . import codes, isprs
from .legend_files import legends_in
from .masks import IGNORED, LOSSY, Legend
from .settings import SegmentSettings
from .survey import Survey

_UNLABELLED = {"void", "unlabeled", "unlabelled", "ignore", "ignored", "nodata"}
_MOST_TO_PASTE = 40


class _Span(NamedTuple):
    """A range of codes, both ends included, that stands for one class."""

    first: int
    last: int
    name: str

    def holds(self, code: int) -> bool:
        return self.first <= code <= self.last


class _Source(NamedTuple):
    """Class names by value or colour, with the defaults that their source gives three settings."""

    names: Mapping[str, str]
    ignore: Sequence[str] | None = None
    unknown: str = "refuse"
    mean_without: Sequence[str] = ()


def name_classes(
    survey: Survey, settings: SegmentSettings, data: Path, say: Callable[[str], None], *, is_isprs: bool
) -> dict[str, Any]:
    """Return the facts to store with a run: the classes, the legend, and the classes that the means leave out."""
    source = _choose_source(survey, settings, data, say, is_isprs=is_isprs)
    spelled = unify_spellings(source.names.values(), spelling=settings.spelling, what="classes")
    named_spans = [_Span(*codes.parse(key), spelled[name]) for key, name in source.names.items()]
    unknown = settings.unknown or ("nearest" if _is_soft_black_and_white(survey, named_spans) else source.unknown)
    _refuse_blends(survey, is_named=bool(named_spans), unknown=unknown)
    ignore = source.ignore if settings.ignore is None else settings.ignore
    if ignore is None:
        ignore = _unlabelled_by_custom(survey, named_spans, data)
    ignored = list(map(codes.parse, ignore))
    ignored += [(code, code) for code in _named_no_data(survey, named_spans, ignored)]
    named_spans = named_spans or [_Span(code, code, survey.format_code(code)) for code in survey.shares]
    named_spans = [
        span for span in named_spans if not any(low <= span.first and span.last <= high for low, high in ignored)
    ]
    classes = list(dict.fromkeys(span.name for span in named_spans))
    if not 2 <= len(classes) < IGNORED:
        raise DataError(
            f"Segmenting takes 2 to 254 classes, and {data} has {len(classes)}: {', '.join(classes[:9])}"
            + "".join(
                f"\n{_describe_no_data(survey, code)} If it is a class, pass no_data=images." for code in survey.no_data
            )
        )
    mean_without = source.mean_without
    if settings.mean_without is not None:
        mean_without = tuple(class_named(name, classes, "mean_without") for name in settings.mean_without)
    if set(mean_without) >= set(classes):
        raise SettingError("mean_without leaves no class.")
    spans = [(first, last, classes.index(name)) for first, last, name in named_spans]
    spans += [(first, last, IGNORED) for first, last in ignored]
    legend = Legend(
        tuple(spans),
        unknown,
        survey.is_coloured,
        survey.palette,
        trusts_indices=settings.palette == "indices",
        stretches=survey.stretches or _are_greys(named_spans),
        no_data=next(iter(survey.no_data), None),
    )
    _explain(survey, legend, ignore, say, is_named=bool(source.names))
    return {
        "classes": classes,
        "legend": asdict(legend),
        "mean_without": mean_without,
        "suffix": survey.suffix,
        "one_bit": survey.is_one_bit,
    }


def class_named(name: str, classes: Sequence[str], setting: str) -> str:
    """Return the class that a setting names, however it is spelled."""
    matches = [name] if name in classes else [other for other in classes if label_key(other) == label_key(name)]
    if len(matches) != 1:
        raise SettingError(
            f"{setting} names {name!r}, which is none of {brief_list(classes)}.{did_you_mean(name, classes)}"
        )
    return matches[0]


def _choose_source(
    survey: Survey, settings: SegmentSettings, data: Path, say: Callable[[str], None], *, is_isprs: bool
) -> _Source:
    """Return the first of these that names the classes: the settings, the preset, a legend file."""
    if isinstance(settings.classes, dict) and settings.classes:
        return _Source(settings.classes)
    if settings.classes and survey.is_coloured:
        paste = _settings_to_paste(survey, list(survey.shares))
        raise SettingError(f"These masks hold colours, so classes must say which is which:\n{paste}")
    if settings.classes and len(settings.classes) == 2 and (white := survey.object_value()):
        return _Source(dict(zip(("0", str(white)), settings.classes, strict=True)))
    if settings.classes:
        return _Source({str(value): name for value, name in enumerate(settings.classes)})
    if is_isprs:
        say("This is the ISPRS benchmark: its classes and splits are used, and the means leave out clutter.")
        unknown = "nearest" if survey.is_coloured else "refuse"  # two of Potsdam's masks are slightly off the palette
        return _Source(*isprs.legend(is_coloured=survey.is_coloured), unknown, isprs.NOT_IN_THE_MEAN)
    for path, legends in legends_in(data, say):
        for names in legends:
            if source := _from_legend_file(names, survey):
                shown = ", ".join(f"{key} is {name}" for key, name in list(source.names.items())[:12])
                say(f"The classes are named in {path}: {shown}{', ...' if len(names) > 12 else '.'}")
                return source
        say(f"{path} does not list what the masks hold, and is passed over.")
    if survey.is_blurred_binary():
        return _Source({"0": "background", "255": "object"})
    return _Source({})


def _from_legend_file(names: Mapping[str, str], survey: Survey) -> _Source | None:
    """Return a legend file's names, if they are those of what the masks hold."""
    listed_codes = [codes.parse(key)[0] for key in names]
    if white := survey.object_value():
        if set(listed_codes) == {0, white}:
            return _Source(names)
        if len(names) == 2 and not any(code & codes.COLOUR for code in listed_codes):
            first, second = (name for _, name in sorted(zip(listed_codes, names.values(), strict=True)))
            return _Source({"0": first, str(white): second})
        if white not in listed_codes:
            return None
    void_codes = [code for code in _customary_void_codes(survey) if code not in listed_codes]
    if sum(survey.shares.get(code, 0) for code in {*listed_codes, *void_codes}) <= 0.99 or survey.mixes_1_and_255():
        return None
    void = [key for key, name in names.items() if means_unlabelled(name)]
    return (
        _Source(names, [*void, *map(survey.format_code, void_codes)]) if len(names) - len(void) > 1 else _Source(names)
    )


def _customary_void_codes(survey: Survey) -> list[int]:
    """Return the codes that by custom mark what is unlabelled: 255, the same in 16 bits, and negative values."""
    return [] if survey.is_coloured else [255, *(code for code in survey.shares if code >= codes.LARGEST_VALUE)]


def _unlabelled_by_custom(survey: Survey, named_spans: Sequence[_Span], data: Path) -> list[str]:
    """Return the default for `ignore`. Raise if 255 may as well be a class."""
    if named_spans:
        void_codes = [
            code for code in _customary_void_codes(survey) if not any(span.holds(code) for span in named_spans)
        ]
    else:
        is_binary = survey.object_value() is not None or survey.shares.keys() == {1, codes.value_code(-1)}
        void_codes = [code for code in _customary_void_codes(survey) if not (is_binary and code in survey.shares)]
    other_share = sum(share for code, share in survey.shares.items() if code not in (0, 255))
    is_mostly_255 = not named_spans and survey.shares.get(255, 0) > 3 * other_share
    if 255 in void_codes and (is_mostly_255 or survey.mixes_1_and_255()):
        raise DataError(
            f"The masks of {data} are {'nearly all' if is_mostly_255 else 'in part'} 0 and 255, but also hold other "
            "values. Say what 255 is, with one of:\n  classes='{0: background, 1-255: object}'\n  ignore=255"
        )
    return list(map(survey.format_code, void_codes))


def _named_no_data(survey: Survey, named_spans: Sequence[_Span], ignored: Sequence[tuple[int, int]]) -> list[int]:
    """Return the declared no-data values with a name such as `no data`. Raise if one has a class's name."""
    no_data_codes = []
    for code in survey.no_data:
        name = next((span.name for span in reversed(named_spans) if span.holds(code)), None)
        if name is None or any(low <= code <= high for low, high in ignored):
            continue
        if not means_unlabelled(name):
            raise DataError(
                f"{_describe_no_data(survey, code)} But it is also the class {name!r}. Say which holds, with one of:\n"
                f"  ignore={codes.value_of(code)}\n  no_data=images"
            )
        no_data_codes.append(code)
    return no_data_codes


def _describe_no_data(survey: Survey, code: int) -> str:
    return f"{survey.no_data[code]} declares {codes.value_of(code)} to be no data."


def means_unlabelled(name: str) -> bool:
    return re.sub(r"[\W_]", "", label_key(name)) in _UNLABELLED


def means_background(name: str) -> bool:
    return re.sub(r"[\W_]", "", label_key(name)) == "background"


def _are_greys(named_spans: Sequence[_Span]) -> bool:
    """Return whether white is a class and the value 1 is none, so that 1 in a mask of one bit means white."""
    return any(span.holds(255) for span in named_spans) and not any(span.first == 1 for span in named_spans)


def _is_soft_black_and_white(survey: Survey, named_spans: Sequence[_Span]) -> bool:
    """Return whether the masks are black and white with soft edges, and two classes part them in the middle."""
    first_codes = sorted(span.first for span in named_spans)
    return len(first_codes) == 2 and first_codes[0] == 0 and 64 <= first_codes[1] <= 255 and survey.is_blurred_binary()


def _refuse_blends(survey: Survey, *, is_named: bool, unknown: str) -> None:
    """Raise if lossy files or smooth resizing have made values that nobody drew, which would become classes."""
    common = [code for code, share in survey.shares.items() if share > 0.005]
    remedy = f"name the true ones:\n{_settings_to_paste(survey, common)}\nunknown: nearest"
    if survey.lossy_mask and (not is_named or unknown == "refuse"):
        raise DataError(
            f"{survey.lossy_mask} {LOSSY}. Export the masks again as PNG. Values or colours that lie far apart can be "
            f"recovered, unlike 0, 1 and 2, if you {remedy}"
        )
    if not is_named and (len(survey.shares) > IGNORED or survey.has_blends()):
        raise DataError(
            f"The masks have too many values or colours to be labels: {survey.describe_mask_with_most_codes()}. "
            f"If they were saved as JPEG or resized smoothly, {remedy}"
        )


def _explain(
    survey: Survey, legend: Legend, ignore: Sequence[str], say: Callable[[str], None], *, is_named: bool
) -> None:
    """Tell the user how the masks are read, and which settings change that."""
    mask_codes = np.array(list(survey.shares), np.int64)
    classes = legend.classes_of(mask_codes)
    ignored = [survey.format_code(code) for code in mask_codes[classes == IGNORED][:12].tolist()]
    stray = [survey.format_code(code) for code in mask_codes[classes == -1][:12].tolist()]
    if legend.unknown == "nearest" and survey.is_blurred_binary():
        say("The masks are black and white with soft edges: a pixel counts as the nearer of the two.")
    if ignored and legend.unknown != "nearest":
        say(f"Ignored as unlabelled: {', '.join(ignored)}.")
    if not is_named:
        paste = _settings_to_paste(survey, mask_codes[classes != IGNORED].tolist())
        say(
            f"With no legend, each {'colour' if survey.is_coloured else 'value'} of the masks is a class. To name, "
            f"merge or ignore some, put this in a file of settings and edit it:\n{paste}\nignore: {json.dumps(ignored)}"
        )
    elif stray:
        to_ignore = [*ignore, *stray] if ignored else stray
        say(
            "The masks hold values or colours that no class stands for. Add them to classes, or give one of these "
            f"settings:\n  ignore: {json.dumps(to_ignore)}\n  unknown: ignore\n"
            "  unknown: nearest"
        )


def _settings_to_paste(survey: Survey, shown: Sequence[int]) -> str:
    """Return settings that name these codes, for the user to paste and edit."""
    lines = [
        f"  '{survey.format_code(code)}': class_{number}  # {survey.shares[code]:.2%} of the pixels"
        for number, code in enumerate(shown[:_MOST_TO_PASTE])
    ]
    if len(shown) > _MOST_TO_PASTE:
        lines.append(f"  # and {len(shown) - _MOST_TO_PASTE} more")
    return "\n".join(["recipe: segment", "classes:", *lines])
