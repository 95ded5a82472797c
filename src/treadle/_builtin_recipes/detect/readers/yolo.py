"""Reading YOLO's text files, with the names and the splits of Ultralytics' YAML file or of Darknet's files."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath

from treadle.errors import DataError
from treadle.recipes.files import images_under
from treadle.recipes.splits import SPLIT_NAMES, SPLIT_OF_WORD
from treadle.recipes.tables import load_yaml, read_text, tidy
from treadle.vision.annotations import AnnotatedImage, Annotations, find_annotated

from ..scene import Bounds, LabelledBox
from .folder import DataFolder, LabelledImage, Labels

MAX_FILE_BYTES = 2**26
YAML_SUFFIXES = (".yaml", ".yml")

_NAME_FILES = ("classes.txt", "labels.txt", "names.txt", "labelmap.txt", "_darknet.labels")
_CLASS_NUMBER = re.compile(r"([0-9]{1,5})(\.0*(e\+00)?)?")
_LINE = re.compile(r"^[ \t]*[0-9][0-9.e+]*([ \t,]+[-+.0-9][-+.0-9eE]*){4,}[ \t]*$", re.MULTILINE)
_UPLOAD = re.compile(r"[0-9a-f]{8}[-_]")
"""Label Studio's prefix, which the user's own images lack."""
_SHARES = (-1, 2)
"""A box may reach beyond its image. A number beyond these is no share of a side."""

_Line = tuple[int, list[float]]
"""The class, and the numbers after it."""


def read_yolo(folder: DataFolder) -> list[Labels]:
    """Return the labels in the text files that are named after images, unless none of them has a line of YOLO's."""
    images_of = folder.namesakes(path for path in folder.with_suffix(".txt") if path.name != "classes.txt")
    if uploads := [path for path, images in images_of.items() if not images and _UPLOAD.match(path.name)]:
        exports = [Annotations(path, "YOLO", [AnnotatedImage(path.stem, None)]) for path in uploads]
        found = find_annotated(exports, folder.images, folder.root)
        images_of |= {export.path: [image] for export, _, image, _ in found if image}
    texts = {path: _text(path) for path, images in images_of.items() if images}
    config_path, config = _config(folder)
    if not texts or not (config or any(map(_LINE.search, texts.values()))):
        return []
    lines = {path: _lines(path, text) for path, text in texts.items()}
    names_path, names = (config_path, _names_in(config_path, config)) if config_path else _listed_names(folder, texts)
    has_keypoints = "kpt_shape" in config or _have_flags(numbers for rows in lines.values() for _, numbers in rows)

    labels = Labels("YOLO", ids={name: number for number, name in reversed(names.items())})
    for path, rows in lines.items():
        for number, _ in rows:
            if names and number not in names:
                raise DataError(f"{path} has the class {number}, for which {names_path} has no name. Add one there.")
            labels.ids.setdefault(names.get(number, str(number)), number)
        for image in images_of[path]:
            size = folder.size_of(image) or (1, 1)
            boxes = [
                LabelledBox(names.get(number, str(number)), _bounds(numbers, size, has_keypoints=has_keypoints))
                for number, numbers in rows
            ]
            labels.images.append(LabelledImage(image, path, boxes))
    label_folders = {path.parent for path in texts}
    orphans = [path for path, images in images_of.items() if not images and path.parent in label_folders]
    labels.missing = [str(path) for path in orphans if _LINE.match(_text(path))]
    return [labels]


def configured_root(path: Path) -> Path:
    """Return the data's folder: the YAML file's own, unless the splits that it names lie elsewhere."""
    places = [Path(os.path.normpath(path.parent.absolute() / entry)) for entry, _ in _entries(_content(path))]
    folders = [place.parent for place in places if _exists(place)]
    if all(folder.is_relative_to(os.path.normpath(path.parent.absolute())) for folder in folders):
        return path.parent
    if any(images_under(path.parent)):  # the data was copied, and the file names the original
        return path.parent
    root = Path(os.path.commonpath(folders))
    return root.parent if root.name == "images" else root


def configured_splits(folder: DataFolder) -> dict[Path, str]:
    """Return the folders and the lists that the YAML file names, with their splits.

    Its paths are often another machine's, or one folder too high, so the longest end of each that is here counts.
    """
    path, config = _config(folder)
    home = path.parent if path and path in folder.others else folder.root
    splits: dict[Path, str] = {}
    for entry, split in _entries(config):
        if place := _longest_end(entry, home):
            splits.setdefault(place, split)  # a val that is the training folder is no split
    return splits


def _entries(config: Mapping[str, object]) -> Iterator[tuple[PurePosixPath, str]]:
    """Yield each path in a YAML file with its split, the training split's first."""
    prefix = PurePosixPath(str(config.get("path") or "").replace("\\", "/"))
    for split in SPLIT_NAMES:
        for value in (config.get(word) for word, named in SPLIT_OF_WORD.items() if named == split):
            for entry in value if isinstance(value, list) else [value]:
                if isinstance(entry, str) and entry:
                    yield prefix / entry.replace("\\", "/"), split


def _longest_end(entry: PurePosixPath, home: Path) -> Path | None:
    parts = [part for part in entry.parts if part.strip("/") not in ("", "..")]
    needs_two = len(parts) > 1 and parts[-2].casefold() in SPLIT_OF_WORD  # `images` alone would be every split's
    return next(filter(_exists, (home.joinpath(*parts[start:]) for start in range(len(parts) - needs_two))), None)


