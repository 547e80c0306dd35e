"""The links and the length of the manual."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
from markdown_it import MarkdownIt

REPOSITORY_ROOT = Path(__file__).parents[1]
MANUAL_PAGES = [REPOSITORY_ROOT / "README.md", *sorted(REPOSITORY_ROOT.glob("docs/*.md"))]
ALL_PAGES = [*MANUAL_PAGES, REPOSITORY_ROOT / "CHANGELOG.md", REPOSITORY_ROOT / "CONTRIBUTING.md"]
MAX_WORD_COUNT = 11_000


def parse_page(page):
    return MarkdownIt().enable("table").parse(page.read_text(encoding="utf-8"))


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings. A repeated one gets a numeric suffix."""
    tokens = parse_page(page)
    titles = [tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open"]
    counts = Counter(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)
    return [f"{anchor}-{index}" if index else anchor for anchor, count in counts.items() for index in range(count)]


def find_broken_links(page):
    """Return the relative links and images of `page` whose file or anchor does not exist."""
    children = [child for token in parse_page(page) for child in token.children or ()]
    broken_links = []
    for link in filter(None, (child.attrGet("href") or child.attrGet("src") for child in children)):
        url = urlsplit(link)
        target = (page.parent / unquote(url.path) if url.path else page).resolve()
        if url.scheme:
            continue
        if not target.exists() or (url.fragment and unquote(url.fragment) not in list_anchors(target)):
            broken_links.append(link)
    return broken_links


@pytest.mark.parametrize("page", ALL_PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    assert find_broken_links(page) == []


def test_missing_files_and_anchors_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# The `rule`'s state\n\n```sh\n# comment\n```\n\n"
        "[a](#the-rules-state) [b](page.md#comment) [c](missing.md) ![d](missing.png) [e](https://example.com)\n"
    )
    assert find_broken_links(page) == ["page.md#comment", "missing.md", "missing.png"]


def test_manual_is_within_word_limit():
    assert sum(len(page.read_text(encoding="utf-8").split()) for page in MANUAL_PAGES) <= MAX_WORD_COUNT
