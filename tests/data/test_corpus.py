import json
import os
import random
import shutil
import sys
from types import SimpleNamespace
from unicodedata import normalize

import huggingface_hub
import numpy as np
import pytest
import tiktoken

import data.corpus
import data.tables
import data.text
from common.messages import HeedError
from configs import Reading, TextOptions
from data.corpus import files_digest, kept, read_tokens
from data.sources import demo_text
from data.tokenizer import BytePairs, read_tokenizer
from tests.support import ARABIC, ROOT

VAL = "held out"


@pytest.mark.parametrize(
    "text", [demo_text()[:30_000], f"{ARABIC}\n\n\u2029" * 200, "你好，世界。\n" * 900], ids="eaz"
)
def test_chunked_tokens_are_those_of_the_whole_text(prepare, text, monkeypatch):
    monkeypatch.setattr(data.text, "CHUNK", 500)
    corpus = prepare(text, 300, val=VAL)
    assert corpus.train.tolist() == [corpus.tokenizer.end, *corpus.tokenizer.encode(text)]
    assert corpus.counts.tolist() == np.bincount(corpus.train).tolist()


@pytest.mark.slow
@pytest.mark.parametrize(
    "text", [" " * 1_200_000 + "x", "你" * 100_000], ids=["blanks", "no spaces"]
)
def test_text_with_no_place_to_cut_survives(prepare, text):
    corpus = prepare(text, 258, val=VAL)
    assert corpus.tokenizer.decode(corpus.train[1:]) == text


def test_the_vocabulary_comes_from_all_of_the_training_text_and_none_of_the_rest(
    prepare, monkeypatch
):
    monkeypatch.setattr(data.text, "SAMPLE", 400_000)
    corpus = prepare(" first" * 90_000 + " last" * 90_000, 300, val=" quiz" * 90_000)
    sizes = [len(corpus.tokenizer.encode(word)) for word in (" first", " last", " quiz")]
    assert sizes == [1, 1, 5]


def test_documents_are_separated_and_the_literal_stays_text(prepare):
    for texts in (["one", "two", "three"], ["one", "a <|endoftext|> b", "three"]):
        corpus = prepare({"a.jsonl": "\n".join(map(json.dumps, texts))}, val=VAL)
        tokenizer = corpus.tokenizer
        assert corpus.train.tolist() == [
            t for text in texts for t in (tokenizer.end, *tokenizer.encode(text))
        ]
        assert corpus.counts[tokenizer.end] == 3


def test_tokens_are_reused_only_for_the_same_text_tokenizer_and_split(prepare, monkeypatch):
    text = demo_text()[:5000]
    first = prepare(text).folder
    others = [prepare(text.replace("e", "E", 1)), prepare(text, 301), prepare(text, val=VAL)]
    assert (
        len({first, *(other.folder for other in others), prepare(text, max_bytes=4000).folder}) == 5
    )
    monkeypatch.setattr(data.corpus, "write_tokens", None)
    assert prepare("\ufeff" + text.replace("\n", "\r\n")).folder == first
    assert sys.platform == "win32" or os.stat(first).st_mode & 0o077 == 0


def test_an_interrupted_or_cut_preparation_is_not_taken_for_a_whole_one(prepare, monkeypatch):
    def interrupted(*_):
        yield np.array([1, 2, 3])
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(data.corpus, "encode", interrupted)
        prepare("some words " * 500)
    corpus = prepare("some words " * 500)
    whole, path = corpus.train.tolist(), corpus.folder / "train.bin"
    del corpus
    path.write_bytes(path.read_bytes()[:100])
    assert len(whole) > 500 and prepare("some words " * 500).train.tolist() == whole


def test_max_bytes_ends_at_a_whole_character(prepare):
    corpus = prepare("ب" * 100, val=VAL, max_bytes=51)
    assert corpus.tokenizer.decode(corpus.train[1:]) == "ب" * 25


ACCENTS = "\n".join(demo_text()[:20_000].replace("e", "é").replace("a", "ậ").split("\n\n"))
FORMS = [normalize(form, ACCENTS) for form in ("NFC", "NFD")]


def test_both_unicode_forms_are_one_text_to_a_vocabulary_that_composes(prepare, saved):
    first, second = (prepare(text, 300) for text in FORMS)
    assert first.folder == second.folder and first.size == len(FORMS[0].encode())
    assert not prepare(FORMS[0], 300, val=FORMS[1]).origin.unseen
    folder = saved(dict(zip("ab", FORMS, strict=True)))
    (tokens, size), (same_tokens, same_size) = (
        read_tokens([str(folder / name)], Reading(), first.tokenizer) for name in "ab"
    )
    assert tokens.tolist() == same_tokens.tolist() and size == same_size


def test_a_vocabulary_that_does_not_compose_gets_the_text_as_it_is(prepare):
    assert prepare(FORMS[1], val=VAL).trained == FORMS[1]


