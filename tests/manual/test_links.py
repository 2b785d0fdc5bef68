"""Every relative link of the manual leads to a file, and to a heading if it names one."""

import re
from collections import Counter

import pytest

from tests.sandbox.lab import PROJECT

PAGES = [PROJECT / "README.md", PROJECT / "CHANGELOG.md", *sorted((PROJECT / "docs").glob("*.md"))]


def prose(page):
    return re.sub(r"(?ms)^ *```.*?^ *```", "", page.read_text())


def anchors(page):
    """As GitHub names them: a repeated heading gets a number."""
    seen = Counter()
    for heading in re.findall(r"(?m)^#+ (.*)", prose(page)):
        text = re.sub(r"\]\(.*?\)", "", heading.strip().lower())
        name = re.sub(r"[^\w -]", "", text).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def broken_links(page):
    without_code = re.sub(r"`[^`\n]*`", "", prose(page))
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", without_code):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_its_links_resolve(page):
    assert list(broken_links(page)) == []


def test_a_lost_file_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# Why, `a.py`?\n# Why, `a.py`?\n```sh\n# Comment\n```\n"
        "[a](#why-apy) [b](page.md#why-apy-1) [c](https://example.org/#no) `[d](code)`\n"
        "[e](gone.md) [f](page.md#gone) [`g`](#comment)\n"
    )
    assert list(broken_links(page)) == ["gone.md", "page.md#gone", "#comment"]
