import dataclasses
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import heed
from heed import Attention, ModelConfig, Variant, attention
from model.formula import causal_mask, linear_attention, textbook
from model.kernels import causal_attention
from model.positions import rope_table, rotate, sinusoids
from tests.support import VARIANTS, random_config


def inputs(config, length, batch=2):
    shapes = [(config.heads, config.key_dim), (config.kv_heads, config.key_dim)]
    shapes.append((config.kv_heads, config.value_dim))
    return [torch.randn(batch, heads, length, size, requires_grad=True) for heads, size in shapes]


@pytest.mark.parametrize("seed", range(32))
def test_the_fast_path_equals_the_formula_in_outputs_and_gradients(seed):
    config = random_config(seed)
    for length in (
        1,
        random.Random(seed).randint(2, 64),
        128,
        random.Random(seed).randint(150, 300),
    ):
        tensors = inputs(config, length)
        fast = causal_attention(config, *tensors)
        slow, weights = textbook(config, *tensors, causal_mask(config, length))
        assert_close(fast, slow, atol=2e-5, rtol=0)
        assert_close(weights.sum(-1), torch.ones(weights.shape[:-1]))
        push = torch.randn_like(slow)
        gradients = [torch.autograd.grad(output, tensors, push) for output in (fast, slow)]
        assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("seed", range(16))
def test_in_bf16_the_fast_path_differs_only_by_rounding(seed):
    config = random_config(seed)
    length = random.Random(seed).choice([9, 130, 290])
    tensors = inputs(config, length, batch=1)
    fast = causal_attention(config, *(x.bfloat16() for x in tensors)).float()
    slow, _ = textbook(config, *tensors, causal_mask(config, length))
    assert_close(fast, slow, atol=0.05, rtol=0)
    push = torch.randn_like(slow)
    gradients = [torch.autograd.grad(output, tensors, push) for output in (fast, slow)]
    assert_close(*gradients, atol=0.1, rtol=0.05)


@pytest.mark.parametrize("causal", [True, False])
def test_the_layer_equals_torchs_multihead_attention(causal):
    ours = Attention(ModelConfig(width=32, positions="none", qk_norm=False))
    theirs = torch.nn.MultiheadAttention(32, 4, bias=False, batch_first=True)
    theirs.in_proj_weight, theirs.out_proj.weight = ours.query_key_value.weight, ours.output.weight
    x, future = torch.randn(2, 9, 32) * 3, torch.ones(9, 9, dtype=torch.bool).triu(1)
    assert_close(ours(x, causal=causal), theirs(x, x, x, attn_mask=future if causal else None)[0])


def test_the_masks_are_the_documented_ones():
    def keys(query, **variant):
        return causal_mask(ModelConfig(**variant), 12)[query].nonzero()[:, 0].tolist()

    assert keys(3) == [0, 1, 2, 3]
    assert keys(9, attention="window", window=3) == [7, 8, 9]
    assert keys(9, attention="window", window=3, global_tokens=2) == [0, 1, 7, 8, 9]
    assert keys(9, attention="sparse", stride=4) == [3, 7, 8, 9]


