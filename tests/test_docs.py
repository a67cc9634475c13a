"""Every ```python block of the manual runs, in order within its page, and every relative link leads somewhere."""

import re
import runpy
from pathlib import Path

import pytest

from docs import make_api

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^```.*?^```|`[^`\n]*`", re.MULTILINE | re.DOTALL)
LINK = re.compile(r"\]\((?!\w+:)([^)#\s]+)")


def examples(page):
    """The page's code alone, each line where it stands in the page."""
    text, code = page.read_text(encoding="utf-8"), ""
    for block in BLOCK.finditer(text):
        code += "\n" * (text.count("\n", 0, block.start(1)) - code.count("\n")) + block[1]
    return code


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.name)
def test_examples_run(page, tmp_path, monkeypatch):
    script = tmp_path / f"{page.stem}_examples.py"  # a real file, because kernels are made from functions' source
    script.write_text(examples(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    links = LINK.findall(FENCED.sub("", page.read_text(encoding="utf-8")))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_readme_lists_every_page():
    listed = LINK.findall((ROOT / "README.md").read_text(encoding="utf-8"))
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in listed] == []


def test_every_public_name_has_a_docstring():
    entries = [entry for _, found in make_api.documented() for entry in found]
    assert [name for name, thing in entries if not make_api.docstring(thing)] == []


def test_the_api_reference_is_current():
    assert make_api.PAGE.read_text(encoding="utf-8") == make_api.render(), "run `make docs`"
