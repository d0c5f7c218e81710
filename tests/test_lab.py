import json
import re

import pytest

from tests.support import ROOT

CELLS = json.loads((ROOT / "docs/lab.ipynb").read_bytes())["cells"]


def test_the_lab_is_stored_without_outputs_and_asks_a_question_in_each_part():
    assert not any(cell.get("outputs") for cell in CELLS)
    text = "".join(line for cell in CELLS for line in cell["source"])
    assert len(re.findall(r"## \d\. ", text)) == text.count("**Question.**") == 5


@pytest.mark.slow
def test_the_lab_runs_and_finds_what_it_says(tmp_path, monkeypatch):
    """As written, less its one download."""
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    names = {}
    for cell in CELLS:
        if cell["cell_type"] == "code" and "download" not in cell["metadata"].get("tags", []):
            exec("".join(cell["source"]), names)
    assert names["scores"]["previous"].max() > 0.4 and names["scores"]["induction"].max() > 0.3
    assert names["rises"][names["best"]["induction"]] > 0.1
    assert names["right"] >= 190 and names["reading"].max() > 0.3