def test_a_run_and_its_fine_tune_score_the_same_val_in_any_form(prepare):
    base = prepare(demo_text()[30_000:40_000], 300, val=FORMS[1])
    tuned = prepare(demo_text()[40_000:50_000], base.tokenizer, val=FORMS[1], earlier=[base])
    assert tuned.origin.unseen and tuned.origin.held_out == base.origin.held_out


def test_large_ids_do_not_wrap_and_a_tokenizer_survives_its_file(prepare):
    tokenizer = BytePairs(
        {bytes([byte]): byte for byte in range(256)} | {b"ab": 70_000}, end=70_001
    )
    corpus = prepare("abab", tokenizer, val=VAL)
    assert corpus.train.tolist() == [70_001, 70_000, 70_000]
    assert read_tokenizer(corpus.folder / "vocabulary.json").encode("abc") == [70_000, 99]


def offline(*arguments, **options):
    raise ConnectionError("no route")


def test_a_prepared_encoding_is_not_downloaded_again(prepare, monkeypatch):
    known = BytePairs.trained(["hello there " * 9], 270)
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: known.encoding)
    first = prepare(demo_text()[:5000], "gpt2")
    monkeypatch.setattr(tiktoken, "get_encoding", offline)
    assert prepare(demo_text()[:5000], "gpt2").folder == first.folder
    assert first.tokenizer.ranks == known.ranks
    with pytest.raises(HeedError, match='tokenizer="bpe"'):
        prepare("other text", "gpt2")


def test_a_data_set_is_read_again_only_when_the_hub_says_that_it_changed(prepare, monkeypatch):
    def hub(revision, rows):
        info = (lambda *_, **__: SimpleNamespace(sha=revision)) if revision else offline
        monkeypatch.setattr(huggingface_hub, "dataset_info", info)
        monkeypatch.setattr(data.tables, "hub_rows", (lambda *_: rows) if rows else offline)
        return prepare(None, sources=("hf:someone/stories",))

    rows = [[paragraph] for paragraph in demo_text()[:9000].split("\n\n")]
    first = hub("one", rows)
    assert hub("one", None).folder == hub(None, None).folder == first.folder
    second = hub("two", rows[5:])
    assert hub(None, None).folder == second.folder != first.folder


def test_scoring_reads_copies_too(saved):
    folder = saved({"a.txt": ARABIC * 50, "b.txt": ARABIC * 50})
    tokens, size = read_tokens([str(folder)], Reading(), BytePairs.named("bytes"))
    assert size == 100 * len(ARABIC.encode()) == len(tokens) - 2


def test_a_part_of_the_held_out_tokens_counts_only_its_text(prepare):
    corpus = prepare("\n".join(f"{n:04}" for n in range(2000)), lines=True)
    tokens, size = corpus.held_out(50)
    assert len(tokens) == 51 and size == 40


def test_the_demo_text_repeats_no_paragraph():
    paragraphs = demo_text().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_a_folder_of_an_earlier_version_needs_only_its_oldest_entries(tmp_path):
    (old,) = (ROOT / "tests/format-2/heed-tokens").iterdir()
    folder = shutil.copytree(old, tmp_path / "heed-tokens" / old.name)
    stored = json.loads((folder / "corpus.json").read_bytes())
    oldest = "text", "size", "train_tokens", "val_tokens", "val_bytes", "counts"
    (folder / "corpus.json").write_text(json.dumps({key: stored[key] for key in oldest}), "utf-8")
    corpus = kept(str(tmp_path), old.name)
    assert len(corpus.train) == stored["train_tokens"] and corpus.opening is None
    assert kept(str(tmp_path), "gone") is kept(str(tmp_path), "") is None


def test_the_vocabulary_is_sized_by_the_bytes_and_the_common_characters(prepare):
    common = [chr(0x4E00 + n) for n in range(500)]
    text = "".join(random.Random(0).choices(common, k=20_000)) + "rare"
    asked = set()
    for _ in ("read", "remembered"):
        corpus = prepare(text, lambda *facts: asked.add(facts) or 300)
    assert asked == {(len(text.encode()), 500)} and corpus.tokenizer.size == 300


def test_a_tokenizer_finds_the_tokens_that_it_was_trained_for(prepare):
    first = prepare(demo_text()[:5000], 300)
    again = prepare(demo_text()[:5000], first.tokenizer)
    assert (again.folder, again.origin) == (first.folder, first.origin)


def test_a_corpus_of_lines_knows_its_items(prepare):
    corpus = prepare("\n".join(f"{n:04}" for n in range(2000)), lines=True)
    assert (corpus.opening, corpus.item_tokens) == (corpus.tokenizer.end, 5)


def test_the_digest_of_the_files_changes_only_with_what_is_read(prepare, saved, capsys):
    folder = saved({"a.txt": demo_text()[:5000]})
    options = TextOptions(sources=(str(folder),))
    first = prepare(None, sources=options.sources).origin.files
    saved({".hidden": "x", "run/config.yaml": "heed_format: 3"})
    assert files_digest(options) == first and not capsys.readouterr().err
    saved({"b.txt": "more"})
    assert files_digest(options) != first
    shutil.rmtree(folder)
    with pytest.raises(HeedError, match="no such file"):
        files_digest(options)
