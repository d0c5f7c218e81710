"""The aids, and one item in each row."""

import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from lightning import Callback
from torch import nn

import heed
from data.batches import IGNORED
from tests.support import TINY, VARIANTS
from training.aids import sample_vocabulary


class OwnStart(heed.GPT):
    def initialise(self):
        super().initialise()
        nn.init.constant_(self.embedding.weight, 0.5)


class Biased(heed.GPT):
    def __init__(self, config):
        super().__init__(config)
        self.bias = nn.Parameter(torch.zeros(config.vocab))

    def forward(self, *arguments, **options):
        return super().forward(*arguments, **options) + self.bias


class Keep(Callback):
    def __init__(self):
        self.batches = []

    def on_train_batch_start(self, trainer, module, batch, index):
        self.batches.append(batch.parts[0])


@pytest.mark.slow
def test_the_bigram_start_beats_guessing_and_leaves_the_blocks_alone(book, tmp_path):
    for aids in (True, False):
        heed.train(book, out=tmp_path / str(aids), aids=aids, **TINY | {"steps": 1})
    aided, plain = (heed.load(tmp_path / str(aids), step=0) for aids in (True, False))
    assert plain.evaluate(book).loss == pytest.approx(math.log(400))
    assert aided.evaluate(book).loss < 0.75 * math.log(400)
    torch.testing.assert_close(aided.model.blocks.state_dict(), plain.model.blocks.state_dict())


@pytest.mark.slow
def test_an_aid_that_cannot_apply_is_named_in_the_plan_and_by_compare(run, book, tmp_path, capsys):
    heed.train(book, out=tmp_path / "start", network=OwnStart, **TINY)
    assert "no bigram start" in capsys.readouterr().err
    assert (heed.load(tmp_path / "start", 0, OwnStart).model.embedding.weight == 0.5).all()
    assert "no bigram start" in str(heed.compare(run, tmp_path / "start"))
    assert heed.train(
        book, out=tmp_path / "bias", network=Biased, **TINY | {"vocab": 2100}
    ).model.bias.all()
    assert "no sampled softmax" in capsys.readouterr().err


def test_the_sampled_softmax_estimates_the_full_loss():
    logits, targets = torch.randn(512, 4096), np.random.default_rng(0).integers(4096, size=512)
    targets[::5] = IGNORED
    full = F.cross_entropy(logits, torch.tensor(targets))
    tokens, offsets = sample_vocabulary(targets, 4096, np.random.default_rng(0))
    assert len(tokens) < 1024
    assert abs(F.cross_entropy(logits[:, tokens] + offsets, torch.tensor(targets)) - full) < 0.02


@pytest.mark.slow
@pytest.mark.parametrize(
    "own", [{"model": VARIANTS["linear"]}, {"model": {"kv_heads": 1}}, {"network": Biased}]
)
def test_the_drill_scores_only_repeats_for_any_variant_or_network(own, book, tmp_path):
    keep, settings = Keep(), TINY | {"copying": True, "aids": False} | own
    assert heed.train(book, out=tmp_path, callbacks=keep, **settings).model.config.tied
    (inputs, targets), (last, _) = keep.batches[0], keep.batches[-1]
    drilled = [pair for pair in zip(inputs, targets, strict=True) if pair[1][0] == IGNORED]
    assert inputs.size(1) < last.size(1) == 64 and len(drilled) == len(inputs)
    for ids, wanted in drilled:
        period = int((wanted == IGNORED).sum())
        assert torch.equal(wanted[period:], ids[1 : len(ids) - period + 1])


@pytest.mark.slow
def test_echo_repeats_its_share_of_the_rows(book, tmp_path):
    heed.train(
        book,
        out=tmp_path,
        callbacks=(keep := Keep()),
        echo=0.25,
        **TINY | {"batch": 16, "copying": None, "steps": 400},
    )
    rows = torch.cat([inputs for inputs, _ in keep.batches[-12:]])
    echoes = sum(any(torch.equal(row[n:], row[:-n]) for n in range(8, 45)) for row in rows)
    assert echoes / len(rows) == pytest.approx(0.25, abs=0.08)


@pytest.mark.slow
def test_lines_learn_a_task_and_a_fine_tune_inherits_them(tmp_path):
    dice = random.Random(0)
    words = sorted({"".join(dice.choices("abcdefgh", k=4)) for _ in range(3000)})
    unseen, seen = words[::20], [word for n, word in enumerate(words) if n % 20]
    (text := tmp_path / "a.txt").write_text("\n".join(f"{w}={w[::-1]}" for w in seen), "utf-8")
    lm = heed.train(text, out=tmp_path / "a", lines=True, tokenizer="bytes", steps=300, batch=48)
    answers = lm.generate([f"{word}=" for word in unseen], temperature=0)
    assert sum(a == word[::-1] for a, word in zip(answers, unseen, strict=True)) > 0.95 * len(
        unseen
    )
    tuned = heed.train(text, out=tmp_path / "b", init=tmp_path / "a", steps=2)
    assert tuned.run.settings().lines
    assert tuned.run.record.held_out == lm.run.record.held_out
