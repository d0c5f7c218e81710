import re

import nbformat
import pytest

from tests.kernel import complaints, printed, started
from tests.support import ROOT

CELLS = nbformat.read(ROOT / "docs/lab.ipynb", as_version=4).cells
CODE = [cell.source for cell in CELLS if cell.cell_type == "code"]
PROSE = "\n".join(cell.source for cell in CELLS if cell.cell_type == "markdown")
ARABIC = re.compile("[\u0600-\u06ff]")


def test_the_lab_is_stored_without_outputs_and_asks_a_question_in_each_part():
    assert not any(cell.get("outputs") for cell in CELLS)
    assert len(re.findall(r"## \d\. ", PROSE)) == PROSE.count("**Question.**") == 5


def test_arabic_in_code_has_its_line_to_itself():
    for line in "\n".join(CODE).splitlines():
        assert not ARABIC.search(line) or not ARABIC.sub("", line).strip()


@pytest.mark.parametrize("word", ["token", "logit", "layer", "loss", "checkpoint"])
def test_a_word_is_explained_where_it_first_appears(word):
    text = "\n".join(cell.source for cell in CELLS).lower()
    assert text.index(word) == text.index(f"**{word}**") + len("**")


def tables(shown):
    """Each printed table of heads, as a list of columns: {head: number}."""
    found = []
    for table in re.findall(r"(?:^head .*\n)+", shown, re.MULTILINE):
        rows = [line.split()[1:] for line in table.splitlines()]
        heads, *columns = zip(*rows, strict=True)
        found.append([dict(zip(heads, map(float, column), strict=True)) for column in columns])
    return found


def ranked(column):
    return sorted(column, key=column.get, reverse=True)


@pytest.mark.slow
def test_a_student_can_stop_and_repeat_cells_and_sees_what_the_text_says(tmp_path):
    shown = ""
    pictures = 0
    with started(tmp_path) as kernel:
        for source in CODE:
            # Tests download nothing, so the demo's model stands in.
            source = re.sub(r'"hf:.*?"', "demo_run", source)
            if "heed.train(" in source:
                stopped = kernel.run(source, stop_at="training: step")
                assert complaints(stopped) == ["KeyboardInterrupt"]
            first = kernel.run(source)
            second = kernel.run(source)
            assert not complaints(first + second), source
            if "heed.train(" in source:
                assert re.search("resuming at step [1-9]", printed(first))
            else:
                assert printed(first) == printed(second)
            shown += printed(first) + "\n"
            pictures += sum("image/png" in output.get("data", {}) for output in first)

    assert "warning" not in shown.lower() and "cache verified" in shown
    assert "tokens' keys: 0.000" in shown and pictures == 4
    (previous, induction), (twice, once), *kinds = tables(shown)
    assert max(previous.values()) > 0.4 and max(induction.values()) > 0.4
    previous_head = ranked(previous)[0]
    induction_head = ranked(induction)[0]
    assert set(ranked(twice)[:2]) == {previous_head, induction_head}
    assert twice[induction_head] > once[induction_head]

    assert int(re.search(r"(\d+) of 200 unseen", shown)[1]) >= 190
    assert len(kinds) == 2
    for answer, _, _ in kinds:
        assert max(answer.values()) > 0.25  # a head that weighs all words alike gives about 0.1
