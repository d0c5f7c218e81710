import math
import signal

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import heed
from checkpoints.run import Run
from common.machine import Hardware
from configs.plan import Tokens, plan
from data.batches import Windows, repetition
from inspection.heads import head_scores
from model.gpt import GPT
from tests.support import TINY, VARIANTS, logged, same_weights, stop_at
from train import next_token_loss
from training.aids import Aids
from training.schedule import Schedule
from training.softmax import SampledSoftmax, can_sample

AIDED = TINY | {"model.width": 64, "model.heads": 2, "vocab": 1024, "batch": 4, "copying": True}


def settings_of(**choices):
    shape = {"model.width": 128, "model.layers": 2, "model.vocab": 300, "batch": 4}
    return plan(shape | choices, Hardware(), Tokens())


def started(tokens, network=GPT, **choices):
    settings = settings_of(**choices)
    model = network(settings.model)
    aids = Aids(model, settings)
    aids.start(tokens, np.bincount(tokens, minlength=300))
    return model, aids


def noise(length=20_000, vocab=300):
    return np.random.default_rng(0).integers(vocab, size=length)


class SoftCapped(GPT):
    def forward(self, *arguments, **options):
        return 2 * (super().forward(*arguments, **options) / 2).tanh()


class Biased(GPT):
    def __init__(self, config):
        super().__init__(config)
        self.bias = nn.Parameter(torch.zeros(config.vocab))

    def forward(self, *arguments, **options):
        return super().forward(*arguments, **options) + self.bias


class OwnStart(GPT):
    def initialise(self):
        nn.init.constant_(self.embedding.weight, 0.5)


def test_the_first_weights_know_which_token_follows_which():
    tokens = noise(vocab=4).cumsum() % 300  # each token has four successors
    ids = torch.from_numpy(tokens[:129])[None]
    aided, plain = (started(tokens, aids=on)[0] for on in (True, False))
    assert next_token_loss(plain, ids[:, :-1], ids[:, 1:]).item() == pytest.approx(math.log(300))
    assert next_token_loss(aided, ids[:, :-1], ids[:, 1:]) < 0.5 * math.log(300)


@pytest.mark.parametrize("bf16", [False, True])
def test_the_given_heads_have_their_roles(bf16):
    model, aids = started(noise(), copying=True)
    with torch.autocast("cpu", enabled=bf16):
        scores = head_scores(model, torch.ones(300), torch.arange(64))
    assert aids.given_heads() == [(0, 0), (1, 0)]
    assert scores["previous"][0, 0] > 0.95 and scores["induction"][1, 0] > 0.2
    assert scores["previous"][0, 1] < 0.1 and scores["induction"][1, 1] < 0.1


@pytest.mark.parametrize(
    "choice",
    [
        {"aids": False},
        {"init": "a run"},
        {"model.qk_norm": True},
        {"model.kv_heads": 1, "model.heads": 2},
        {"model.tied": True},
        {"model.positions": "sinusoidal"},
        {"model.attention": "linear"},
        {"model.layers": 1},
    ],
)
def test_no_head_is_given_where_it_would_not_hold(choice):
    model, aids = started(noise(), copying=True, **choice)
    assert not aids.given_heads() and model.blocks[0].attention.query_key_value.weight.all()


def test_a_networks_own_first_weights_are_kept():
    assert (started(noise(), OwnStart)[0].embedding.weight == 0.5).all()


def test_the_tied_part_learns_as_a_sum_of_two_matrices_would():
    model, aids = started(noise(), echo=0.5)
    aids.pinned, embedding, head = False, model.embedding.weight, model.head.weight
    parts = [embedding.detach().clone(), head.detach() - embedding.detach() / 128**0.5]
    parts = [part.requires_grad_() for part in parts]
    ids = torch.from_numpy(noise(64))[None]
    weights = {"embedding.weight": parts[0], "head.weight": parts[1] + parts[0] / 128**0.5}
    F.cross_entropy(torch.func.functional_call(model, weights, ids)[0], ids[0]).backward()
    model.zero_grad()
    next_token_loss(model, ids, ids).backward()
    aids.before_step()
    torch.optim.SGD([embedding, head, *parts], 1, weight_decay=0.1).step()
    aids.after_step()
    torch.testing.assert_close(embedding, parts[0])
    torch.testing.assert_close(head, parts[1] + parts[0] / 128**0.5)


@pytest.mark.parametrize("network", [GPT, SoftCapped])
def test_the_sampled_softmax_estimates_the_networks_own_loss(network):
    settings = settings_of(**{"model.vocab": 4096})
    model, windows = network(settings.model), Windows(noise(vocab=4096), 128, 0)
    nn.init.normal_(model.head.weight, std=0.1)
    ids = torch.from_numpy(windows.take(0, 4))
    sampled = SampledSoftmax(next_token_loss, windows, Schedule(settings, {}, 0))
    loss = sampled(model, ids[:, :-1], ids[:, 1:])
    loss.backward()
    assert can_sample(model) and model.head.weight.grad.any(1).sum() < 1024
    assert abs(loss - next_token_loss(model, ids[:, :-1], ids[:, 1:])) < 0.02


def test_a_network_that_needs_every_logit_gets_them(book, tmp_path):
    assert not can_sample(Biased(settings_of().model))
    assert heed.train(book, out=tmp_path / "run", network=Biased, **AIDED).model.bias.all()


def test_echo_repeats_its_share_of_the_windows():
    windows = Windows(np.arange(10_000), 64, 0, echo=0.25)
    rows = windows.take(0, 40)
    assert sum(len(set(row)) <= 32 for row in rows) == 10
    assert sum(len(set(row)) == 65 for row in rows) == 30
    assert (windows.take(7, 9) == rows[7:16]).all()


def test_the_plan_gives_an_induction_head_to_text_that_repeats():
    def copying(tokens, **choices):
        return plan(choices, Hardware(), Tokens(repetition=repetition(tokens))).copying

    repeating = noise().reshape(-1, 20).repeat(2, 0).flatten()
    assert copying(repeating) and not copying(noise()) and not copying(noise(50))
    assert not copying(repeating, aids=False) and not copying(repeating, echo=0.5)


@pytest.mark.parametrize("variant", VARIANTS.values())
def test_every_variant_trains_on_whole_windows(variant):
    settings = settings_of(**{f"model.{name}": value for name, value in variant.items()})
    assert Schedule(settings, {}, 0).context() == settings.model.context


def test_an_aided_run_resumes_exactly_and_names_its_given_heads(book, tmp_path, monkeypatch):
    whole, halves, settings = tmp_path / "whole", tmp_path / "halves", AIDED | {"echo": 0.25}
    heed.train(book, out=whole, **settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 5, signal.SIGINT)
        heed.train(book, out=halves, **settings)
    heed.train(out=halves, resume=True)
    assert same_weights(whole, halves) and Run(halves).pinned_heads() == [(0, 0), (1, 0)]
    assert logged(halves, "heads")[12]["previous"][0][0] > 0.95
    heed.train(book, out=tmp_path / "tuned", init=whole, steps=1)
    assert Run(tmp_path / "tuned").pinned_heads() == [(0, 0), (1, 0)]


def test_no_aids_overrides_a_presets_echo(book, tmp_path):
    heed.train(book, out=tmp_path / "run", config="demo", aids=False, **TINY | {"steps": 1})
    assert not Run(tmp_path / "run").settings().echo and not Run(tmp_path / "run").pinned_heads()
