"""The docs point at what exists, and name what a user can set."""

import re
from typing import get_args

import pytest
import typer
from pydantic import BaseModel

import fedq
from fedq._cli import app
from fedq_protos.job import Job
from fedq_protos.site import Site
from support.processes import TESTS

ROOT = TESTS.parent
MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
CODE = re.compile(r"```.*?```|`[^`]+`", re.DOTALL)
# Users write it as a table under `classes`.
DERIVED_KEYS = {"spellings"}


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    headings = re.findall(r"^#+ (.+)", prose, re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors_of(target))


def keys_of(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            yield name
            yield from keys_of(field.annotation)
    for each in get_args(annotation):
        yield from keys_of(each)


def commands_and_options_of(group):
    for name, command in group.commands.items():
        yield name
        yield from (each.opts[0] for each in command.params if is_shown_option(each))
        if hasattr(command, "commands"):
            yield from commands_and_options_of(command)


def is_shown_option(parameter):
    return parameter.param_type_name == "option" and not parameter.hidden


@pytest.mark.parametrize(
    "page", [*MANUAL, *ROOT.glob("examples/*/*.md")], ids=lambda page: str(page.relative_to(ROOT))
)
def test_every_link_leads_to_a_file_or_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text())

    assert [link for link in links if not resolves(page, link)] == []


def test_the_readme_leads_to_every_page():
    readme, *pages = MANUAL

    assert [page for page in pages if f"({page.relative_to(ROOT)})" not in readme.read_text()] == []


@pytest.mark.parametrize(
    "names",
    [
        pytest.param(set(keys_of(Job)) - DERIVED_KEYS, id="job keys"),
        pytest.param(set(keys_of(Site)) - DERIVED_KEYS, id="site keys"),
        pytest.param(set(commands_and_options_of(typer.main.get_command(app))), id="commands"),
        pytest.param(set(fedq.__all__) - {"__version__"}, id="Python"),
    ],
)
def test_the_manual_names_all(names):
    code = " ".join(span for page in MANUAL for span in CODE.findall(page.read_text()))

    assert names
    assert names - set(re.findall(r"[\w-]+", code)) == set()


def test_the_manual_stays_short():
    assert sum(len(page.read_text().split()) for page in MANUAL) < 28_000


def test_the_walk_through_a_round_names_functions_that_exist():
    page = ROOT / "docs" / "development.md"
    steps = re.findall(r"\]\((\S+\.py)\),\s+`(?:\w+\.)?(\w+)`", page.read_text())

    assert len(steps) == 15
    for path, function in steps:
        assert f"def {function}(" in (page.parent / path).read_text(), path
