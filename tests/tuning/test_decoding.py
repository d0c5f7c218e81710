import functools
import re
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import tuning.decoding
import tuning.linear
from checkpoints.load import Checkpoint
from configs import Loading
from data.tokenizer import BytePairs
from heed import GPT, ModelConfig
from model.cache import Cache
from sample import Sampler, step
from sampling.verify import randomise
from tests.support import VARIANTS, random_lm
from tuning.linear import FloatLinear, HalfLinear, Int8Linear

GREEDY = {"temperature": 0, "ignore_end": True}
LARGE = {"layers": 1, "width": 32, "feed_forward": 4208}


def worst(lm, **options):
    lm.generate("ab", verify=True, seed=0, ignore_end=True, **options)
    return lm.comparison.difference


@pytest.mark.parametrize("size", [(10, 24), (3500, 40), (701, 208), (700, 208)])
@pytest.mark.parametrize("tokens", [(1, 1), (3, 1), (2, 20)])
def test_each_kind_of_weight_gives_the_plain_product_and_gradient(size, tokens):
    plain = FloatLinear(*size[::-1], bias=False)
    weight, x = plain.weight.detach(), torch.randn(*tokens, size[1], requires_grad=True)
    half = HalfLinear(weight.bfloat16(), compile=False)
    for layer, error in ((plain, 1e-5), (half, 0.03), (Int8Linear(weight, tuned=True), 0.03)):
        with torch.no_grad():
            assert_close(layer(x.detach()), x @ weight.T, atol=error, rtol=0)
        (grad,) = torch.autograd.grad(layer(x).mean(), x)
        assert_close(grad * x[..., 0].numel(), weight.mean(0).expand_as(x), atol=error / 20, rtol=0)


def test_other_processors_use_plain_kernels(monkeypatch):
    monkeypatch.setattr(tuning.linear, "X86", False)
    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", None, raising=False)
    for loading in ({}, {"precision": "bf16"}, {"int8": True}):
        assert worst(random_lm(loading, **LARGE), tokens=3) < 0.1


def test_the_loaded_model_is_an_ordinary_module_that_decoding_follows():
    lm = random_lm(**LARGE)
    before, layer = lm.generate("ab", tokens=9, **GREEDY), lm.model.blocks[0].feed_forward.down
    assert isinstance(layer, nn.Linear) and all(x.is_contiguous() for x in lm.model.parameters())
    with layer.register_forward_hook(lambda _, __, output: output * 0):
        hooked = lm.generate("ab", tokens=9, **GREEDY)
    layer.weight.data.zero_()
    assert before != hooked == lm.generate("ab", tokens=9, **GREEDY)


def test_tuning_changes_no_text(monkeypatch):
    tuned = random_lm(**LARGE).generate("ab", tokens=40, **GREEDY)
    monkeypatch.setenv("HEED_TUNING", "0")
    plain = random_lm(**LARGE)
    assert (
        type(plain.model.head) is nn.Linear and plain.generate("ab", tokens=40, **GREEDY) == tuned
    )


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_torch_compile_takes_the_step_as_one_graph(variant, device, monkeypatch):
    torch._dynamo.reset()
    backend = "eager" if device == "cpu" else "inductor"  # a CPU need not wait for the compiler
    whole = functools.partial(torch.compile, backend=backend, fullgraph=True)
    monkeypatch.setattr(torch, "compile", whole)
    loading = {"device": device, "compile": True, "precision": "fp32", "int8": variant == "full"}
    lm = random_lm(loading, layers=1, **VARIANTS[variant])
    assert worst(lm, tokens=5) < 1e-4


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.slow
def test_a_step_reads_no_value_and_makes_no_tensor_on_another_device(variant, monkeypatch):
    """Fake tensors have no values to read, and refuse to mix devices."""
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: nullcontext())  # meta has none
    config = ModelConfig(layers=1, **VARIANTS[variant])
    with torch.device("meta"):
        gpt, ids = GPT(config), torch.zeros(2, 1, dtype=torch.long)
    cache = Cache(config, 2, 16, gpt.embedding.weight)
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        assert step(gpt, cache, ids, ids).is_meta


def broken(*_, **__):
    raise RuntimeError("too old\nand much more")


def test_a_failed_compile_falls_back(monkeypatch, capsys):
    monkeypatch.setattr(tuning.decoding, "build", broken)
    text = random_lm({"compile": True}).generate("a", tokens=9, **GREEDY)
    assert text == random_lm().generate("a", tokens=9, **GREEDY)
    assert capsys.readouterr().err.count("uncompiled: too old\n") == 1


def test_with_hooks_decoding_runs_uncompiled(capsys):
    lm = random_lm({"compile": True})
    calls = []
    with lm.model.norm.register_forward_hook(lambda *_: calls.append(1)):
        lm.generate("a", tokens=3, **GREEDY)
    assert len(calls) == 3 and "hooks" in capsys.readouterr().err


def test_the_library_is_named_by_what_the_network_computes(monkeypatch):
    paths = []
    monkeypatch.setattr(tuning.decoding, "build", lambda *inputs: broken(paths.append(inputs[2])))

    def decode_with(edit, seed=0):
        class Edited(GPT):
            def forward(self, *inputs, **keywords):
                return edit(super().forward(*inputs, **keywords))

        model = randomise(Edited(ModelConfig(vocab=257, layers=1)), seed)
        checkpoint = Checkpoint(model, BytePairs.named("bytes"))
        Sampler(checkpoint, Loading(device="cpu", compile=True)).generate("a", tokens=2, **GREEDY)

    one, two = torch.ones(257), torch.ones(257) * 2
    for edit in (torch.tanh, torch.sin, lambda x: x * 2, lambda x: x * 3, one.mul, two.mul):
        decode_with(edit)
    decode_with(torch.tanh, seed=1)
    assert len(set(paths)) == 6 and paths[0] == paths[-1]


@pytest.mark.slow
def test_the_library_verifies_and_is_kept_on_disk(capsys):
    for said in (["compiling the decoding step"], []):
        lm = random_lm({"compile": True, "int8": True}, **LARGE, **VARIANTS["window"])
        assert worst(lm, tokens=2) < 0.1 and worst(lm, tokens=40) < 0.1
        lines = [re.split("[,:]", line)[0] for line in capsys.readouterr().err.splitlines()]
        assert lines == [*said, "cache verified", "cache verified"]


@pytest.mark.slow
def test_the_library_takes_any_number_of_texts(capsys):
    lm = random_lm({"compile": True}, **LARGE, tied=True)
    assert worst(lm, tokens=6, samples=3) < 1e-3 and worst(lm, tokens=9, samples=2) < 1e-3
    assert "failed" not in capsys.readouterr().err
