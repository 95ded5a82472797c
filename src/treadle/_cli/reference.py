"""The reference of the recipes' settings, for `--help` and for the manual."""

from collections.abc import Sequence
from typing import Literal, NamedTuple, get_args, get_origin

from treadle import _recipes
from treadle._commands.config import as_written
from treadle._recipes.core.settings import Settings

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
    return "\n".join(lines)


def _rows(settings_class: type[Settings]) -> list[SettingRow]:
    rows = []
    for key, field in settings_class.model_fields.items():
        description = _choices(field.annotation) + (field.description or "")
        rows.append(SettingRow(key, as_written(field.default), description, settings_class.on_resume(key)))
    return rows


def _choices(annotation: object) -> str:
    """Return a sentence that lists the values of a `Literal`, or nothing for a setting that has none."""
    alternatives = (annotation, *get_args(annotation))
    choices: list[str] = []
    for alternative in alternatives:
        if get_origin(alternative) is Literal:
            choices += map(str, get_args(alternative))
    if not choices:
        return ""
    if bool in alternatives:
        choices = ["true", "false", *choices]
    return f"{', '.join(choices)}. "


if __name__ == "__main__":
    print(settings_page())
