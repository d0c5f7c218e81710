"""tests/format-1 to format-3 were written by 0.1.0 to 0.3.0. Never regenerate them."""

import json
import shutil

import pytest

import heed
from checkpoints.run import Run
from tests.support import ROOT, logged

pytestmark = pytest.mark.slow


@pytest.fixture(params=["format-1", "format-2", "format-3"])
def old(request, tmp_path):
    return shutil.copytree(ROOT / "tests" / request.param, tmp_path / request.param)


def test_an_old_run_opens_whole_with_equal_logits(old, cli):
    run, expected = old / "run", json.loads((old / "expected.json").read_bytes())
    lm = heed.load(run, device="cpu")
    assert lm.encode(expected["prompt"]) == expected["ids"]
    logits = lm.logits(expected["ids"])[-1, :8].tolist()
    assert logits == pytest.approx(expected["logits"], abs=1e-4)
    for metadata in Run(run).checkpoints().values():
        assert "changed" not in cli("eval", run, old / "text.txt", "--step", metadata["step"]).err
    assert f"{logged(run, 'bits_per_byte')[2]:.3f}" in cli("inspect", run, "--history").out
    assert "change in loss" in cli("inspect", run, "--ablate").out
    again = heed.train(old / "text.txt", config=run, out=old / "again", model={"heads": 1})
    assert again.model.config.key_dim == lm.model.config.width
    assert (old / "again/vocabulary.json").read_bytes() == (run / "vocabulary.json").read_bytes()


def test_hand_set_heads_get_one_notice(old, cli):
    said = cli("inspect", old / "run", "The cat", "--out", old / "page.html").err
    assert said.count("by hand, before training: 0.0, 1.0") == (old.name == "format-2")


def test_without_its_tokens_it_resumes_and_says_what_its_score_is_on(old, cli):
    """Only for the last of them do today's rules hold out the same text."""
    scored = "held-out text" if old.name == "format-3" else "training text"
    run, before = old / "run", Run(old / "run").load_state().optimizer
    for steps in (4, 5):  # the second time, it is in today's format
        said = cli("train", old / "text.txt", "--resume", "--out", run, "--steps", steps)
        assert "resuming at step" in said.err and scored in said.out
    after = Run(run).load_state().optimizer
    betas = [0.8, 0.95] if old.name == "format-1" else [0.7, 0.99]
    assert all(list(group["betas"]) == betas for group in after["param_groups"])
    rates = [
        [(group["initial_lr"], group["weight_decay"]) for group in state["param_groups"]]
        for state in (before, after)
    ]
    assert rates[0] == rates[1] and max(state["step"] for state in after["state"].values()) == 5
    assert logged(run, "loss")[5] < logged(run, "loss")[1]


def test_with_its_tokens_it_resumes_on_its_own_split_with_every_weight_free(tmp_path, cli):
    old = shutil.copytree(ROOT / "tests/format-2", tmp_path / "old")
    pinned = heed.load(old / "run").model.blocks[0].attention.query_key_value.weight[:16]
    for steps, text in ((4, []), (6, [old / "text.txt"])):
        said = cli(
            "train", *text, "--resume", "--out", old / "run", "--steps", steps, "--data-dir", old
        )
        assert "1,079 tokens to train on and 98" in said.err and "on held-out text" in said.out
    freed = heed.load(old / "run", "last").model.blocks[0].attention.query_key_value.weight[:16]
    assert not pinned[:, 1:].any() and freed[:, 1:].all()


def test_a_run_of_format_3_goes_on_with_its_own_tokens_and_settings(tmp_path, cli):
    old = shutil.copytree(ROOT / "tests/format-3", tmp_path / "old")
    before = Run(old / "run").record
    said = cli("train", "--resume", "--out", old / "run", "--steps", 200, "--data-dir", old)
    after = Run(old / "run").record
    assert "on held-out text" in said.out and after.tokens == before.tokens
    assert dict(after.values.items() - before.values.items()).keys() == {"steps", "data_dir"}
    assert logged(old / "run", "val_loss")[200] < logged(old / "run", "val_loss")[2]
