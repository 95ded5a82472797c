"""A recipe's settings in words, for `--help` and for the manual."""

from collections.abc import Sequence
from typing import Any, Literal, get_args, get_origin

from treadle import _recipes
from treadle._commands.config import as_written
from treadle._recipes.core.settings import Settings

Row = tuple[str, str, str, str]
"""A setting's key, its default, its description, and whether a resume may change it."""


def settings_tables(recipes: Sequence[str]) -> dict[str, list[Row]]:
    """The settings that all recipes share, then each one's own and those that it starts elsewhere."""
    rows = {recipe: _rows(_recipes.settings_of(recipe)) for recipe in recipes}
    common = _rows(Settings)
    return {"every recipe": common} | {recipe: [r for r in own if r not in common] for recipe, own in rows.items()}


def settings_help() -> str:
    lines = []
    for title, rows in settings_tables(_recipes.names()).items():
        lines += ["", f"Settings of {title}, with their defaults:"]
        lines += [f"  {f'{key}={default} ':<26}{description}" for key, default, description, _ in rows]
    return "\n".join(lines[1:])


def settings_page() -> str:
    """`docs/settings.md`. To write it anew: `python -m treadle._cli.reference > docs/settings.md`."""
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


def _rows(kind: type[Settings]) -> list[Row]:
    return [
        (key, as_written(field.default), f"{_choices(field.annotation)}{field.description or ''}", kind.on_resume(key))
        for key, field in kind.model_fields.items()
    ]


def _choices(annotation: Any) -> str:
    kinds = (annotation, *get_args(annotation))
    named = [str(choice) for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
    return f"{', '.join(['true', 'false'] * (bool in kinds) + named)}. " if named else ""


if __name__ == "__main__":
    print(settings_page())
