"""The manual's examples run, and its links lead somewhere.

A page's Python blocks run in order and share their names. With no GPU they run on CPU tensors, but for a block that
follows the line `<!-- needs a GPU -->`, which is then only compiled.
"""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^(?P<needs_gpu><!-- needs a GPU -->\n+)?```python\n(?P<code>.*?)^```", re.MULTILINE | re.DOTALL)
CODE = re.compile(r"```.*?```|`[^`\n]*`", re.DOTALL)
LOCAL_LINK = re.compile(r"\]\((?!\w+:)([^)#]+)")


def run_page(page, has_gpu):
    text, names = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        code = "\n" * text.count("\n", 0, block.start("code")) + block["code"]  # so that errors name the page's line
        if not has_gpu:
            code = re.sub(r'"cuda(:\d+)?"', '"cpu"', code).replace(".cuda()", ".cpu()")
        compiled = compile(code, page, "exec")
        if has_gpu or not block["needs_gpu"]:
            exec(compiled, names)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page, torch.cuda.is_available())


def test_a_broken_example_fails_at_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text('```python\nx = "cuda"\n```\n<!-- needs a GPU -->\n```python\nx = 0\n```\n```python\n{}[x]\n```\n')
    with pytest.raises(KeyError, match="cpu") as raised:
        run_page(page, has_gpu=False)
    assert raised.traceback[-1].lineno + 1 == 9


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_to_files(page):
    targets = LOCAL_LINK.findall(CODE.sub("", page.read_text(encoding="utf-8")))
    assert [target for target in targets if not (page.parent / target).exists()] == []
