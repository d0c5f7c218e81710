import collections
import io
import json
import re
import subprocess
import sys

import pytest
import torch

import sample
from configs import Sampling
from heed import HeedError
from sampling.continuation import Continuation, choose_tokens, filtered
from sampling.prompts import Prompt
from tests.support import ROOT, VARIANTS, random_lm

GREEDY = {"temperature": 0, "ignore_end": True}


def test_greedy_tokens_follow_the_recomputed_logits():
    lm = random_lm()
    ids = lm.encode("The class")
    for _ in range(20):
        ids.append(int(lm.logits(ids)[-1].argmax()))
    for temperature in (0, 1e-30):
        assert lm.extend(ids[:9], tokens=20, temperature=temperature, ignore_end=True) == ids[9:]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("context", [2, 12])
def test_generation_goes_on_past_the_context_cached_or_not(variant, context):
    lm = random_lm(context=context, layers=2, **VARIANTS[variant])
    options = {"tokens": 40, "seed": 1, "ignore_end": True}
    ids = lm.extend([1, 2], **options, verify=True)
    assert len(ids) == 40 and lm.comparison.steps and lm.comparison.difference < 1e-4
    assert lm.extend([1, 2], **options, no_cache=True) == ids


def test_a_full_context_restarts_from_its_last_half():
    lm = random_lm()
    first, second = lm.extend([7] * 32, tokens=2, **GREEDY)
    assert second == lm.logits([7] * 15 + [first])[-1].argmax()


def test_a_short_text_needs_no_memory_for_a_long_context():
    lm = random_lm(context=2**40)
    assert lm.generate(["a", "bc"], tokens=9, **GREEDY) == random_lm().generate(
        ["a", "bc"], tokens=9, **GREEDY
    )


@pytest.mark.parametrize("length", [0, 63, 64, 65, 500])
def test_prompts_of_any_length_generate(length, capsys):
    assert random_lm(context=64).generate("a" * length, tokens=5, verify=True, **GREEDY)
    assert ("is cut" in capsys.readouterr().err) == (length > 64)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("options", [GREEDY, {"seed": 3}])
def test_each_text_of_a_batch_equals_its_solo_run(variant, options):
    lm = random_lm(context=20, layers=2, **VARIANTS[variant])
    prompts = ["a", "seven..", "thirteen.....", "a"]
    alone = [lm.generate(prompt, tokens=25, **options) for prompt in prompts]
    assert lm.generate(prompts, tokens=25, **options) == alone


def test_samples_differ_over_several_batches():
    texts = random_lm().generate("abc", tokens=10, samples=70, seed=0, ignore_end=True)
    assert len(set(texts)) == 70


def test_python_is_told_once_that_the_cache_was_verified(capsys):
    lm = random_lm()
    requests = [
        lambda **options: lm.generate("a", samples=70, **options),  # two batches
        lambda **options: list(lm.stream("a", **options)),
        lambda **options: lm.extend([1], **options),
    ]
    for request in requests:
        request(tokens=3, **GREEDY)
        assert not capsys.readouterr().err
        request(tokens=3, verify=True, **GREEDY)
        assert re.fullmatch(r"cache verified: .* cached steps: \d+\n", capsys.readouterr().err)


def test_samples_that_share_a_prefill_verify():
    assert len(random_lm().generate("abc", tokens=4, samples=3, seed=0, verify=True)) == 3


@pytest.mark.slow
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


@pytest.mark.slow
def test_draws_follow_the_tempered_probabilities():
    prompter = random_lm().prompter
    options = Sampling(temperature=0.5, seed=0)
    texts = [Continuation(Prompt(None, [1]), n, prompter, options) for n in range(1000)]
    choose_tokens(torch.tensor([[0, 1, 2, 0.0]] * 1000).log(), texts)
    counts = collections.Counter(text.ids[0] for text in texts)
    assert counts.keys() == {1, 2} and abs(counts[1] - 200) < 40


@pytest.mark.slow
@pytest.mark.parametrize("penalty", [0.7, 1.3])
def test_the_repetition_penalty_gives_the_ids_of_transformers(penalty):
    from transformers import RepetitionPenaltyLogitsProcessor

    lm = random_lm(context=64)
    penalised = RepetitionPenaltyLogitsProcessor(penalty)
    ids = [5, 6, 5]
    for _ in range(50):
        ids.append(int(penalised(torch.tensor([ids]), lm.logits(ids)[-1:]).argmax()))
    assert lm.extend(ids[:3], tokens=50, repetition_penalty=penalty, **GREEDY) == ids[3:]
    assert lm.extend(ids[:3], tokens=50, **GREEDY) != ids[3:]


