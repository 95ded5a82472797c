"""The reference of the recipes' settings, for `--help` and for the manual."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args, get_origin

from treadle import _recipes
from treadle._commands.config import as_written
from treadle._recipes.core.settings import Settings, on_resume_of

_HELP_COLUMN_WIDTH = 26


class SettingRow(NamedTuple):
    """A setting as the help and the manual show it."""

    key: str
    default: str
    description: str
    on_resume: str


def settings_tables(recipes: Sequence[str]) -> dict[str, list[SettingRow]]:
    """Return the settings that all recipes share, and then those that each recipe adds or gives another default."""
    common = _rows(Settings)
    tables = {"every recipe": common}
    for recipe in recipes:
        tables[recipe] = [row for row in _rows(_recipes.settings_of(recipe)) if row not in common]
    return tables


def settings_help() -> str:
    """Return the end of `treadle train --help`."""
    paragraphs = []
    for title, rows in settings_tables(_recipes.names()).items():
        lines = [f"Settings of {title}, with their defaults:"]
        for row in rows:
            assignment = f"{row.key}={row.default} "
            lines.append(f"  {assignment:<{_HELP_COLUMN_WIDTH}}{row.description}")
        paragraphs.append("\n".join(lines))
    return "\n\n".join(paragraphs)


def settings_page() -> str:
    """Return `docs/settings.md`. To write it anew: `python -m treadle._cli.reference > docs/settings.md`."""
    lines = [
        "# Settings",
        "",
        "What `treadle train --help` lists. The last column says whether a [resume](command.md#resume) may change it.",
        "Where a recipe's table repeats a key of the first, its default holds.",
    ]
    for title, rows in settings_tables(_recipes.BUILT_IN).items():
        lines += ["", f"## {title.capitalize()}", "", "| key | default | meaning | at a resume |", "|---|---|---|---|"]
        lines += [f"| `{key}` | `{default}` | {text} | {change} |" for key, default, text, change in rows]
        if title in _recipes.BUILT_IN:
            lines += _other_defaults(_recipes.settings_of(title))
    return "\n".join(lines)


def _other_defaults(settings_class: type[Settings]) -> list[str]:
    """Return a table of the defaults that `effort` or a convolutional model changes, if the recipe has those."""
    if not getattr(settings_class, "EFFORTS", None):
        return []
    usual = settings_class.model_validate(settings_class.defaults_for("", {})).model_dump()
    lines = ["", "| with | the defaults become |", "|---|---|"]
    for key, value in (("effort", "quick"), ("effort", "best"), ("model", "resnet18"), ("pretrained", "false")):
        settings = settings_class.model_validate(settings_class.defaults_for("", {key: value})).model_dump()
        changed = [name for name in settings if name != key and settings[name] != usual[name]]
        assignments = " ".join(f"`{name}={as_written(settings[name])}`" for name in changed)
        length = "longer, with more" if value == "best" else "shorter, with fewer"
        lines.append(f"| `{key}={value}` | {assignments or f'Only {length} views.'} |")
    return lines


def _rows(settings_class: type[Settings]) -> list[SettingRow]:
    rows = []
    defaults = settings_class.defaults_for("", {})
    for key, field in settings_class.model_fields.items():
        description = _choices(field.annotation) + (field.description or "")
        default = as_written(defaults.get(key, field.default))
        rows.append(SettingRow(key, default, description, on_resume_of(settings_class, key)))
    return rows


def _choices(annotation: object) -> str:
    """Return a sentence that lists the values of a `Literal`, or nothing for a setting that has none."""
    alternatives = (annotation, *get_args(annotation))
    choices: list[str] = []
    for alternative in alternatives:
        if get_origin(alternative) is Literal:
            choices += map(str, get_args(alternative))
    if (len(choices) < 2 and bool not in alternatives) or not choices:
        return ""
    if bool in alternatives:
        choices = ["true", "false", *choices]
    return f"{', '.join(choices)}. "


if __name__ == "__main__":
    print(settings_page())
