import collections
import json
import subprocess
import sys

import pytest
import torch

import sample
from common.machine import Hardware
from configs.settings import Sampling
from data.tokenizer import BytePairs
from heed import HeedError
from sampling.filters import choose, filtered
from sampling.text import Continuation, Prompt
from sampling.verify import Comparison
from tests.support import ROOT, VARIANTS, random_lm

GREEDY = {"temperature": 0, "ignore_end": True}


def test_greedy_text_follows_the_recomputed_logits():
    lm = random_lm()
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
    lm, options = random_lm(**VARIANTS[variant]), {"tokens": 200, "seed": 1, "ignore_end": True}
    *_, (row, _) = lm.continuations(["abc"], Sampling(**options, verify=True))
    assert len(row.ids) == 200 and 0 < row.comparison.difference < 1e-4
    assert lm.generate("abc", **options, no_cache=True) == row.text


def test_a_full_context_restarts_from_its_last_half():
    lm = random_lm()
    *_, (row, _) = lm.continuations(["x" * 32], Sampling(tokens=2, **GREEDY))
    assert row.ids[1] == lm.logits(lm.encode("x" * 15) + row.ids[:1])[-1].argmax()


@pytest.mark.parametrize("length", [0, 63, 64, 65, 500])
def test_prompts_of_any_length_generate(length, capsys):
    assert random_lm(context=64).generate("a" * length, tokens=3, verify=True, **GREEDY)
    assert ("is cut" in capsys.readouterr().err) == (length > 64)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("options", [GREEDY, {"seed": 3}])
def test_each_text_of_a_batch_equals_its_solo_run(variant, options):
    lm, prompts = (
        random_lm(context=40, **VARIANTS[variant]),
        ["a", "seven..", "thirty-three" * 2 + "123456789"],
    )
    assert lm.generate(prompts, tokens=60, **options) == [
        lm.generate(p, tokens=60, **options) for p in prompts
    ]


def test_samples_differ_and_share_one_prefill(monkeypatch):
    calls, prefill = [], sample.prefill
    monkeypatch.setattr(sample, "prefill", lambda *a: calls.append(1) or prefill(*a))
    texts = random_lm().generate("abc", tokens=10, samples=4, seed=0, verify=True, ignore_end=True)
    assert len(set(texts)) == 4 and len(calls) == 1


def test_the_seed_fixes_the_text(lm):
    assert lm.generate("A", seed=1) == lm.generate("A", seed=1) != lm.generate("A", seed=2)
    assert lm.generate("A") != lm.generate("A")


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_k": 2}, [1, 3]),
        ({"top_p": 0.85}, [1, 2, 3]),
        ({"top_p": 0}, [1]),
        ({"min_p": 0.5}, [1, 3]),
    ],
)
def test_filters_keep_the_right_tokens(options, kept):
    logits = torch.tensor([[0.05, 0.5, 0.15, 0.3]]).log()
    assert filtered(logits, Sampling(temperature=1, **options))[0].nonzero()[:, 0].tolist() == kept


def test_draws_follow_the_tempered_probabilities():
    logits = torch.tensor([[0, 1, 2, 0.0]]).log().expand(1000, -1)
    tokens = choose(logits, Sampling(temperature=0.5), [n / 1000 for n in range(1000)])
    counts = collections.Counter(tokens)
    assert counts.keys() == {1, 2} and abs(counts[1] - 200) <= 1


def fed(text, **options):
    tokenizer = BytePairs.named("bytes")
    row = Continuation(Prompt("", []), 0, tokenizer, Sampling(**options), Comparison())
    tokens = [*text.encode(), tokenizer.end, *b"after"]
    row.pieces = [piece for token in tokens if not row.done and (piece := row.add(token))]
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
    "options", [{"temperature": -1}, {"top_p": 2}, {"tokens": 1.5}, {"topk": 3}, {"stop": ""}]
)
def test_impossible_requests_are_refused(lm, options):
    with pytest.raises(HeedError):
        lm.generate("a", **options)


