"""MkDocs hooks, which let one set of Markdown files serve both the repository and the site.

The pages link to files outside `docs/`, which MkDocs would not publish. Each such file gets a generated page: a public
module its API reference, the changelog itself, and any other file a listing of its source.
"""

import logging
import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page
from pymdownx.slugs import slugify

REPOSITORY = Path(__file__).resolve().parents[1]
SOURCE = REPOSITORY / "src"
LINK_OUT_OF_DOCS = re.compile(r"(?<=\]\()\.\./([^)#]+)")
PRIVATE_BASE = re.compile(r'<p class="doc doc-class-bases">\s*Bases: <code>(?:<[^>]*>)*_\w+(?:<[^>]*>)*</code>\s*</p>')
RETURNED_CLASSES = {
    "What load returns": "treadle._commands.loading.Predictor",
    "What find_rate returns": "treadle._engine.diagnostics.lr_finder.LRFinderResult",
    "What replay returns": "treadle._data.batch.ReplayedBatch",
}
"""Private classes whose members are public."""

log = logging.getLogger("mkdocs.hooks")


def public_modules() -> dict[str, Path]:
    """Return the source file of each public module, by the module's name."""
    modules = {}
    for file in SOURCE.rglob("*.py"):
        parts = file.relative_to(SOURCE).with_suffix("").parts
        name = ".".join(parts).removesuffix(".__init__")
        if "._" not in name:
            modules[name] = file
    return dict(sorted(modules.items()))


MODULES = public_modules()
GENERATED_PAGES = {
    "CHANGELOG.md": "changelog.md",
    **{file.relative_to(REPOSITORY).as_posix(): f"api/{name}.md" for name, file in MODULES.items()},
}


def page_of(path: str) -> str:
    """Return the site's page for a file of the repository."""
    return GENERATED_PAGES.get(path, f"source/{path}.md")


def api_page(module: str) -> str:
    """Return the Markdown of a module's API reference."""
    page = f"::: {module}\n"
    if module == "treadle":
        for heading, cls in RETURNED_CLASSES.items():
            options = f"heading: {heading}, toc_label: {heading}, heading_level: 2, show_bases: false"
            page += f"\n::: {cls}\n    options: {{{options}, merge_init_into_class: false, filters: ['!^_']}}\n"
    return page


def on_config(config: MkDocsConfig) -> None:
    """Make anchors as GitHub does, and add the public modules to the navigation's last section."""
    config.mdx_configs["toc"]["slugify"] = slugify(case="lower")
    config.nav[-1]["API"] += [{name: f"api/{name}.md"} for name in MODULES]


def on_files(files: Files, config: MkDocsConfig) -> None:
    """Add the changelog, the API reference, and a listing of each other file that a page links to."""
    changelog = (REPOSITORY / "CHANGELOG.md").read_text("utf-8")
    changelog = re.sub(r"\]\((?!http|#)", "](../", changelog).replace("](../docs/", "](")
    files.append(File.generated(config, "changelog.md", content=changelog))

    linked = {path for file in files.documentation_pages() for path in LINK_OUT_OF_DOCS.findall(file.content_string)}
    for path in sorted(linked - GENERATED_PAGES.keys()):
        file = REPOSITORY / path
        listing = f"# {path}\n\n````{file.suffix[1:]}\n{file.read_text('utf-8')}````\n"
        files.append(File.generated(config, page_of(path), content=listing, inclusion=InclusionLevel.NOT_IN_NAV))

    for name in MODULES:
        files.append(File.generated(config, f"api/{name}.md", content=api_page(name)))


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    """Point links at the generated pages, and have the search rank the guides above those."""
    if page.file.generated_by:
        page.meta["search"] = {"boost": 0.3}
    markdown = LINK_OUT_OF_DOCS.sub(lambda link: page_of(link[1]), markdown)
    # In a table's code, GitHub needs a backslash before a bar, and Python-Markdown would show it.
    return re.sub(r"`[^`\n]+`", lambda code: code[0].replace(r"\|", "|"), markdown)


def on_page_content(html: str, **_: object) -> str:
    """Hide a private base class, which has no entry to link to."""
    return PRIVATE_BASE.sub("", html)


def on_post_build(config: MkDocsConfig) -> None:
    """Fail a strict build if a public name has no entry in the API reference."""
    html = "".join(page.read_text("utf-8") for page in Path(config.site_dir, "api").glob("*.html"))
    anchors = set(re.findall(r'id="(treadle[\w.]*)"', html))
    surface = (REPOSITORY / "tests/surface.txt").read_text("utf-8")
    base_of = dict(re.findall(r"^\S+\.(\w+) is a (\w+)$", surface, re.MULTILINE))
    members = {tuple(anchor.split(".")[-2:]) for anchor in anchors}
    for name in sorted(set(re.findall(r"^treadle\.[\w.]+$", surface, re.MULTILINE)) - anchors):
        cls, member = name.split(".")[-2:]
        while cls in base_of and (cls, member) not in members:  # an inherited member is shown under its base
            cls = base_of[cls]
        if (cls, member) not in members:
            log.warning("%s is not in the API reference.", name)
