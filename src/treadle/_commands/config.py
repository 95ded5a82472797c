"""A command's config: the recipe, the data and the settings, from a YAML file and `key=value` arguments.

They are validated before anything slow is imported.
"""

import json
import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError
from ruamel.yaml.constructor import DuplicateKeyError

from treadle import _recipes
from treadle._commands.initial_model import settings_of_weights
from treadle._formats.tables import read_text
from treadle._formats.yaml_files import load_yaml
from treadle._recipes.core.settings import Settings
from treadle._recipes.image.settings import ImageSettings
from treadle._remote.location import checked_url
from treadle._run import names
from treadle._run.files import read_optional_json, require_local
from treadle._urls import as_url
from treadle.errors import SettingError, did_you_mean

_ASSIGNMENT = re.compile(r"([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)
_PATH_KEYS = ("data", "init_from", "from_checkpoint", "cache_dir", "gallery", "centres", "labels")
_PATH_LIST_KEYS = ("dictionary",)
_SETTLED_AT_THE_START = ("precision", "epochs", "validate_every", "views", "monitor")
_MAX_FILE_BYTES = 100_000
_MAX_VALUE_CHARACTERS = 80


@dataclass(frozen=True)
class Config:
    """What to train: a recipe by its name, its data, and its settings."""

    recipe: str
    data: str
    settings: Settings
    user_values: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The settings that the user gave to `for_training`, without any default."""
    inherited: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The defaults that it has from a parent run, or from `init_from`. They win over any others."""

    def with_defaults(self, defaults: Mapping[str, object]) -> "Config":
        """Return a config from `for_training` anew, with `defaults` for the settings that the user did not give."""
        values = {**defaults, **self.inherited, **self.user_values}
        return replace(self, settings=_with_recipe_defaults(type(self.settings), self.data, values, {}))

    def keeping_choices_of(self, stored: "Config") -> "Config":
        """Return it with what a run chose at its start, such as its precision, in the place of each `auto`."""
        keys = [key for key in _SETTLED_AT_THE_START if getattr(self.settings, key, None) == "auto"]
        choices = {key: getattr(stored.settings, key) for key in keys}
        return replace(self, settings=self.settings.model_copy(update=choices))


class Request(NamedTuple):
    """What a command line and its YAML file say, before any default."""

    recipe: str
    data: str | None
    values: dict[str, Any]
    locations: dict[str, str]
    """Where the file has each of its keys, for messages."""

    def to_config(self, data: str, inherited: Mapping[str, Any]) -> Config:
        """Return the config, with `inherited` and then the recipe's defaults for the settings that are not given."""
        values = {**inherited, **self.values}
        settings = _with_recipe_defaults(_recipes.settings_of(self.recipe), data, values, self.locations)
        return Config(self.recipe, data, settings, self.values, inherited)


def split_arguments(arguments: Sequence[str]) -> tuple[list[str], dict[str, Any]]:
    """Return the positional arguments, and the `key=value` ones. A file whose name has `=` in it stays a file."""
    positional = []
    overrides: dict[str, Any] = {}
    for argument in arguments:
        match = _ASSIGNMENT.fullmatch(argument)
        if not match or _exists(argument):
            require_local(argument, "The data")
            positional.append(argument)
            continue
        key = match[1].replace("-", "_")
        text = match[2]
        if key in overrides:
            raise SettingError(f"{key} is given twice on the command line.")
        if key in _PATH_KEYS and text not in ("", "null", "none"):
            overrides[key] = _url_setting(key, text) or str(_expand_user(text))
        elif text.startswith(("#", "*")):  # to YAML a colour is a comment, and a pattern an alias
            overrides[key] = text
        else:
            overrides[key] = parse_yaml(text, argument)
    return positional, overrides


def read_request(target: str, data: str | None, overrides: Mapping[str, Any]) -> Request:
    """Return what a command that starts from data asks for.

    Args:
        target: a recipe's name, or a YAML file that names one.
        data: the data on the command line, which wins over the file's.
        overrides: the `key=value` arguments, which win over the file's settings.
    """
    require_local(target, "A file of settings")
    is_file = target not in _recipes.names() and (target.lower().endswith((".yaml", ".yml")) or _exists(target))
    if is_file:
        _refuse_folder(target)
    in_file, locations = _read_file(Path(target)) if is_file else ({"recipe": target}, {})
    user_values = {**in_file, **overrides}
    recipe = user_values.pop("recipe", None)
    data_as_setting = user_values.pop("data", None)
    if data is None:
        data = data_as_setting
    if recipe is None:
        raise SettingError(f"{target} does not name its recipe. Add a line such as `recipe: classify`.")
    locations = {key: location for key, location in locations.items() if key not in overrides}
    return Request(recipe, None if data is None else str(data), user_values, locations)


def for_training(target: str, data: str | None, overrides: Mapping[str, Any], command: str = "train") -> Config:
    """Return the config of a run that is no branch. The arguments are those of `read_request`, and a command's name."""
    request = read_request(target, data, overrides)
    config = request.to_config(str(request.data), {})
    settings = config.settings
    if isinstance(settings, ImageSettings) and settings.EFFORTS and settings.init_from:
        of_weights = settings_of_weights(settings.init_from)
        if request.values.get("model", of_weights.get("model")) == of_weights.get("model"):
            inherited = {key: value for key, value in of_weights.items() if key in type(settings).model_fields}
            config = request.to_config(config.data, inherited)
    if request.data is None:
        raise SettingError(
            f"Name the data: treadle {command} {target} DATA. To try it out: treadle {command} classify digits"
        )
    return config


def validated(settings_class: type[Settings], values: Mapping[str, Any], locations: Mapping[str, str]) -> Settings:
    """Return the settings, or raise a `SettingError` with a line for each wrong one.

    `locations` has the start of that line for the keys that come from a file, such as `a.yaml, line 3: `.
    """
    try:
        return settings_class.model_validate(values)
    except ValidationError as failure:
        problems: dict[str, str] = {}
        for error in failure.errors(include_input=False):
            key = str(error["loc"][0]) if error["loc"] else ""
            message = error["msg"].removeprefix("Value error, ")
            if not key:  # settings that do not go together
                problem = f"{message}."
            elif key in settings_class.model_fields:
                problem = f"{key}={str(values[key])[:_MAX_VALUE_CHARACTERS]}: {message}."
            else:
                problem = f"There is no setting {key!r}.{did_you_mean(key, settings_class.model_fields)}"
            problems.setdefault(key, locations.get(key, "") + problem)
        raise SettingError("\n".join(problems.values())) from None


def as_written(value: object) -> str:
    """Return a setting's value as it is written on the command line."""
    if isinstance(value, (tuple, list)):
        return ",".join(map(str, value)) or "[]"
    if isinstance(value, dict):
        return shlex.quote(json.dumps(value, ensure_ascii=False))
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return str(value)


def parse_yaml(text: str, source: str, *, is_file: bool = False) -> Any:
    """Return the value in a YAML text. Raise a `SettingError` that names `source`, and for a file the line."""
    try:
        value = load_yaml(text)
        repr(value)  # a number may be too long to print
        return value
    except Exception as error:  # its tags and escapes raise errors of many kinds
        problem = getattr(error, "problem", None) or "this is not YAML"
        if isinstance(error, DuplicateKeyError):
            key = str(problem).split(" with value")[0].removeprefix("found duplicate key ")
            problem = f"{key} is set twice"
        mark = getattr(error, "problem_mark", None)
        location = f"{source}, line {mark.line + 1}" if mark and is_file else source
        raise SettingError(f"{location}: {problem}.") from None


def _with_recipe_defaults(
    settings_class: type[Settings], data: str, values: Mapping[str, Any], locations: Mapping[str, str]
) -> Settings:
    return validated(settings_class, {**settings_class.defaults_for(data, values), **values}, locations)


def _refuse_folder(target: str) -> None:
    """Raise if a run or the data was given in the place of the recipe."""
    if not Path(target).is_dir():
        return
    quoted = shlex.quote(target)
    if not names.is_run(Path(target)):
        raise SettingError(f"{target} is a folder. Name a recipe first, and then the data, as in: classify {quoted}")
    info = read_optional_json(Path(target, names.METADATA)).get("info")
    recipe = info.get("recipe", "RECIPE") if isinstance(info, dict) else "RECIPE"
    raise SettingError(
        f"{target} is a run, and this command takes a recipe or a YAML file. For that run's data, settings and "
        f"model, give: {recipe} from_checkpoint={quoted}"
    )


def _read_file(path: Path) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the values in a config file, and the location of each for messages."""
    if path.is_file() and path.stat().st_size > _MAX_FILE_BYTES:
        raise SettingError(f"{path} is over {_MAX_FILE_BYTES:,} bytes, which is too large for a file of settings.")
    text = re.sub("[\u00a0\u202f]", " ", read_text(path))  # no-break spaces come along from web pages
    values = parse_yaml(text, str(path), is_file=True)
    if not isinstance(values, dict):
        raise SettingError(f"{path} must hold lines of `key: value`, beginning with one such as `recipe: classify`.")
    locations: dict[str, str] = {}
    for number, line in enumerate(text.split("\n"), 1):
        key = line.partition(":")[0].strip(" \"'")
        locations.setdefault(key, f"{path}, line {number}: ")
    for key in (*_PATH_KEYS, *_PATH_LIST_KEYS):
        if key in values:
            values[key] = _path_from(path.parent, key, values[key])
    return {str(key): value for key, value in values.items()}, locations


def _path_from(folder: Path, key: str, value: object) -> object:
    """Return a setting's path, or list of paths, as taken from a folder, if it leads anywhere from there."""
    if isinstance(value, list):
        return [_path_from(folder, key, item) for item in value]
    if not isinstance(value, str):
        return value
    in_folder = folder / _expand_user(value)
    return _url_setting(key, value) or (str(in_folder) if _exists(in_folder) else value)


def check_url_setting(key: str, text: str) -> None:
    """Raise `SettingError` if the value of a path's setting is a URL that it cannot take."""
    if key in _PATH_KEYS:
        _url_setting(key, text)


def _url_setting(key: str, text: str) -> str | None:
    """Return the checked URL that a setting names, or None for a local path. Only a run may be in a store."""
    if key not in ("init_from", "from_checkpoint"):
        require_local(text, key)
    url = as_url(text)
    return url and checked_url(url)


def _expand_user(text: str) -> Path:
    """Expand a leading `~`. `Path.expanduser` would raise for an unknown user."""
    return Path(text if "\0" in text else os.path.expanduser(text))  # noqa: PTH111


def _exists(path: str | Path) -> bool:
    """Return whether the path exists. Text that cannot be a path does not."""
    try:
        return Path(path).exists()
    except (OSError, ValueError):
        return False
