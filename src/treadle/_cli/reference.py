"""A recipe's settings in words, for `--help` and for the manual."""

from typing import Any, Literal, get_args, get_origin

from treadle import _recipes


def settings_rows(recipe: str) -> list[tuple[str, str, str, str]]:
    """Each setting's key, its default, its description, and whether a resume may change it."""
    kind = _recipes.settings_of(recipe)
    return [
        (key, as_written(field.default), f"{_choices(field.annotation)}{field.description}", kind.on_resume(key))
        for key, field in kind.model_fields.items()
    ]


def settings_help(recipe: str) -> str:
    lines = [f"  {f'{key}={default}':<26}{description}" for key, default, description, _ in settings_rows(recipe)]
    return "\n".join([f"Settings of {recipe}, with their defaults:", *lines])


def settings_page() -> str:
    """`docs/settings.md`. To write it anew: `python -m treadle._cli.reference > docs/settings.md`."""
    lines = [
        "# Settings",
        "",
        "What `treadle train --help` lists. The last column says whether a [resume](command.md#resume) may change it.",
    ]
    for recipe in _recipes.NAMES:
        lines += ["", f"## {recipe}", "", "| key | default | meaning | at a resume |", "|---|---|---|---|"]
        lines += [
            f"| `{key}` | `{default}` | {text} | {change} |" for key, default, text, change in settings_rows(recipe)
        ]
    return "\n".join(lines)


def as_written(value: Any) -> str:
    if isinstance(value, (tuple, list)):
        return ",".join(map(str, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _choices(annotation: Any) -> str:
    literals = [each for each in (annotation, *get_args(annotation)) if get_origin(each) is Literal]
    return f"{', '.join(get_args(literals[0]))}. " if literals else ""


if __name__ == "__main__":
    print(settings_page())
