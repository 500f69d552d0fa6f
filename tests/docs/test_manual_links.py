"""The Markdown files' relative links lead somewhere, and so do the code's references to them."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("demo/*.md"), *ROOT.glob("docs/**/*.md")])


def prose_of(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text("utf-8"), flags=re.MULTILINE | re.DOTALL)


def links_of(page):
    """The file and the anchor of each relative link."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose_of(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def anchors_of(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_anchors_resolve(page):
    broken = []
    for target, anchor in links_of(page):
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(f"{target}#{anchor}")
    assert not broken


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in links_of(ROOT / "README.md")}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_the_pages_that_the_code_names_exist():
    missing = []
    for folder in ("benchmarks", "convert", "demo", "examples", "nets", "profiler"):
        for file in (ROOT / folder).rglob("*"):
            if file.suffix in (".py", ".h", ".cc", ".jinja"):
                names = re.findall(r"\bdocs/[\w/-]+\.md", file.read_text("utf-8"))
                missing += [(file, name) for name in names if not (ROOT / name).exists()]
    assert not missing
