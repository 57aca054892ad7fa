import re
import runpy

import documented
import pytest

import tensorcheck
from tensorcheck.cli import COMMANDS


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", documented.PAGES, ids=lambda page: page.name)
def test_examples_run_and_links_lead_somewhere(page, text):
    for kind, example in documented.examples(page):
        if not documented.needs_peers(example):
            documented.run(kind, example, text)
    for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target)


def test_every_public_name_is_documented():
    page = (documented.ROOT / "docs" / "python.md").read_text("utf-8")
    assert [name for name in tensorcheck.__all__ if f"`{name}" not in page or not getattr(tensorcheck, name)] == []


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_has_an_example(text, command):
    assert re.search(rf"Examples?:\n +tensorcheck {command} ", text(command, "--help").out)


def test_the_page_of_rules_and_the_schema_are_up_to_date():
    for path, generate in runpy.run_path(str(documented.ROOT / "docs" / "generate.py"))["GENERATED"].items():
        assert path.read_text("utf-8") == generate(), "run python docs/generate.py"
