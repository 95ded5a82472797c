"""The manual's examples run, its links lead somewhere, and its navigation is complete."""

import csv
import re
import shlex
from pathlib import Path

import pytest
from support.paths import REPOSITORY

from treadle import _recipes
from treadle._cli import reference
from treadle._commands import config

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", *sorted(DOCS.glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def examples(page):
    return re.findall(r"```(python|sh)\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def links(page):
    """The file and the anchor of each link within the repository."""
    return re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run_in_order(page, run):
    variables = {"__name__": "example"}
    for language, example in examples(page):
        if language == "python":
            exec(compile(example, str(page), "exec"), variables)
            continue
        for line in example.splitlines():
            program, *arguments = shlex.split(line, comments=True)
            assert program == "treadle"
            run(*arguments)
    if page.name == "tutorial-command.md":
        predictions = list(csv.DictReader(Path("labels.csv").read_text("utf-8").splitlines()))
        assert [row["label"] for row in predictions] == ["cracked", "good", "stained"]


def test_files_of_settings_are_sound():
    files = list(REPOSITORY.glob("examples/*.yaml"))
    for number, text in enumerate(block for page in PAGES for block in blocks(page, "yaml")):
        files.append(Path(f"{number}.yaml"))
        files[-1].write_text(text)
    assert {config.for_training(str(file), "data", {}).recipe for file in files} == set(_recipes.BUILT_IN)


def test_links_lead_somewhere():
    broken = []
    for page in [*PAGES, REPOSITORY / "CHANGELOG.md"]:
        for name, anchor in links(page):
            target = page.parent / name if name else page
            if not target.is_file() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert not broken


def test_every_page_is_in_the_navigation_and_on_the_front_page():
    names = sorted(page.name for page in DOCS.glob("*.md"))
    navigation = (REPOSITORY / "mkdocs.yml").read_text("utf-8").partition("\nnav:")[2]
    assert sorted(re.findall(r"[\w-]+\.md", navigation)) == sorted([*names, "changelog.md"])
    assert set(names) - {name for name, _ in links(DOCS / "index.md")} == {"index.md"}


def test_the_readme_has_the_measured_figures():
    sections = (DOCS / "measurements.md").read_text("utf-8").split("\n## ")
    rows = re.findall(r"\| ([^|]*) \| (`python benchmarks/.*`) \|", (REPOSITORY / "README.md").read_text("utf-8"))
    assert rows
    for result, command in rows:
        (section,) = [section for section in sections if command in section]
        assert set(re.findall(r"\d[\d.]*", result)) <= set(re.findall(r"\d+(?:\.\d+)?", section))


def test_the_settings_page_is_current():
    assert (REPOSITORY / "docs/settings.md").read_text("utf-8") == reference.settings_page() + "\n"
