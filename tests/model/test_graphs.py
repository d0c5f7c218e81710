"""What a GPU needs of the code, as far as it can be checked without one."""

from contextlib import nullcontext

import pytest
import torch
from model.training.module import next_token_loss
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode

from common.devices import peak_flops
from heed import GPT, ModelConfig
from model.cache import Cache
from tests.support import VARIANTS
from tuning.decoding import step


@pytest.mark.parametrize("variant", VARIANTS)
def test_training_and_decoding_are_each_one_graph_compiled_once(variant):
    torch._dynamo.reset()
    config, counter = (
        ModelConfig(layers=1, kv_heads=2, dropout=0.1, **VARIANTS[variant]),
        CompileCounter(),
    )
    gpt = GPT(config)
    loss, decode = (
        torch.compile(f, backend=counter, fullgraph=True) for f in (next_token_loss, step)
    )
    for _ in range(3):
        loss(gpt, *torch.randint(256, (2, 2, 128))).backward()
    with torch.inference_mode():
        for _ in range(2):  # a new request brings a new cache
            cache = Cache(config, 1, 16, gpt.embedding.weight)
            for position in range(10):
                decode(gpt.eval(), cache, torch.tensor([[7]]), torch.tensor([[position]]))
    assert counter.frame_count == 2


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("positions", ["rope", "sinusoidal"])
def test_a_step_reads_no_value_and_makes_no_tensor_on_another_device(
    variant, positions, monkeypatch
):
    """Fake tensors have no values to read, and refuse to mix devices."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    config = ModelConfig(layers=1, positions=positions, **VARIANTS[variant])
    with torch.device("meta"):
        gpt, ids = GPT(config), torch.zeros(2, 128, dtype=torch.long)
    cache = Cache(config, 2, 16, gpt.embedding.weight)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        assert next_token_loss(gpt, ids, ids).is_meta
        assert step(gpt, cache, ids[:, :1], ids[:, :1]).is_meta


def test_only_known_cards_have_a_peak():
    assert peak_flops("NVIDIA H100 80GB HBM3") == 989e12 > peak_flops("NVIDIA H100 PCIe")
    assert peak_flops("NVIDIA A100-SXM4-40GB") == 312e12
    assert peak_flops("NVIDIA RTX A1000") is None and peak_flops("NVIDIA L40") is None
