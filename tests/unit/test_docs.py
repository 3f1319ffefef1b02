"""The docs point at what exists."""

import re

import pytest

from support.processes import TESTS

PAGES = [TESTS.parent / "README.md", *sorted(TESTS.parent.glob("docs/*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_to_a_file(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())

    assert [link for link in links if not (page.parent / link).exists()] == []


def test_the_walk_through_a_round_names_functions_that_exist():
    page = TESTS.parent / "docs" / "development.md"
    steps = re.findall(r"\]\((\S+\.py)\),\s+`(?:\w+\.)?(\w+)`", page.read_text())

    assert len(steps) == 15
    for path, function in steps:
        assert f"def {function}(" in (page.parent / path).read_text(), path
