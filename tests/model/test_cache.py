import random

import pytest
import torch
from torch.testing import assert_close

import heed
import model.kernels
from heed import GPT, HeedError, ModelConfig
from model.cache import Cache
from sampling.verify import randomise
from tests.support import VARIANTS, random_config, random_lm


@pytest.mark.parametrize("seed", range(24))
@torch.no_grad()
def test_a_prompt_and_then_steps_give_the_recomputed_logits(seed):
    config = random_config(seed, context=200)
    gpt, ids = randomise(GPT(config)), torch.randint(256, (2, 200))
    cache, whole = Cache(config, 2, 200, gpt.embedding.weight), gpt(ids)
    for length in (170, random.Random(seed).choice([1, 2, 9, 90])):  # the cache is used twice
        logits = [gpt(ids[:, :length], attend=cache.open_prompt(length))]
        for position in range(length, length + 30):
            positions = torch.full((2, 1), position)
            logits.append(gpt(ids[:, position, None], positions, cache.open_step(positions)))
        assert_close(torch.cat(logits, 1), whole[:, : length + 30], atol=1e-4, rtol=0)


@pytest.mark.parametrize("seed", range(16))
@torch.no_grad()
def test_no_token_sees_the_future(seed):
    gpt, ids = randomise(GPT(random_config(seed))), torch.randint(255, (1, 200))
    cut, changed = random.Random(seed).randint(1, 199), ids.clone()
    changed[:, cut:] += 1
    assert torch.equal(gpt(ids)[:, :cut], gpt(changed)[:, :cut])
    assert not torch.allclose(gpt(ids)[:, cut], gpt(changed)[:, cut])


def test_the_cache_is_as_small_as_each_variant_allows():
    def size(length, **shape):
        cache = Cache(ModelConfig(**shape), 1, length, torch.zeros(1))
        return sum(tensor.numel() for tensor in cache.tensors[1:])

    per_token = 2 * 2 * 64
    assert size(100) == 100 * per_token == 4 * size(100, kv_heads=1)
    assert size(100, **VARIANTS["window"]) == (5 + 2) * per_token
    assert size(100, attention="sparse", stride=10) == (9 + 10) * per_token
    assert size(100, attention="linear") == size(10_000, attention="linear")


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_check_passes_every_variant(variant):
    assert 0 < heed.check(**VARIANTS[variant]) < 1e-4


def wrong_position(monkeypatch):
    original = GPT.forward

    def forward(self, ids, positions=None, attend=None, last_only=False):
        decoding = attend is not None and not last_only
        return original(self, ids, positions + 1 if decoding else positions, attend, last_only)

    monkeypatch.setattr(GPT, "forward", forward)


def stale_slot(monkeypatch):
    original = Cache.open_step

    def open_step(self, positions):
        attend = original(self, positions)

        def forgetful(layer, query, key, value):
            if positions[0, 0] == 8:  # this token's slot keeps what its neighbour wrote
                key, value = (x[:, :, 7:8].clone() for x in self.layers[layer])
            return attend(layer, query, key, value)

        return forgetful

    monkeypatch.setattr(Cache, "open_step", open_step)


@pytest.mark.parametrize("fault", [wrong_position, stale_slot])
@pytest.mark.parametrize(
    "loading", [{"precision": p} for p in ("fp32", "bf16", "fp16")] + [{"int8": True}]
)
def test_a_faulty_cache_fails_at_every_precision(fault, loading, monkeypatch):
    lm, how = random_lm(loading), {"tokens": 20, "verify": True, "seed": 0, "ignore_end": True}
    lm.generate("Hello", **how)
    fault(monkeypatch)
    with pytest.raises(HeedError, match="disagree"):
        lm.generate("Hello", **how)


def test_check_names_the_first_position_where_the_cache_differs(monkeypatch):
    stale_slot(monkeypatch)
    with pytest.raises(HeedError, match="cache differs at position 8:"):
        heed.check()


def test_check_finds_a_leak_of_the_future(monkeypatch):
    unmasked = torch.nn.functional.scaled_dot_product_attention
    monkeypatch.setattr(model.kernels, "fused", unmasked)
    with pytest.raises(HeedError, match="future leaks into position 0"):
        heed.check()


class Dilated(heed.Variant):
    """A key leaves the view and comes back."""

    def sees(self, config, query, key):
        return (query - key) % 2 == 0


class Forgetful(Dilated):
    def slot(self, config, key):
        return key % 10


class MaskedLinear(Dilated):
    softmax = False


@pytest.mark.slow
def test_check_passes_a_new_variant_only_if_every_path_follows_it(monkeypatch):
    for variant in (Dilated, Forgetful, MaskedLinear):
        monkeypatch.setitem(heed.VARIANTS, variant.__name__, variant())
    assert heed.check(attention="Dilated") < 1e-4
    with pytest.raises(HeedError, match="cache differs at position 10:"):
        heed.check(attention="Forgetful")
    with pytest.raises(HeedError, match=r"formula differs .* position 1:"):
        heed.check(attention="MaskedLinear")


def test_check_passes_a_network_only_if_the_cache_can_follow_it():
    class Capped(GPT):
        def forward(self, *inputs, **keywords):
            return super().forward(*inputs, **keywords).tanh()

    class Smeared(GPT):
        def forward(self, *inputs, **keywords):
            return super().forward(*inputs, **keywords).cumsum(1)

    assert heed.check(network=Capped, context=20) < 1e-4
    with pytest.raises(HeedError, match="cache differs at position 1:"):
        heed.check(network=Smeared, context=20)
