import json
import math
import os
import shutil

import pytest
import torch

import heed
from checkpoints.run import read_tensors
from common.files import write
from heed import HeedError
from model.gpt import FeedForward
from tests.support import ROOT, TINY, logged

pytestmark = pytest.mark.slow


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copy")


def test_the_run_folder_is_as_documented(run, lm):
    summary = json.loads((run / "summary.json").read_bytes())
    assert summary["parameters"] == sum(weight.numel() for weight in lm.model.parameters())
    assert summary["tokens"] == 120 * 8 * 64 and summary["devices"] == 1
    assert summary["bits_per_byte"] == min(logged(run, "bits_per_byte").values())
    manual = (ROOT / "docs" / "runs.md").read_text("utf-8")
    assert all(path.name in manual for path in run.iterdir())


def test_any_checkpoint_opens_by_its_step(run, book):
    scores = [heed.load(run, step=step).evaluate(book).loss for step in (0, 14, "last")]
    assert math.log(400) > scores[0] > scores[1] > scores[2]
    with pytest.raises(HeedError, match="best, last, 0, 1, 2, 5, 14, 24, 40, 60, 80, 120"):
        heed.load(run, step=77)


def test_bits_per_byte_scores_every_token_once(lm, book, tmp_path):
    text = book.read_text("utf-8")[:700] + "مرحبا"
    (tmp_path / "part.txt").write_bytes(text.encode())
    ids, nats = [lm.tokenizer.end, *lm.encode(text)], 0.0
    for at in range(0, len(ids) - 1, lm.context):
        window = ids[at : at + lm.context + 1]
        nats -= (
            lm.logits(window[:-1]).log_softmax(-1)[range(len(window) - 1), window[1:]].sum().item()
        )
    score = lm.evaluate(tmp_path / "part.txt")
    assert (score.tokens, score.bytes) == (len(ids) - 1, len(text.encode()))
    assert score.bits_per_byte == pytest.approx(nats / score.bytes / math.log(2))


def test_a_moved_run_samples_without_its_corpus(book, tmp_path):
    text = shutil.copy(book, tmp_path / "gone.txt")
    before = heed.train(text, out=tmp_path / "a", data_dir=tmp_path / "data", **TINY).generate(
        "A", seed=0
    )
    os.remove(text)
    shutil.rmtree(tmp_path / "data")
    assert (
        heed.load((tmp_path / "a").rename(tmp_path / "b"), device="cpu").generate("A", seed=0)
        == before
    )


@pytest.mark.parametrize("name", ["weights/best.safetensors", "vocabulary.json", "config.yaml"])
def test_a_truncated_file_is_named(copy, name):
    (copy / name).write_bytes((copy / name).read_bytes()[:-150])
    with pytest.raises(HeedError, match=name.split("/")[-1]):
        heed.load(copy)


def test_a_newer_format_is_refused(copy):
    config = copy / "config.yaml"
    config.write_bytes(config.read_bytes().replace(b"heed_format: 4", b"heed_format: 5"))
    with pytest.raises(HeedError, match="format 5.* upgrade"):
        heed.load(copy)


def test_opening_a_run_executes_none_of_its_code(copy, tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"step": Payload()}, copy / "state.pt")
    with pytest.raises(HeedError, match="state.pt"):
        heed.train(out=copy, resume=True)
    with (copy / "config.yaml").open("a", encoding="utf-8") as file:
        file.write(f"more: !!python/object/apply:os.mkdir [{json.dumps(str(tmp_path / 'ran'))}]\n")
    with pytest.raises(HeedError, match="config.yaml"):
        heed.load(copy)
    assert not (tmp_path / "ran").exists()


def test_edited_code_is_noticed(run, monkeypatch, capsys):
    heed.load(run)
    assert not capsys.readouterr().err
    monkeypatch.setattr(FeedForward, "forward", lambda m, x: m.down(m.gate(x).relu() * m.up(x)))
    heed.load(run)
    assert "code has changed" in capsys.readouterr().err


def test_the_vocabulary_of_another_run_is_refused(copy):
    vocabulary = json.loads((copy / "vocabulary.json").read_bytes())
    *_, one, other = ranks = vocabulary["ranks"]
    ranks[one], ranks[other] = ranks[other], ranks[one]
    (copy / "vocabulary.json").write_bytes(json.dumps(vocabulary).encode())
    with pytest.raises(HeedError, match="not this run's vocabulary"):
        heed.load(copy)


def test_a_run_holds_none_of_its_text(run, book):
    assert list(read_tensors(run / "text.safetensors")) == ["counts"]
    text, content = book.read_bytes(), b"".join(path.read_bytes() for path in run.glob("*.*"))
    assert not any(text[at : at + 80] in content for at in range(0, len(text) - 80, 200))


def test_a_bug_of_ours_is_not_called_a_damaged_file(run, monkeypatch):
    monkeypatch.setattr("checkpoints.run.safe_open", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        heed.load(run)


def test_an_edit_that_acts_only_late_in_the_context_is_noticed(run, monkeypatch, capsys):
    class Shorter(heed.Variant):
        def sees(self, config, query, key):
            return query - key < 40

    monkeypatch.setitem(heed.VARIANTS, "full", Shorter())
    heed.load(run)
    assert "code has changed" in capsys.readouterr().err


def test_a_save_waits_for_a_reader_that_holds_the_file_as_on_windows(tmp_path, monkeypatch):
    replace, refusals = os.replace, [PermissionError, PermissionError]

    def held_open(*paths):
        if refusals:
            raise refusals.pop()
        replace(*paths)

    monkeypatch.setattr(os, "replace", held_open)
    monkeypatch.setattr("time.sleep", lambda _: None)
    write(tmp_path / "last", b"new")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"new"] and not refusals


def test_a_fine_tune_opens_with_the_context_of_its_base(run, book, tmp_path, capsys):
    tuned = heed.train(book, init=run, out=tmp_path, steps=2, model={"context": 16})
    assert tuned.context == 64 and tuned.run.settings().model.context == 16
    assert heed.load(tmp_path, context=32).context == 32 and "past" not in capsys.readouterr().err


def test_a_context_past_the_trained_one_is_scored_with_one_notice(run, book, cli):
    usual, longer = (cli("eval", run, book, "--context", n, "--json") for n in (64, 200))
    assert not usual.err and longer.err.count("past the 64 tokens") == 1
    assert json.loads(usual.out)["loss"] != json.loads(longer.out)["loss"]
