"""All that needs a GPU; `make gpu-check` runs it."""

import signal

import pytest
import torch
from torch.testing import assert_close

import heed
from model.formula import causal_mask, textbook
from model.kernels import causal_attention
from tests.support import TINY, VARIANTS, logged, random_config, random_lm, stop_at

pytestmark = pytest.mark.cuda
ON_GPU = TINY | {"device": "cuda", "precision": "auto", "steps": 40, "model.width": 64}
VERIFIED = {"tokens": 80, "verify": True, "ignore_end": True, "seed": 0}


@pytest.mark.parametrize("seed", range(16))
def test_the_fast_path_equals_the_formula(seed):
    config = random_config(seed, key_dim=16, value_dim=[16, 32][seed // 8], kv_heads=2)
    shapes = [(4, config.key_dim), (2, config.key_dim), (2, config.value_dim)]
    tensors = [
        torch.randn(2, n, 300, size, device="cuda", requires_grad=True) for n, size in shapes
    ]
    slow, _ = textbook(config, *tensors, causal_mask(config, 300, tensors[0].device))
    fast, push = causal_attention(config, *tensors), torch.randn_like(slow)
    assert_close(fast, slow, atol=1e-3, rtol=0)
    assert_close(
        *(torch.autograd.grad(y, tensors, push) for y in (fast, slow)), atol=5e-3, rtol=1e-3
    )
    assert_close(
        causal_attention(config, *(x.half() for x in tensors)).float(), slow, atol=0.02, rtol=0
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_gpu_run_learns_verifies_and_loads_on_the_cpu(variant, book, tmp_path):
    lm = heed.train(book, out=tmp_path, **ON_GPU | {"model.context": 128}, model=VARIANTS[variant])
    assert lm.model.device.type == "cuda" and logged(tmp_path, "val_loss")[40] < 5
    for loading in ({}, {"precision": "fp32"}, {"precision": "fp16"}, {"int8": True}):
        assert len(heed.load(tmp_path, **loading).generate(["a", "The class"], **VERIFIED)) == 2
    ids = lm.encode("The class")
    assert_close(heed.load(tmp_path, device="cpu").logits(ids), lm.logits(ids), atol=0.5, rtol=0)
    assert lm.attention("The class").html() and lm.ablate("The class is")[1].any()


@pytest.mark.parametrize("change", [{"compile": True}, {"precision": "fp16", "micro_batch": 4}])
def test_a_stopped_run_resumes(change, book, tmp_path, monkeypatch):
    heed.train(book, out=tmp_path / "whole", **ON_GPU | change)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 17, signal.SIGINT)
        heed.train(book, out=tmp_path / "parts", **ON_GPU | change)
    heed.train(out=tmp_path / "parts", resume=True)
    whole, parts = (logged(tmp_path / name, "val_loss")[40] for name in ("whole", "parts"))
    assert parts == pytest.approx(whole, abs=0.05)
    assert heed.train(out=tmp_path / "parts", resume=True, steps=42, device="cpu").generate(
        "A", tokens=2
    )


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_cuda_graph_verifies_over_several_requests(variant):
    lm = random_lm({"device": "cuda", "compile": True}, **VARIANTS[variant])
    assert lm.generate("abc", **VERIFIED) == lm.generate("abc", **VERIFIED)
