import os
import re
import shutil
import subprocess

import pytest

import heed
from tests.support import ROOT, TINY

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize(
    "name", ["README.md", "docs/attention.md", "docs/architecture.md", "docs/recipes.md"]
)
def test_the_snippets_run(name, book, tmp_path, monkeypatch):
    """As written, but on a small model for a few steps."""
    train = heed.train
    monkeypatch.setattr(heed, "train", lambda *a, **k: train(*a, **k | TINY | {"minutes": None}))
    monkeypatch.setitem(heed.VARIANTS, "dilated", heed.Variant())  # so that it is taken out again
    monkeypatch.chdir(tmp_path)
    shutil.copy(book, "book.txt")
    program = "".join(re.findall(r"```python\n(.*?)```", (ROOT / name).read_text("utf-8"), re.S))
    assert "heed." in program
    exec(program, {})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
            assert anchor in slugs


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_the_demo_replaces_only_its_own_run(tmp_path):
    def removed():
        make = ["make", "-nf", ROOT / "Makefile", "-o", ".venv/runtime", "demo"]
        plan = subprocess.check_output(make, cwd=tmp_path, env={"PATH": os.environ["PATH"]})
        return re.findall(r"rm -rf (\S+)", plan.decode())

    (tmp_path / "runs" / "demo").mkdir(parents=True)
    assert removed() == ["runs/demo-2"]
    (tmp_path / "runs" / "demo" / ".make-demo").touch()
    assert removed() == ["runs/demo"]
