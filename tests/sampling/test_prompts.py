import itertools
import json
import random

import pytest
import tokenizers
import torch

import heed
from checkpoints.load import Checkpoint
from configs import Loading, Sampling
from data.tokenizer import BytePairs, Imported
from heed import GPT, ModelConfig
from sample import Sampler
from sampling.console import longest_copied
from sampling.verify import randomise
from tests.support import TINY

SPACE = "\u2581"


def byte_pairs(*more):
    merged = [b" R", b" Ro", b"is", b"\xd9\x85", b"\xa8\xd8", b"\xa8\xd8\xa7", b"\n\n", *more]
    singles = [bytes([byte]) for byte in range(256)]
    return BytePairs({token: rank for rank, token in enumerate(singles + merged)})


def sentence_piece():
    merges = [(SPACE, "R"), (f"{SPACE}R", "o"), ("i", "s")]
    names = ["<s>", "</s>", "<t>", *(f"<0x{byte:02X}>" for byte in range(256)), SPACE, *"Rois<"]
    vocabulary = {name: rank for rank, name in enumerate(names + ["".join(m) for m in merges])}
    inner = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_fallback=True))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    inner.add_special_tokens(names[:3])
    return Imported(inner.to_str(), 1, {"generation": {"eos_token_id": [1, 2]}})


def fond_of(tokenizer, *spellings):
    """A model that likes these tokens best, the first most, whatever it reads."""
    tokens = {tokenizer.token_bytes(token): token for token in range(tokenizer.size)}
    bias = torch.zeros(tokenizer.size)
    for rank, spelling in enumerate(spellings):
        bias[tokens[spelling]] = 100 - 30 * rank

    class Fond(GPT):
        def forward(self, *inputs, **keywords):
            return super().forward(*inputs, **keywords) + bias

    model = randomise(Fond(ModelConfig(vocab=tokenizer.size, layers=1)))
    return Sampler(Checkpoint(model, tokenizer), Loading(device="cpu"))


@pytest.mark.parametrize("tokenizer", [byte_pairs, sentence_piece])
@pytest.mark.parametrize("options", [{"verify": True}, {"cache": False}, {"top_k": 1}])
def test_the_last_token_of_a_prompt_may_grow(tokenizer, options):
    lm = fond_of(tokenizer(), b"!", b" Ro", b"is")
    texts = lm.generate(["is ", "is R", "is Ro", " R", "is"], tokens=2, seed=0, **options)
    assert texts == ["Ro!", "o!", "!!", "o!", "!!"]


def test_several_tokens_go_back_only_if_the_model_finds_that_likelier():
    tokenizer = byte_pairs(b"is Rome")
    for prompt in ("It is R", "is R"):
        assert fond_of(tokenizer, b"is Rome").generate(prompt, tokens=1) == "ome"
    assert fond_of(tokenizer, b"is", b" Ro", b"is Rome").generate("It is R", tokens=1) == "o"


def test_ids_begin_with_the_grown_token_and_stops_see_only_new_text():
    lm = fond_of(byte_pairs(), b"!", b" Ro", b"\n\n")
    row = next(lm.continuations(["is "], Sampling(tokens=2, stop=(" ",))))
    assert ("".join(row.read()), lm.decode(row.ids)) == ("Ro!", " Ro!")
    assert lm.generate("is\n", stop="\n") == "" and lm.generate("is\n", tokens=2) == "\n!"


def test_a_prompt_may_end_in_a_token_that_is_part_of_a_character():
    lm = fond_of(byte_pairs(), b"\xa8\xd8\xa7")
    assert list(lm.stream("مب", tokens=1)) == ["\u0627"]


@pytest.mark.parametrize("tokenizer", [byte_pairs, sentence_piece])
@pytest.mark.parametrize("prompt", ["", "مب"])
def test_even_random_weights_write_valid_utf8(tokenizer, prompt):
    lm = fond_of(tokenizer())
    texts = lm.generate(prompt, samples=60, tokens=20, temperature=2, seed=0)
    assert "\ufffd" not in "".join(texts)
    assert {len(character.encode()) for character in "".join(texts)} == {1, 2, 3, 4}


@pytest.mark.parametrize("start", [(b"\xed", b"\xa0"), (b"\xe0", b"\x80"), (b"\xf4", b"\x90")])
def test_no_surrogate_or_overlong_character_is_begun(start):
    text = fond_of(byte_pairs(), *start).generate("a", tokens=4, temperature=0)
    assert text.encode().startswith(start[0]) and "\ufffd" not in text


def test_a_text_cannot_end_inside_a_character():
    lm = fond_of(byte_pairs(b"is\xd9"), b"<|endoftext|>", b"is\xd9", b"\x85")
    assert lm.generate("is") == "م"


def test_an_id_that_the_tokenizer_lacks_is_never_sampled():
    tokenizer = byte_pairs()
    model = randomise(GPT(ModelConfig(vocab=10 * tokenizer.size, layers=1)))
    lm = Sampler(Checkpoint(model, tokenizer), Loading(device="cpu"))
    options = {"tokens": 30, "seed": 0, "ignore_end": True}
    row = next(lm.continuations(["a"], Sampling(**options)))
    assert list(row.read()) and max(row.ids + lm.extend([1], **options)) < tokenizer.size


