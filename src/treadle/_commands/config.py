"""Settings from a YAML file and `key=value` arguments, checked before anything slow is imported."""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from ruamel.yaml.constructor import DuplicateKeyError

from treadle import _recipes
from treadle._formats.tables import read_text
from treadle._formats.yaml_files import load_yaml
from treadle._recipes.core.settings import Settings
from treadle.errors import SettingError, nearest

_ASSIGNMENT = re.compile(r"([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)
_PATHS = ("data", "init_from", "cache_dir", "gallery", "centres", "labels")
_MAX_FILE = 100_000


@dataclass(frozen=True)
class Config:
    recipe: str
    data: str
    settings: Settings


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """The plain arguments, and the `key=value` ones. A file whose name has `=` in it stays a file."""
    plain, overrides = [], {}
    for argument in arguments:
        match = _ASSIGNMENT.fullmatch(argument)
        if not match or _exists(argument):
            plain.append(argument)
            continue
        key, text = match[1].replace("-", "_"), match[2]
        if key in overrides:
            raise SettingError(f"{key} is given twice on the command line.")
        if key in _PATHS and text not in ("", "null", "none"):
            overrides[key] = str(_expanded(text))
        else:  # to YAML a colour is a comment, and a pattern an alias
            overrides[key] = text if text.startswith(("#", "*")) else parse(text, argument)
    return plain, overrides


def for_training(target: str, data: str | None, overrides: Mapping[str, Any], command: str = "train") -> Config:
    """`target` is a recipe's name, or a YAML file that names one."""
    is_file = target not in _recipes.names() and (target.lower().endswith((".yaml", ".yml")) or _exists(target))
    written, places = _read_file(Path(target)) if is_file else ({"recipe": target}, {})
    given = {**written, **overrides}
    recipe, data = given.pop("recipe", None), given.pop("data", None) if data is None else data
    given.pop("data", None)
    if recipe is None:
        raise SettingError(f"{target} does not name its recipe. Add a line such as `recipe: classify`.")
    kind = _recipes.settings_of(recipe)
    places = {key: place for key, place in places.items() if key not in overrides}
    settings = validated(kind, {**kind.defaults_for(str(data), given), **given}, places)
    if data is None:
        raise SettingError(
            f"Name the data: treadle {command} {target} DATA. To try it out: treadle {command} classify digits"
        )
    return Config(recipe, str(data), settings)


def validated(kind: type[Settings], values: Mapping[str, Any], places: Mapping[str, str]) -> Settings:
    """`places` says where in a file each key stood."""
    try:
        return kind.model_validate(values)
    except ValidationError as failure:
        problems: dict[str, str] = {}
        for error in failure.errors(include_input=False):
            key = str(error["loc"][0]) if error["loc"] else ""
            if not key:  # settings that do not go together
                problem = f"{error['msg'].removeprefix('Value error, ')}."
            elif key in kind.model_fields:
                problem = f"{key}={str(values[key])[:80]}: {error['msg'].removeprefix('Value error, ')}."
            else:
                problem = f"There is no setting {key!r}.{nearest(key, kind.model_fields)}"
            problems.setdefault(key, places.get(key, "") + problem)
        raise SettingError("\n".join(problems.values())) from None


def as_written(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return ",".join(map(str, value)) or "[]"
    if isinstance(value, dict):
        return shlex.quote(json.dumps(value, ensure_ascii=False))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    if path.is_file() and path.stat().st_size > _MAX_FILE:
        raise SettingError(f"{path} is over {_MAX_FILE:,} bytes, which is too large for a file of settings.")
    text = re.sub("[\u00a0\u202f]", " ", read_text(path))  # no-break spaces come along from web pages
    values = parse(text, str(path), is_file=True)
    if not isinstance(values, dict):
        raise SettingError(f"{path} must hold lines of `key: value`, beginning with one such as `recipe: classify`.")
    places: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        places.setdefault(line.partition(":")[0].strip(" \"'"), f"{path}, line {number}: ")
    for key in _PATHS:  # a path in a file is taken from that file's folder, if it leads anywhere from there
        if isinstance(values.get(key), str) and _exists(path.parent / _expanded(values[key])):
            values[key] = str(path.parent / _expanded(values[key]))
    return {str(key): value for key, value in values.items()}, places


def parse(text: str, source: str, *, is_file: bool = False) -> Any:
    try:
        value = load_yaml(text)
        repr(value)  # a number may be too long to print
        return value
    except Exception as error:  # its tags and escapes raise errors of many kinds
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None) or "this is not YAML"
        if isinstance(error, DuplicateKeyError):
            problem = f"{str(problem).split(' with value')[0].removeprefix('found duplicate key ')} is set twice"
        raise SettingError(f"{source}{f', line {mark.line + 1}' if mark and is_file else ''}: {problem}.") from None


def _expanded(text: str) -> Path:
    """`Path.expanduser` raises for an unknown user."""
    return Path(text if "\0" in text else os.path.expanduser(text))  # noqa: PTH111


def _exists(path: str | Path) -> bool:
    try:
        return Path(path).exists()
    except (OSError, ValueError):
        return False