class Largest(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.size = max(self.size, result.numel())
        return result


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_no_variant_builds_a_square_matrix_even_with_unequal_widths(variant):
    shape = VARIANTS[variant] | ({"stride": 45} if variant == "sparse" else {})
    config = ModelConfig(heads=2, kv_heads=1, key_dim=8, value_dim=4, **shape)
    with Largest() as largest:
        causal_attention(config, *inputs(config, 2048, batch=1)).sum().backward()
    assert 2048 < largest.size < 2048**2 / 8


@pytest.mark.parametrize("formula", [attention, linear_attention])
def test_cross_attention_with_a_fully_masked_row_gives_no_nan(formula):
    query = torch.randn(2, 3, 8, requires_grad=True)
    mask = torch.tensor([[True] * 5, [False] * 5, [True, False, True, False, False]])
    output, weights = formula(query, torch.randn(2, 5, 8), torch.randn(2, 5, 6), mask)
    output.sum().backward()
    assert output.shape == (2, 3, 6) and not output[:, 1].any()
    assert_close(weights.sum(-1), torch.tensor([[1.0, 0, 1]] * 2))
    assert query.grad.isfinite().all()


def test_an_extra_mask_hides_a_token_from_the_others():
    layer, x = Attention(ModelConfig()), torch.randn(1, 6, 64)
    changed, mask = x.clone(), torch.arange(6) != 2
    changed[0, 2] += 1
    assert_close(layer(x, mask=mask)[:, 3:], layer(changed, mask=mask)[:, 3:])
    assert not torch.allclose(layer(x)[:, 3:], layer(changed)[:, 3:])


@pytest.mark.parametrize("seed", [0, 3, 4, 7, 8, 11])
def test_without_positions_or_a_mask_shuffling_only_shuffles(seed):
    config = random_config(seed, positions="none")
    layer, x, order = Attention(config), torch.randn(2, 11, config.width), torch.randperm(11)
    assert_close(layer(x[:, order], causal=False), layer(x, causal=False)[:, order])
    layer.config = dataclasses.replace(config, positions="rope")
    assert not torch.allclose(layer(x[:, order], causal=False), layer(x, causal=False)[:, order])


def rotated(x, position):
    return rotate(x, rope_table(torch.tensor([[position]]), x.size(-1), 1e4)).flatten()


@pytest.mark.parametrize("shift", [1, 17, 500])
def test_rope_dot_products_depend_only_on_the_distance(shift):
    query, key = torch.randn(2, 1, 1, 1, 16)
    near = rotated(query, 9) @ rotated(key, 2)
    assert_close(rotated(query, 9 + shift) @ rotated(key, 2 + shift), near, atol=1e-3, rtol=0)
    assert abs(rotated(query, 9 + shift) @ rotated(key, 2) - near) > 0.01


def test_rope_angles_stay_exact_in_bf16():
    x = torch.randn(1, 1, 1, 16).bfloat16()
    with torch.autocast("cpu"):
        low = rotated(x, 2047)
    assert_close(low.float(), rotated(x.float(), 2047), atol=0.02, rtol=0)


def test_the_sinusoids_are_the_papers():
    table = sinusoids(torch.tensor([[0, 3]]), 4, 1e4)[0]
    expected = [[0, 1, 0, 1], [math.sin(3), math.cos(3), math.sin(0.03), math.cos(0.03)]]
    assert_close(table, torch.tensor(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.long, torch.uint8, torch.float64])
def test_a_mask_of_zeros_and_ones_may_have_any_type(dtype):
    query, key, value = torch.randn(3, 5, 8)
    mask, layer, x = torch.ones(5, 5).tril(), Attention(ModelConfig()), torch.randn(1, 5, 64)
    assert_close(*(attention(query, key, value, m) for m in (mask.to(dtype), mask.bool())))
    assert_close(layer(x, mask=mask.to(dtype)), layer(x))


@pytest.mark.parametrize("length", [9, 300])
def test_an_edit_to_the_rule_of_full_attention_reaches_training(length, monkeypatch):
    class Dilated(Variant):
        def sees(self, config, query, key):
            return (query - key) % 3 == 0

    config = ModelConfig()
    tensors = inputs(config, length)
    before = causal_attention(config, *tensors)
    monkeypatch.setitem(heed.VARIANTS, "full", Dilated())
    after = causal_attention(config, *tensors)
    assert_close(after, textbook(config, *tensors, causal_mask(config, length))[0])
    assert not torch.allclose(after, before, atol=0.01)


@pytest.mark.parametrize("variant", ["full", "window"])
def test_16_bit_heads_reach_the_flash_kernel_in_a_width_that_it_takes(variant, monkeypatch):
    widths, kernel = [], F.scaled_dot_product_attention

    def spy(*tensors, **options):
        widths.extend(x.size(-1) for x in tensors[:3])
        return kernel(*tensors, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    config = ModelConfig(width=112, **VARIANTS[variant])
    assert causal_attention(config, *(x.half() for x in inputs(config, 200))).size(-1) == 28
    assert widths == [32, 32, 32]


@pytest.mark.parametrize("width", [64, 1024])
@pytest.mark.parametrize("tied", [False, True])
def test_every_shape_starts_near_guessing(width, tied):
    ids = torch.randint(257, (2, 33))
    logits = heed.GPT(ModelConfig(layers=1, width=width, tied=tied, vocab=257))(ids[:, :-1])
    loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten()).item()
    assert loss == pytest.approx(math.log(257), abs=0.05)
