from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close

import tuning.decoding
import tuning.linear
from checkpoints.load import Checkpoint
from configs.settings import Loading, Sampling
from data.tokenizer import BytePairs
from heed import GPT, ModelConfig
from model.cache import Cache
from sample import Sampler, step
from sampling.verify import randomise
from tests.support import VARIANTS, random_lm
from tuning.linear import FloatLinear, HalfLinear, Int8Linear, thirds, unpacked

GREEDY = {"temperature": 0, "ignore_end": True}
LARGE = {"layers": 1, "width": 32, "feed_forward": 4208}


def worst(lm, **options):
    rows = lm.continuations(["ab"], Sampling(verify=True, seed=0, ignore_end=True, **options))
    return max(row.comparison.difference for row, _ in rows)


@pytest.mark.parametrize("size", [(10, 24), (3500, 40), (701, 208), (700, 208)])
@pytest.mark.parametrize("tokens", [(1, 1), (3, 1), (2, 20)])
def test_each_kind_of_weight_gives_the_plain_product_and_gradient(size, tokens):
    plain = FloatLinear(*size[::-1], bias=False)
    weight, x = plain.weight.detach(), torch.randn(*tokens, size[1], requires_grad=True)
    half = HalfLinear(weight.bfloat16())
    half.arrange(compiled=False)
    for layer, error in ((plain, 1e-5), (half, 0.03), (Int8Linear(weight, tuned=True), 0.03)):
        with torch.no_grad():
            assert_close(layer(x.detach()), x @ weight.T, atol=error, rtol=0)
        (grad,) = torch.autograd.grad(layer(x).mean(), x)
        assert_close(grad * x[..., 0].numel(), weight.mean(0).expand_as(x), atol=error / 20, rtol=0)


def test_three_whole_numbers_come_out_of_a_float_exactly(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    layer = Int8Linear(torch.randn(5000, 50).clamp(-1, 1), tuned=True)
    layer.arrange(compiled=True)
    for column, x in enumerate(torch.eye(50)):
        assert torch.equal(unpacked(x, layer.triples)[0, 0], layer.weight[:, column].float())
    assert thirds(x)[0].shape == (24,)


def test_missing_private_kernels_give_way_to_plain_ones(monkeypatch):
    monkeypatch.delattr(torch, "_weight_int8pack_mm")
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


def test_uncompiled_int8_widens_no_matrix_on_a_gpu_and_needs_no_bf16(device):
    lm, types = random_lm({"device": device, "int8": True, "precision": "fp16"}), set()

    class Watch(TorchFunctionMode):
        def __torch_function__(self, func, _, args=(), kwargs=None):
            types.update(x.dtype for x in args if isinstance(x, torch.Tensor))
            return func(*args, **kwargs or {})

    with Watch():
        lm.generate("ab", tokens=3, **GREEDY)
    assert torch.float16 in types and torch.int8 not in types
    assert torch.bfloat16 not in {x.dtype for x in lm.model.buffers()}


@pytest.mark.parametrize("variant", VARIANTS)
def test_requests_share_one_graph_and_its_cache(variant, device, monkeypatch, capsys):
    torch._dynamo.reset()
    counter, compile = CompileCounter(), torch.compile
    if device == "cpu":  # traced as on a GPU, without the wait for a compiler
        monkeypatch.setattr(tuning.decoding, "has_compiler", lambda _: True)
        monkeypatch.setattr(torch, "compile", lambda f, mode, **k: compile(f, backend=counter, **k))
    loading = {"device": device, "compile": True, "int8": variant == "full"}
    lm, caches = random_lm(loading, layers=1, **VARIANTS[variant]), []
    for tokens in (5, 40):
        lm.generate("abc", tokens=tokens, verify=True, **GREEDY)
        caches += lm.accelerator.idle.values()
    assert len(caches) == 2 and caches[0] is caches[1] and not capsys.readouterr().err
    assert counter.frame_count == (device == "cpu")
    unfinished = lm.stream("abc", tokens=20, **GREEDY)  # keeps its cache to itself
    first = next(unfinished)
    lm.generate("xyz", tokens=20, **GREEDY)
    assert first + "".join(unfinished) == lm.generate("abc", tokens=20, **GREEDY)


@pytest.mark.parametrize("variant", VARIANTS)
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


@pytest.mark.parametrize("tuned", [False, True])
def test_a_failed_compile_falls_back(tuned, device, monkeypatch, capsys):
    monkeypatch.setenv("HEED_TUNING", str(int(tuned)))
    monkeypatch.setattr(tuning.decoding, "has_compiler", lambda _: True)
    monkeypatch.setattr(torch, "compile", lambda *_, **__: broken)
    monkeypatch.setattr(tuning.decoding, "build", broken)
    texts = [
        random_lm({"device": device, "compile": compile}).generate("a", tokens=9, **GREEDY)
        for compile in (True, False)
    ]
    assert texts[0] == texts[1] and capsys.readouterr().err.count("uncompiled: too old\n") == 1


def test_without_a_compiler_or_with_hooks_decoding_runs_uncompiled(monkeypatch, capsys):
    lm, calls = random_lm({"compile": True}), []
    with lm.model.norm.register_forward_hook(lambda *_: calls.append(1)):
        lm.generate("a", tokens=3, **GREEDY)
    assert len(calls) == 3 and "hooks" in capsys.readouterr().err
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert lm.generate("a", tokens=3, **GREEDY) and "no compiler" in capsys.readouterr().err


def test_the_library_is_named_by_what_the_network_computes(monkeypatch):
    paths = []
    monkeypatch.setattr(tuning.decoding, "has_compiler", lambda _: True)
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


def test_the_library_verifies_and_is_kept_on_disk(capsys, monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    for said in (["compiling the decoding step"], []):
        lm = random_lm({"compile": True, "int8": True}, **LARGE, **VARIANTS["window"])
        assert worst(lm, tokens=2) < 0.1 and worst(lm, tokens=40) < 0.1
        assert [line.split(",")[0] for line in capsys.readouterr().err.splitlines()] == said


def test_the_library_takes_any_number_of_texts(capsys):
    lm = random_lm({"compile": True}, **LARGE, tied=True)
    assert worst(lm, tokens=6, samples=3) < 1e-3 and worst(lm, tokens=9, samples=2) < 1e-3
    assert "failed" not in capsys.readouterr().err
