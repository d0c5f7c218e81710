import math

import numpy as np
import pytest
import torch
from torch import nn

from checkpoints.load import Checkpoint
from checkpoints.run import Run
from configs import Loading
from data.tokenizer import BytePairs
from heed import GPT, HeedError, LanguageModel, ModelConfig
from inspection.figures import history_plot
from inspection.heads import ROLES, History, head_scores, role
from sampling.verify import randomise
from tests.support import VARIANTS

VOCAB, PAIRS = 24, 16  # pairs of each head's dimensions that carry position


@torch.no_grad()
def induction_circuit():
    """Head 0.0 reads the previous token, 0.1 duplicates, 1.0 inducts, and 1.1 writes nothing.

    The stream holds a constant, the token, and the previous token, each one-hot.
    """
    config = ModelConfig(
        2, 64, 2, key_dim=128, context=48, vocab=VOCAB, qk_norm=False, rope_base=1e12
    )
    gpt, eye = GPT(config), torch.eye(VOCAB)
    for block in gpt.blocks:
        block.attention.query_key_value.weight.zero_()
    token, previous, still = slice(1, 1 + VOCAB), slice(32, 32 + VOCAB), slice(40, 40 + VOCAB)
    gpt.embedding.weight.zero_()
    gpt.embedding.weight[:, 0], gpt.embedding.weight[:, token] = 1, eye
    first, second = (block.attention for block in gpt.blocks)

    query, key, value = first.query_key_value.weight.view(3, 2, 128, 64)
    speeds = 1e12 ** (-torch.arange(PAIRS) / 64)
    query[0, :PAIRS, 0] = 3  # keys one step ahead line up with the next query
    key[0, :PAIRS, 0], key[0, 64 : 64 + PAIRS, 0] = 3 * speeds.cos(), 3 * speeds.sin()
    query[1, still, token] = key[1, still, token] = 3 * eye  # these pairs barely turn
    value[:, :VOCAB, token] = eye / math.sqrt(32)
    first.output.weight[previous, :VOCAB] = eye
    first.output.weight[63, 128 : 128 + VOCAB] = 0.1

    query, key, value = second.query_key_value.weight.view(3, 2, 128, 64)
    query[0, still, token] = key[0, still, previous] = 4 * eye
    value[:, :VOCAB, token] = eye
    second.output.weight[token, :VOCAB] = eye
    gpt.head.weight[:, token] = eye
    return gpt


def measured_on(gpt, tokens):
    lm = LanguageModel(Checkpoint(gpt, BytePairs.named("bytes")), Loading(device="cpu"))
    lm.counts = torch.ones(gpt.config.vocab)
    lm.reference = list(tokens), "these tokens"
    return lm


def test_the_detectors_find_a_planted_circuit():
    scores = head_scores(induction_circuit(), torch.ones(VOCAB), torch.randint(VOCAB, (48,)))
    roles = [role(scores, (layer, head)) for layer in range(2) for head in range(2)]
    assert roles == ["previous-token", "duplicate", "induction", "dead"]
    assert scores["induction"][1, 0] > 0.9


def test_ablation_finds_the_heads_that_the_circuit_needs():
    twice = np.tile(np.random.default_rng(0).permutation(VOCAB), 2)
    _, changes = measured_on(induction_circuit(), twice).ablate()
    assert changes[0, 0] > 1 and changes[1, 0] > 1
    assert abs(changes[0, 1]) < 0.1 and changes[1, 1] == 0


@torch.no_grad()
def test_a_head_that_weighs_keys_alike_scores_the_printed_baseline():
    config = ModelConfig(attention="window", window=20)
    lm = measured_on(randomise(GPT(config)), range(99))
    lm.model.blocks[1].attention.query_key_value.weight[:16] = 0
    scores = lm.heads()
    for name, expected in lm.uniform_scores().items():
        assert scores[name][1, 0].item() == pytest.approx(expected.item(), abs=1e-5)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("context", [2, 3, 8, 2**24])
def test_heads_are_scored_at_any_context(context, variant):
    gpt = randomise(GPT(ModelConfig(context=context, **VARIANTS[variant])))
    scores = head_scores(gpt, torch.ones(256), torch.arange(200))
    assert all(score.isfinite().all() and score.any() for score in scores.values())


def test_a_head_has_formed_once_it_stays_above_the_cut_off():
    scores = {0: [0.0, 0.5], 10: [0.5, 0.5], 20: [0.1, 0.5], 30: [0.6, 0.5], 40: [0.7, 0.1]}
    lines = [{"step": step, "heads": dict.fromkeys(ROLES, [scores[step]])} for step in scores]
    assert list(History(lines).formed("induction")) == ["0.0 since step 30"]
    assert not history_plot(History(lines)).axes[0].lines[0].get_xydata().size  # not yet validated


def test_a_role_names_its_best_head(capsys):
    lm = measured_on(induction_circuit(), range(VOCAB))
    scores = lm.heads()
    for name, head in {"previous-token": (0, 0), "induction": (1, 0), "1.1": (1, 1)}.items():
        assert lm.find_head(name) == head
    assert f"takes 0.4: 1.0 ({scores['induction'][1, 0]:.2f})" in capsys.readouterr().err
    with pytest.raises(HeedError, match="0.0 to 1.1, or previous-token"):
        lm.find_head("clever")


def test_a_network_with_other_layers_can_be_scored():
    class Skip(nn.Module):
        def forward(self, x, rope, attend):
            return x

    class Wrapped(nn.Module):
        def __init__(self, block):
            super().__init__()
            self.inner = block

        def forward(self, x, rope, attend):
            return self.inner(x, rope, attend)

    gpt, probes = induction_circuit(), (torch.ones(VOCAB), torch.arange(VOCAB))
    whole = head_scores(gpt, *probes)
    gpt.blocks[0], gpt.blocks[1] = Wrapped(gpt.blocks[0]), Skip()
    scores = head_scores(gpt, *probes)
    assert all(torch.equal(scores[name][0], whole[name][0]) for name in whole)
    assert role(scores, (1, 0)) == "dead"


@pytest.mark.slow
def test_a_role_that_no_head_has_names_the_nearest(run, cli):
    out = cli("inspect", run, "--step", 0).out
    assert "induction: none; it takes 0.4, and the best score is" in out
    assert "best induction" in cli("inspect", run, "--history").out


@pytest.mark.slow
def test_without_its_corpus_a_run_is_measured_on_its_own_sample(run, cli, monkeypatch):
    assert "the held-out text" in cli("inspect", run).err
    monkeypatch.setattr(Run, "corpus", lambda self: None)
    first, second = (cli("inspect", run, "--ablate") for _ in range(2))
    assert "own sample" in first.err and first.out == second.out
    assert "own sample" in cli("inspect", run, "--words").err
