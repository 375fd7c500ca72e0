"""The manual's snippets run, and its reference names everything that is public."""

import re
from pathlib import Path

import pytest

import dlprof_jupyter as dl
from dlprof_jupyter.profiles.facts import Environment, Stats
from dlprof_jupyter.profiles.tables import SCHEMAS

PROJECT = Path(__file__).parents[1]
PAGES = [PROJECT / "README.md", *sorted(PROJECT.glob("docs/*.md"))]
REFERENCE = (PROJECT / "docs/reference.md").read_text()


@pytest.mark.parametrize("table", SCHEMAS)
def test_the_reference_lists_each_tables_columns(profile, table):
    (row,) = re.findall(rf"^\| `{table}` \| (.*) \|$", REFERENCE, re.MULTILINE)
    columns = [column for column in getattr(profile, table) if column != "rank"]
    assert re.findall(r"`(\w+)`", row) == columns


def test_the_reference_names_every_function_and_figure():
    for name in (*dl.__all__, *Stats.__struct_fields__, *Environment.__struct_fields__):
        assert re.search(rf"`(dl\.)?{name}[`(]", REFERENCE), name


def test_links_lead_somewhere():
    for page in PAGES:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), (page, target)


@pytest.mark.parametrize("page", ["profiling", "projection"])
def test_the_first_snippet_of_a_page(page, capsys):
    text = (PROJECT / f"docs/{page}.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", text, re.S)[0], {})
    assert "aten::convolution_backward" in capsys.readouterr().out
