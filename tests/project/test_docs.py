"""The examples in the manual and in docstrings."""

import doctest
import importlib
import re
from pathlib import Path

import pytest
import torch

from torch_tensorarray import loops, tensor_array

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [page for page in PAGES if examples(page)], ids=lambda page: page.name
)
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / f"{page.stem}_examples.py").write_text("".join(examples(page)))
    importlib.import_module(f"{page.stem}_examples")  # The examples hold the assertions.


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w\- ]", "", h).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("module", [tensor_array, loops])
def test_docstrings(module):
    failed, attempted = doctest.testmod(module, extraglobs={"torch": torch})
    assert failed == 0 < attempted
