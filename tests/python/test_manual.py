"""The links of the README, the changelog and the manual, and the pages that the source names."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


@each_page
def test_every_relative_link_resolves(page):
    links = re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose(page))
    assert [link for link in links if not resolves(page, link)] == []


def test_no_page_of_the_manual_repeats_a_heading():
    """GitHub and MkDocs number repeated anchors differently, so no link to one suits both."""
    for page in ROOT.glob("docs/**/*.md"):
        found = anchors(page)
        assert [anchor for anchor in found if found.count(anchor) > 1] == [], page


@pytest.mark.parametrize("contents", ["README.md", "docs/README.md", "mkdocs.yml"])
def test_the_contents_name_every_page(contents):
    text = (ROOT / contents).read_text()
    pages = [page.relative_to(ROOT / "docs").as_posix() for page in ROOT.glob("docs/*/*.md")]
    assert pages
    assert [page for page in pages if page not in text] == []


def test_the_pages_that_the_source_names_exist():
    sources = [ROOT / "Makefile"] + [
        path
        for folder in ("include", "src", "python", "tools", "bench", "examples")
        for path in (ROOT / folder).rglob("*")
        if path.suffix in (".h", ".hpp", ".cpp", ".py", ".sh")
    ]
    named = {page for path in sources for page in re.findall(r"docs/[\w/-]+\.md", path.read_text())}
    assert named
    assert [page for page in named if not (ROOT / page).exists()] == []