def fed(text, **options):
    """The pieces that come of these bytes, end of text, and more bytes."""
    prompter = random_lm().prompter
    row = Continuation(Prompt("", []), 0, prompter, Sampling(**options))
    tokens = [*text.encode(), prompter.tokenizer.end, *b"after", *[0] * 200]
    row.loop = map(row.add, tokens)
    return list(row.read())


def test_streaming_never_splits_a_character():
    assert fed("مرحبا 🙂") == list("مرحبا 🙂")


def test_stop_strings_span_tokens_and_never_show():
    assert "".join(fed("one EN two END three", stop=("END", "zzz"))) == "one EN two "
    assert "".join(fed("ends in EN", stop=("END",))) == "ends in EN"


def test_end_of_text_ends_unless_ignored():
    assert fed("a") == ["a"]
    assert "".join(fed("a", ignore_end=True, tokens=7)) == "a<|endoftext|>after"


def test_a_text_ends_on_a_whole_character_when_its_tokens_run_out():
    assert fed("a🙂", tokens=4) == ["a"]


@pytest.mark.slow
def test_a_stream_equals_the_whole_text_on_a_foreign_prompt(lm):
    assert "".join(lm.stream("مرحبا 🙂", seed=0)) == lm.generate("مرحبا 🙂", seed=0) != ""


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"temperature": -1}, {"top_p": 2}, {"tokens": 1.5}, {"topk": 3}, {"stop": ""}]
)
def test_impossible_requests_are_refused(lm, options):
    with pytest.raises(HeedError):
        lm.generate("a", **options)


@pytest.mark.slow
@pytest.mark.parametrize("ids", ["The cat", [], [[1, 2]], [-1], [10**6]])
def test_what_is_not_the_ids_of_one_text_is_refused(lm, ids):
    for call in (lm.logits, lm.extend):
        with pytest.raises(HeedError, match="token ids"):
            call(ids)


@pytest.mark.slow
def test_ids_are_no_prompt(lm):
    for call in (lm.generate, lm.attention):
        with pytest.raises(HeedError, match="a prompt is a str"):
            call([1, 2])


@pytest.mark.slow
def test_int8_stays_within_a_percent(run, book, cli):
    exact, small = (
        json.loads(cli("eval", run, book, "--json", *more).out) for more in ([], ["--int8"])
    )
    assert 0 < abs(small["bits_per_byte"] / exact["bits_per_byte"] - 1) < 0.01


@pytest.mark.slow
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


@pytest.mark.slow
def test_an_unfinished_stream_ends_quietly(run):
    code = f"import heed; s = heed.load({str(run)!r}).stream('The', ignore_end=True); next(s)"
    result = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("loading", [{}, {"precision": "fp16"}, {"int8": True}])
def test_the_plain_step_verifies(variant, loading, device):
    lm = random_lm({"device": device} | loading, layers=2, context=16, **VARIANTS[variant])
    lm.generate(["a", "longer"], tokens=16, seed=0, verify=True, ignore_end=True)
    assert lm.comparison.steps > 20


@pytest.mark.slow
@pytest.mark.parametrize("prompt", ["Some words", "Some words " * 40])
@pytest.mark.parametrize("tokens", [0, 1, 5])
def test_a_verdict_rests_on_cached_steps(prompt, tokens, run, cli, monkeypatch):
    flags = "sample", run, prompt, "--tokens", tokens, "--seed", 0
    verified = cli(*flags, "--verify")
    assert re.search(r"cache verified: .* cached steps: [1-9]", verified.err)
    assert verified.out == cli(*flags).out
    step = sample.step
    monkeypatch.setattr(sample, "step", lambda *inputs: step(*inputs) + 1)
    with pytest.raises(HeedError, match="disagree"):
        cli(*flags, "--verify")


@pytest.mark.slow
def test_a_file_is_one_prompt_or_one_a_line(run, cli, tmp_path):
    (file := tmp_path / "prompt.txt").write_bytes("One\n\nمرحبا\n".encode())

    def prompts(flag):
        lines = cli("sample", run, flag, file, "--tokens", 3, "--json").out.splitlines()
        return [json.loads(line)["prompt"] for line in lines]

    assert prompts("--file") == ["One\n\nمرحبا\n"]
    assert prompts("--prompts") == ["One", "مرحبا"]


@pytest.mark.slow
def test_interactive_answers_each_line(run, cli, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("one\ntwo\n"))
    assert cli("sample", run, "--interactive", "--tokens", 0).out == "one\ntwo\n"


@pytest.mark.slow
def test_escape_codes_are_shown_and_not_obeyed(run, cli):
    assert cli("sample", run, "\x1b[2J", "--tokens", 0).out == "\\x1b[2J\n"
    assert "\x9b" not in cli("sample", run, "\x9b", "--tokens", 0, "--json").out
