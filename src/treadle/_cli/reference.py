"""A recipe's settings in words, for `--help` and for the manual."""

from typing import Any, Literal, get_args, get_origin

from treadle import _recipes
from treadle._jobs.config import as_written
from treadle._recipes.settings import Settings

Row = tuple[str, str, str, str]
"""A setting's key, its default, its description, and whether a resume may change it."""


def settings_tables() -> dict[str, list[Row]]:
    """The settings that all recipes share, then each one's own and those that it starts elsewhere."""
    rows = {recipe: _rows(_recipes.settings_of(recipe)) for recipe in _recipes.NAMES}
    common = _rows(Settings)
    return {"every recipe": common} | {recipe: [r for r in own if r not in common] for recipe, own in rows.items()}


def settings_help() -> str:
    lines = []
    for title, rows in settings_tables().items():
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
    for title, rows in settings_tables().items():
        lines += ["", f"## {title.capitalize()}", "", "| key | default | meaning | at a resume |", "|---|---|---|---|"]
        lines += [f"| `{key}` | `{default}` | {text} | {change} |" for key, default, text, change in rows]
    return "\n".join(lines)


def _rows(kind: type[Settings]) -> list[Row]:
    return [
        (key, as_written(field.default), f"{_choices(field.annotation)}{field.description}", kind.on_resume(key))
        for key, field in kind.model_fields.items()
    ]


def _choices(annotation: Any) -> str:
    literals = [each for each in (annotation, *get_args(annotation)) if get_origin(each) is Literal]
    return f"{', '.join(get_args(literals[0]))}. " if literals else ""


if __name__ == "__main__":
    print(settings_page())
