"""The examples in the README and docs run, and their links lead somewhere."""

import re

import pytest

from tests.helpers import ROOT, code_blocks

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
EXAMPLES = {str(page.relative_to(ROOT)): code_blocks(page, "python") for page in PAGES}


@pytest.mark.parametrize("page", [name for name, blocks in EXAMPLES.items() if blocks])
def test_examples(page, tmp_path, monkeypatch):
    """Examples hold their own assertions. A page's later ones may use its earlier ones' names."""
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(EXAMPLES[page]), page, "exec"), {"__name__": "example"})


def test_links():
    links = [
        page.parent / target
        for page in PAGES
        for target in re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