def test_an_empty_prompt_gives_no_space_of_sentence_piece():
    assert fond_of(sentence_piece(), b" Ro").generate(tokens=2) == "Ro Ro"
    assert fond_of(byte_pairs(), b" Ro").generate(tokens=2) == " Ro Ro"


def test_the_cache_is_verified_even_if_the_first_token_ends_the_text():
    lm = fond_of(byte_pairs(), b"<|endoftext|>")
    assert lm.generate("a", verify=True) == "" and lm.comparison.steps == 1


def test_control_tokens_are_text_unless_asked_for_and_never_heal():
    lm = fond_of(sentence_piece(), b"<t>", b"!")
    assert lm.prompter.encode("is<t>", special=True).ids[-1] == 2
    assert 2 not in lm.prompter.encode("is<t>").ids
    assert lm.generate("is<", tokens=1, ignore_end=True) == "<t>"
    assert lm.generate("is<t>", special=True) == ""  # the second of its two ends


@pytest.mark.slow
def test_an_empty_prompt_opens_a_line_of_a_book(lm):
    assert lm.decode(lm.prompter.encode("").ids).endswith("\n")
    assert random_opening(sentence_piece()) == [0] and random_opening(byte_pairs()) == [263]


def random_opening(tokenizer):
    return fond_of(tokenizer).prompter.encode("").ids


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    folder = tmp_path_factory.mktemp("names")
    items = ["".join(item) for item in itertools.product("bdklmnrs", "aeiou", "lmnrst", "aeo")]
    (folder / "names.txt").write_text("\n".join(random.Random(0).sample(items, 500)))
    settings = TINY | {"steps": 60, "tokenizer": "bytes", "vocab": None, "model.context": 16}
    return heed.train(folder / "names.txt", out=folder / "run", lines=True, **settings)


@pytest.mark.slow
def test_a_lines_run_prints_an_item_a_line_and_says_which_are_new(names, cli):
    flags = "sample", names.run.folder, "--samples", 40, "--seed", 0
    items = cli(*flags).out.splitlines()
    assert len(items) == 40 and sum(len(item) == 4 for item in items) > 30
    trained = names.decode(names.run.corpus().train).split("<|endoftext|>")
    marks = ["copied" if item in trained else "new" for item in items]
    assert set(marks) == {"copied", "new"}
    assert cli(*flags, "--copied").out.splitlines() == list(map("{}\t{}".format, items, marks))
    rows = map(json.loads, cli(*flags, "--copied", "--json").out.splitlines())
    assert [row["new"] for row in rows] == [mark == "new" for mark in marks]
    assert names.prompter.encode("ba").ids[0] == names.tokenizer.end


@pytest.mark.slow
def test_the_repetition_penalty_lets_an_item_end(names):
    plain = names.generate("bale", samples=40, seed=0)
    penalised = names.generate("bale", samples=40, seed=0, repetition_penalty=5)
    assert penalised.count("") >= plain.count("") > 30


@pytest.mark.slow
def test_a_lines_run_is_scored_and_inspected_as_it_was_trained(names, tmp_path):
    held = names.decode(names.run.corpus().val).split("<|endoftext|>")
    (file := tmp_path / "held.txt").write_text("\n".join(sorted(held)))
    assert names.evaluate(file) == names.evaluate(file, lines=True)
    assert names.evaluate(file).loss < names.evaluate(file, lines=False).loss
    assert len(names.attention("bale").labels) == 5


@pytest.mark.slow
def test_with_no_text_end_of_text_is_inspected_as_one_token(names, cli, tmp_path):
    cli("inspect", names.run.folder, "--head", "0.0", "--out", out := tmp_path / "maps.json")
    assert json.loads(out.read_bytes())["labels"][:6:5] == ["<|endoftext|>"] * 2


@pytest.mark.parametrize("seed", range(5))
def test_the_longest_passage_is_found_in_whole_characters(seed):
    draw = random.Random(seed).choices
    text, *samples = ("".join(draw("abبت", k=size)) for size in (300, 0, 1, 20, 30))
    for sample in [*samples, "zz", f"z{text[100:180]}z", text[-9:]]:
        found = longest_copied(text.encode(), sample)
        spans = itertools.combinations(range(len(sample) + 1), 2)
        best = max((b - a for a, b in spans if sample[a:b] in text), default=0)
        assert len(found) == best and found in text and found in sample


@pytest.mark.slow
def test_copied_gives_a_passage_of_the_book_or_says_that_the_book_is_gone(
    run, book, cli, monkeypatch, tmp_path
):
    flags = "sample", run, "The", "--tokens", 60, "--seed", 0, "--copied"
    row = json.loads(cli(*flags, "--json").out)
    assert len(row["copied"]) > 5 and row["copied"] in row["text"]
    assert row["copied"] in book.read_text("utf-8") and repr(row["copied"]) in cli(*flags).out
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    out, err = cli(*flags, "--json")
    assert json.loads(out) == row | {"copied": None} and "--copied needs" in err
