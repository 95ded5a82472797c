"""The manual's examples run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest
from support.paths import REPOSITORY
from support.photos import command

from treadle import _recipes
from treadle._cli import reference
from treadle._commands import config

PAGES = [REPOSITORY / "README.md", *sorted(REPOSITORY.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pytest.mark.slow
@pages_with("python")
def test_python_examples_run(page, capsys):
    exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {"__name__": "example"})
    assert capsys.readouterr().out


@pytest.mark.slow
@pages_with("sh")
def test_commands_run(page, capsys):
    for line in "".join(blocks(page, "sh")).splitlines():
        program, *arguments = shlex.split(line)
        assert (program, command(capsys, *arguments).code) == ("treadle", 0)


def test_files_of_settings_are_sound():
    files = list(REPOSITORY.glob("examples/*.yaml"))
    for number, text in enumerate(block for page in PAGES for block in blocks(page, "yaml")):
        files.append(Path(f"{number}.yaml"))
        files[-1].write_text(text)
    assert {config.for_training(str(file), "data", {}).recipe for file in files} == set(_recipes.BUILT_IN)


def test_links_lead_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            text = (page.parent / name if name else page).read_text("utf-8", "replace")
            headings = re.findall(r"^#+ (.*)", text, re.MULTILINE)
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_the_settings_page_is_current():
    assert (REPOSITORY / "docs/settings.md").read_text("utf-8") == reference.settings_page() + "\n"