@pytest.mark.parametrize("ids", ["The cat", [], [[1, 2]], [-1], [10**6]])
def test_what_is_not_the_ids_of_one_text_is_refused(lm, ids):
    for call in (lm.logits, lm.extend):
        with pytest.raises(HeedError, match="token ids"):
            call(ids)


def test_ids_are_no_prompt(lm):
    for call in (lm.generate, lm.attention):
        with pytest.raises(HeedError, match="a prompt is a str"):
            call([1, 2])


def test_int8_stays_within_a_percent(run, book, cli):
    exact, small = (
        json.loads(cli("eval", run, book, "--json", *more).out) for more in ([], ["--int8"])
    )
    assert 0 < abs(small["bits_per_byte"] / exact["bits_per_byte"] - 1) < 0.01


def test_extend_goes_on_from_exactly_the_given_ids(lm):
    ids = lm.encode("The cla")
    assert lm.extend(ids, tokens=1, **GREEDY) == [lm.logits(ids)[-1].argmax()]
    assert lm.extend(ids, tokens=0) == []


def test_a_stream_leaves_its_caller_free_between_pieces():
    lm = random_lm()
    streams = [lm.stream(prompt, tokens=20, **GREEDY) for prompt in "ab"]
    first = [next(stream) for stream in streams]
    assert torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    texts = [piece + "".join(stream) for piece, stream in zip(first, streams, strict=True)]
    assert texts == lm.generate(["a", "b"], tokens=20, **GREEDY)


def test_an_unfinished_stream_ends_quietly(run):
    code = f"import heed; s = heed.load({str(run)!r}).stream('The', ignore_end=True); next(s)"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("loading", [{}, {"precision": "fp16"}, {"int8": True}])
def test_the_plain_step_verifies_and_keeps_one_shape(variant, loading, device, monkeypatch):
    lm, shapes, step = (
        random_lm({"device": device} | loading, **VARIANTS[variant]),
        set(),
        sample.step,
    )

    def watched(model, cache, *inputs):
        shapes.add(tuple(x.shape for x in (*cache.tensors, *inputs)))
        return step(model, cache, *inputs)

    monkeypatch.setattr(lm.accelerator, "plain", watched)
    lm.generate(["a", "longer"], tokens=40, seed=0, verify=True, ignore_end=True)
    assert len(shapes) == 1


@pytest.mark.parametrize("options", [{"verify": True}, {"cache": False}])
def test_decoding_keeps_attention_from_cudnn(options, device):
    lm, allowed = random_lm({"device": device}), set()
    lm.model.register_forward_hook(lambda *_: allowed.add(torch.backends.cuda.cudnn_sdp_enabled()))
    lm.generate("a", tokens=3, **GREEDY, **options)
    assert allowed == {False} and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize(
    ("bf16", "wanted", "chosen"),
    [
        (False, "bf16", "fp16"),
        (False, "auto", "fp32"),
        (True, "auto", "bf16"),
        (True, "fp32", "fp32"),
    ],
)
def test_a_card_runs_in_a_precision_that_it_has(bf16, wanted, chosen, monkeypatch, capsys):
    monkeypatch.setattr(sample, "pick_device", lambda *_, **__: torch.device("cuda"))
    monkeypatch.setattr(sample, "describe", lambda _: Hardware("cuda", "card", bf16=bf16))
    monkeypatch.setattr(torch.nn.Module, "to", lambda self, _: self)
    assert random_lm({"precision": wanted}).precision == chosen
    assert ("has no bf16" in capsys.readouterr().err) == (wanted == "bf16")


def test_verify_on_the_command_line_fails_on_a_wrong_step(run, cli, monkeypatch):
    assert "cache verified" in cli("sample", run, "The", "--verify", "--tokens", 5).err
    step = sample.step
    monkeypatch.setattr(sample, "step", lambda *inputs: step(*inputs) + 1)
    with pytest.raises(HeedError, match="disagree"):
        cli("sample", run, "The", "--verify", "--tokens", 5, "--ignore-end")


def test_escape_codes_are_shown_and_not_obeyed(run, cli):
    assert cli("sample", run, "\x1b[2J", "--tokens", 0).out == "\\x1b[2J\n"
    assert "\x9b" not in cli("sample", run, "\x9b", "--tokens", 0, "--json").out
