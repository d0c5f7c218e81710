import dataclasses
import random

import pytest
import torch
from model.norm import RMSNorm
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from heed import Attention, ModelConfig, attention
from model.formula import causal_mask, linear_attention, textbook
from model.kernels import causal_attention, read_cache
from model.positions import rotate, rotation
from tests.support import VARIANTS, random_config


def inputs(config, length, batch=2):
    shapes = [(config.heads, config.key_dim), (config.kv_heads, config.key_dim)]
    shapes.append((config.kv_heads, config.value_dim))
    return [torch.randn(batch, heads, length, size, requires_grad=True) for heads, size in shapes]


@pytest.mark.parametrize("seed", range(48))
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


def test_a_bf16_cache_is_read_through_its_additive_mask():
    query, key, value = torch.randn(1, 2, 1, 8), *torch.randn(2, 1, 2, 5, 8)
    seen = torch.tensor([[[[True, False, True, True, False]]]])
    fast = read_cache(*(x.bfloat16() for x in (query, key, value, seen.float().log())))
    assert_close(fast.float(), attention(query, key, value, seen)[0], atol=0.05, rtol=0)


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


def turned(x, position):
    return rotate(x, rotation(torch.tensor([[position]]), x.size(-1), 1e4)).flatten()


@pytest.mark.parametrize("shift", [1, 17, 500])
def test_rope_dot_products_depend_only_on_the_distance(shift):
    query, key = torch.randn(2, 1, 1, 1, 16)
    near = turned(query, 9) @ turned(key, 2)
    assert_close(turned(query, 9 + shift) @ turned(key, 2 + shift), near, atol=1e-3, rtol=0)
    assert abs(turned(query, 9 + shift) @ turned(key, 2) - near) > 0.01


def test_rope_angles_stay_exact_in_bf16():
    x = torch.randn(1, 1, 1, 16).bfloat16()
    with torch.autocast("cpu"):
        low = turned(x, 2047)
    assert_close(low.float(), turned(x.float(), 2047), atol=0.02, rtol=0)


def test_the_norms_gradient_is_torchs():
    norm, x = RMSNorm(12, 1e-5), torch.randn(3, 5, 12, requires_grad=True)
    torch.nn.init.normal_(norm.weight)
    outputs = norm(x), torch.nn.functional.rms_norm(x, [12], norm.weight, 1e-5)
    assert_close(*outputs)
    push = torch.randn_like(x)
    assert_close(*(torch.autograd.grad(output, [x, norm.weight], push) for output in outputs))