def _exists(path: Path) -> bool:
    try:
        return path.exists()
    except OSError:  # another machine's path may be too long, or closed to us
        return False


def _config(folder: DataFolder) -> tuple[Path | None, Mapping[str, object]]:
    """Return the YAML file that names the classes, and its content."""
    paths = [folder.data] if folder.data.is_file() and folder.data.suffix.lower() in YAML_SUFFIXES else folder.others
    configs = {path: config for path in paths if path.suffix.lower() in YAML_SUFFIXES and (config := _content(path))}
    if not configs:
        return None, {}
    first = _agreed({path: _names_in(path, config) for path, config in configs.items()}, folder)
    return first, configs[first]


def _content(path: Path) -> Mapping[str, object]:
    """Return what a YAML file holds, or nothing unless it has `names`."""
    text = _text(path)
    if not re.search(r"""(^|[{,])[ \t]*["']?names["']?[ \t]*:""", text, re.MULTILINE):
        return {}
    try:
        content = load_yaml(text)
    except Exception as error:
        raise DataError(f"{path} is not YAML that can be read: {' '.join(str(error).split())[:300]}") from None
    return content if isinstance(content, dict) and "names" in content else {}


def _names_in(path: Path, config: Mapping[str, object]) -> dict[int, str]:
    names = config["names"]
    entries = dict(enumerate(names)) if isinstance(names, list) else names
    if not isinstance(entries, dict) or not all(_CLASS_NUMBER.fullmatch(str(number)) for number in entries):
        raise DataError(f"{path}: names must be a list, or a map from the classes' numbers to their names.")
    return {int(float(number)): tidy(str(name)) or str(number) for number, name in entries.items()}


def _listed_names(folder: DataFolder, label_files: Mapping[Path, str]) -> tuple[Path | None, dict[int, str]]:
    """Return the file that has a class's name on each line, and those names."""
    paths = [path for path in folder.others if path.name.casefold() in _NAME_FILES or path.suffix.lower() == ".names"]
    parents = {parent for path in label_files for parent in path.parents if parent.is_relative_to(folder.root)}
    paths += filter(Path.is_file, [parent / "classes.txt" for parent in sorted(parents)])  # it may be predict's own
    names = {path: _names_on_lines(path) for path in paths if path not in label_files}
    if not names:
        return None, {}
    first = _agreed(names, folder)
    return first, names[first]


def _names_on_lines(path: Path) -> dict[int, str]:
    lines = map(tidy, _text(path).strip().split("\n"))
    return {number: name for number, name in enumerate(lines) if name}


def _agreed(names: Mapping[Path, Mapping[int, str]], folder: DataFolder) -> Path:
    """Return the file that names most classes. Raise if another gives one of their numbers another name."""
    first = max(names, key=lambda path: (len(names[path]), -len(path.parts), path.stem == "data"))
    for other in names:
        if not names[other].items() <= names[first].items():
            raise DataError(
                f"{first} and {other} give the classes different names. Give the right YAML file as the data, or "
                f"move the wrong one out of {folder.root}."
            )
    return first


def _text(path: Path) -> str:
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise DataError(f"{path} is over the limit of {MAX_FILE_BYTES:,} bytes. Is it a file of YOLO's?")
    return read_text(path)


def _lines(path: Path, text: str) -> list[_Line]:
    lines = []
    for line_number, line in enumerate(text.split("\n"), 1):
        fields = line.replace(",", "." if len(line.split()) > 4 and ", " not in line else " ").split()
        if not fields or fields[0].startswith("#"):
            continue
        try:
            numbers = [float(field) for field in fields[1:]]
        except ValueError:
            numbers = []
        label = _CLASS_NUMBER.fullmatch(fields[0])
        if not label or len(numbers) < 4:
            raise DataError(f"{path}, line {line_number}: {line[:80]!r} is not a class's number and a box.")
        if not all(_SHARES[0] <= number <= _SHARES[1] for number in _in_pairs(numbers)):
            raise DataError(
                f"{path}, line {line_number}: {line[:80]!r} has numbers that are no shares of the image's sides, from "
                "0 to 1. Divide pixels by the width and the height."
            )
        lines.append((int(label[1]), numbers))
    return lines


def _in_pairs(numbers: Sequence[float]) -> Sequence[float]:
    """Return the numbers without an odd last one, which is a confidence or a track's id."""
    return numbers[: len(numbers) // 2 * 2]


def _have_flags(lines: Iterable[list[float]]) -> bool:
    """Return whether the long lines are boxes with keypoints. Only their flags tell them from polygons."""
    return all(len(numbers) % 3 == 1 and {*numbers[6::3]} <= {0, 1, 2} for numbers in lines if len(numbers) > 5)


def _bounds(numbers: Sequence[float], size: tuple[int, int], *, has_keypoints: bool) -> Bounds:
    """Return a line's box in pixels. That of a polygon or a turned box is the upright one around its corners."""
    width, height = size
    numbers = _in_pairs(numbers)
    if has_keypoints or len(numbers) == 4:
        x, y, box_width, box_height = numbers[:4]
        numbers = [x - box_width / 2, y - box_height / 2, x + box_width / 2, y + box_height / 2]
    xs, ys = numbers[::2], numbers[1::2]
    return min(xs) * width, min(ys) * height, max(xs) * width, max(ys) * height
