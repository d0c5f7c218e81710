import collections
import json

import pytest
import torch

import sampling.predictors
from configs.settings import Sampling
from data.tokenizer import BytePairs
from heed import HeedError
from sampling.continuation import Continuation
from sampling.filters import choose, filtered
from tests.support import VARIANTS, random_lm
from tuning.linear import PackedLinear

GREEDY = {"temperature": 0, "ignore_end": True}


def test_greedy_text_follows_the_recomputed_logits(lm):
    prompt = lm.encode("The class")
    ids = list(prompt)
    for _ in range(20):
        ids.append(int(lm.logits(ids)[-1].argmax()))
    for temperature in (0, 1e-30):
        assert lm.generate("The class", tokens=20, temperature=temperature) == lm.decode(
            ids[len(prompt) :]
        )


@pytest.mark.parametrize("variant", VARIANTS)
def test_generation_goes_on_past_the_context_cached_or_not(variant):
    lm, how = random_lm(**VARIANTS[variant]), {"tokens": 200, "seed": 1, "ignore_end": True}
    *_, row = lm.continuations(["abc"], Sampling(**how, verify=True))
    assert len(row.ids) == 200 and 0 < row.comparison.difference < 1e-4
    assert lm.generate("abc", **how, no_cache=True) == row.text


def test_a_full_context_restarts_from_its_last_half():
    lm = random_lm()
    *_, row = lm.continuations(["x" * 32], Sampling(tokens=2, **GREEDY))
    assert row.ids[1] == lm.logits(lm.encode("x" * 15) + row.ids[:1])[-1].argmax()


@pytest.mark.parametrize("length", [0, 63, 64, 65, 500])
def test_prompts_of_any_length_generate(length, capsys):
    assert random_lm(context=64).generate("a" * length, tokens=3, verify=True, **GREEDY)
    assert ("is cut" in capsys.readouterr().err) == (length > 64)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("how", [GREEDY, {"seed": 3}])
def test_each_text_of_a_batch_equals_its_solo_run(variant, how):
    lm, prompts = (
        random_lm(context=40, **VARIANTS[variant]),
        ["a", "seven..", "thirty-three" * 2 + "123456789"],
    )
    assert lm.generate(prompts, tokens=60, **how) == [
        lm.generate(p, tokens=60, **how) for p in prompts
    ]


def test_samples_differ_and_share_one_prefill(monkeypatch):
    calls, prefill = [], sampling.predictors.prefill
    monkeypatch.setattr(sampling.predictors, "prefill", lambda *a: calls.append(1) or prefill(*a))
    texts = random_lm().generate("abc", tokens=10, samples=4, seed=0, verify=True, ignore_end=True)
    assert len(set(texts)) == 4 and len(calls) == 1


def test_the_seed_fixes_the_text(lm):
    assert lm.generate("A", seed=1) == lm.generate("A", seed=1) != lm.generate("A", seed=2)
    assert lm.generate("A") != lm.generate("A")


@pytest.mark.parametrize(
    ("how", "kept"),
    [
        ({"top_k": 2}, [1, 3]),
        ({"top_p": 0.85}, [1, 2, 3]),
        ({"top_p": 0}, [1]),
        ({"min_p": 0.5}, [1, 3]),
    ],
)
def test_filters_keep_the_right_tokens(how, kept):
    logits = torch.tensor([[0.05, 0.5, 0.15, 0.3]]).log()
    assert filtered(logits, Sampling(temperature=1, **how))[0].nonzero()[:, 0].tolist() == kept


def test_draws_follow_the_tempered_probabilities():
    logits = torch.tensor([[0, 1, 2, 0.0]]).log().expand(1000, -1)
    tokens = choose(logits, Sampling(temperature=0.5), [n / 1000 for n in range(1000)])
    counts = collections.Counter(tokens)
    assert counts.keys() == {1, 2} and abs(counts[1] - 200) <= 1


def fed(text, **how):
    tokenizer = BytePairs.named("bytes")
    row = Continuation("", 0, tokenizer, Sampling(**how), "fp32")
    for token in [*text.encode(), tokenizer.end, *b"after"]:
        if not row.done:
            row.add(token)
    return row


def test_streaming_never_splits_a_character():
    assert fed("مرحبا 🙂").pieces == list("مرحبا 🙂")


def test_stop_strings_span_tokens_and_never_show():
    assert fed("one EN two END three", stop=("END", "zzz")).text == "one EN two "
    assert fed("ends in EN", stop=("END",)).text == "ends in EN"


def test_end_of_text_ends_unless_ignored():
    assert fed("a").ids == [97]
    assert fed("a", ignore_end=True).text == "a<|endoftext|>after"


def test_a_stream_equals_the_whole_text_on_a_foreign_prompt(lm):
    assert "".join(lm.stream("مرحبا 🙂", seed=0)) == lm.generate("مرحبا 🙂", seed=0) != ""


@pytest.mark.parametrize(
    "how", [{"temperature": -1}, {"top_p": 2}, {"tokens": 1.5}, {"topk": 3}, {"stop": ""}]
)
def test_impossible_requests_are_refused(lm, how):
    with pytest.raises(HeedError):
        lm.generate("a", **how)


def test_int8_stays_within_a_percent(run, book, cli):
    exact, small = (
        json.loads(cli("eval", run, book, "--json", *more).out) for more in ([], ["--int8"])
    )
    assert 0 < abs(small["bits_per_byte"] / exact["bits_per_byte"] - 1) < 0.01


@pytest.mark.parametrize("width", [24, 40, 48, 100])
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_int8_takes_any_width(width, rows):
    weight, x = torch.randn(10, width), torch.randn(rows, 1, width)
    torch.testing.assert_close(PackedLinear(weight, torch.int8)(x), x @ weight.T, atol=0.4, rtol=0)


@pytest.mark.parametrize("shape", [(1, 1), (3, 1), (2, 7)])
def test_a_large_matrix_gives_the_same_product_and_keeps_its_gradient(shape):
    weight, x = torch.randn(700, 200), torch.randn(*shape, 200, requires_grad=True)
    layer = PackedLinear(weight, torch.float32)
    with torch.no_grad():
        torch.testing.assert_close(layer(x), x @ weight.T, atol=1e-4, rtol=0)
    layer(x).sum().backward()
    torch.testing.assert_close(x.grad, weight.sum(0).expand_as(x), atol=1e-3, rtol=0)


def test_the_compiled_step_verifies_and_is_kept_on_disk(capsys):
    for said in (["compiling the decoding step"], []):
        lm = random_lm({"compile": True, "int8": True}, layers=1, width=32, **VARIANTS["window"])
        for tokens in (2, 40):
            *_, row = lm.continuations(["ab"], Sampling(tokens=tokens, verify=True, **GREEDY))
            assert row.comparison.difference < 0.05
        assert [line.split(",")[0] for line in capsys.readouterr().err.splitlines()] == said


def test_large_matrices_compile_for_one_text_and_for_several(capsys):
    lm = random_lm({"compile": True, "precision": "bf16"}, layers=1, width=32, feed_forward=4200)
    for samples in (1, 3):
        rows = list(lm.continuations(["ab"], Sampling(6, samples=samples, verify=True, seed=0)))
        assert all(row.comparison.difference < 0.1 for row in rows)
    assert "failed" not in capsys.readouterr().err


def test_without_a_compiler_everything_still_works(monkeypatch, capsys):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert random_lm({"compile": True}).generate("a", tokens=3, **GREEDY)
    assert "no compiler" in capsys.readouterr().err
