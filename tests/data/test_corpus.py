import json
import os
import sys

import numpy as np
import pytest
import tiktoken

import data.corpus
import data.text
from configs.settings import Settings
from data.batches import Windows
from data.corpus import find_splits, prepare
from data.demo import demo_text
from data.tokenizer import BytePairs, read_tokenizer
from heed import HeedError
from tests.support import ARABIC


@pytest.fixture
def prepared(tmp_path):
    def call(text, tokenizer=300, name="text.txt", **how):
        (tmp_path / name).write_bytes(text.encode())
        settings = Settings(sources=(str(tmp_path / name),), data_dir=str(tmp_path / "data"), **how)
        return prepare(settings, find_splits(settings), lambda *_: tokenizer)

    return call


@pytest.fixture
def val(tmp_path):
    (tmp_path / "val.txt").write_bytes(b"held out")
    return str(tmp_path / "val.txt")


@pytest.mark.parametrize(
    "text", [demo_text()[:30_000], f"{ARABIC}\n\n\u2029" * 200, "你好，世界。\n" * 900], ids="eaz"
)
def test_chunked_tokens_are_those_of_the_whole_text(prepared, val, text, monkeypatch):
    monkeypatch.setattr(data.text, "CHUNK", 500)
    corpus = prepared(text, val=val)
    assert corpus.train.tolist() == [corpus.tokenizer.end, *corpus.tokenizer.encode(text)]
    assert corpus.counts.tolist() == np.bincount(corpus.train).tolist()


@pytest.mark.parametrize(
    "text", [" " * 1_200_000 + "x", "你" * 100_000], ids=["blanks", "no spaces"]
)
def test_text_with_no_place_to_cut_survives(prepared, val, text):
    corpus = prepared(text, 258, val=val)
    assert corpus.tokenizer.decode(corpus.train[1:]) == text


def test_the_held_out_part_is_spread_and_never_trained_on(prepared):
    corpus = prepared(" ".join(map(str, range(30_000))))
    train, held = (corpus.tokenizer.decode(part[1:]).split() for part in (corpus.train, corpus.val))
    assert sorted(map(int, train + held)) == list(range(30_000))
    assert len({int(number) * 4 // 30_000 for number in held}) == 4
    assert corpus.val_bytes == pytest.approx(corpus.size / 10, rel=0.02)


def test_the_vocabulary_comes_from_all_of_the_training_text_and_none_of_the_rest(
    prepared, tmp_path, monkeypatch
):
    monkeypatch.setattr(data.text, "VOCABULARY_SAMPLE", 100_000)
    (tmp_path / "val.txt").write_bytes(b" quiz" * 90_000)
    corpus = prepared(" first" * 90_000 + " last" * 90_000, val=str(tmp_path / "val.txt"))
    assert [len(corpus.tokenizer.encode(word)) for word in (" first", " last", " quiz")] == [
        1,
        1,
        5,
    ]


def test_documents_are_separated_and_the_literal_stays_text(prepared, val):
    for texts in (["one", "two", "three"], ["one", "a <|endoftext|> b", "three"]):
        corpus = prepared("\n".join(map(json.dumps, texts)), name="a.jsonl", val=val)
        tokenizer = corpus.tokenizer
        assert corpus.train.tolist() == [
            t for text in texts for t in (tokenizer.end, *tokenizer.encode(text))
        ]
        assert corpus.counts[tokenizer.end] == 3


def test_tokens_are_reused_only_for_the_same_text_tokenizer_and_split(prepared, val, monkeypatch):
    text = demo_text()[:5000]
    first = prepared(text).folder
    others = [prepared(text.replace("e", "E", 1)), prepared(text, 301), prepared(text, val=val)]
    assert (
        len({first, *(other.folder for other in others), prepared(text, max_bytes=4000).folder})
        == 5
    )
    monkeypatch.setattr(data.corpus, "write_tokens", None)
    assert prepared("\ufeff" + text.replace("\n", "\r\n"), name="other.txt").folder == first
    assert sys.platform == "win32" or os.stat(first).st_mode & 0o077 == 0


def test_an_interrupted_or_cut_preparation_is_not_taken_for_a_whole_one(prepared, monkeypatch):
    def interrupted(*_):
        yield np.array([1, 2, 3]), 3
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(data.corpus, "tokenise", interrupted)
        prepared("some words " * 500)
    corpus = prepared("some words " * 500)
    whole, path = corpus.train.tolist(), corpus.folder / "train.bin"
    del corpus
    path.write_bytes(path.read_bytes()[:100])
    assert len(whole) > 500 and prepared("some words " * 500).train.tolist() == whole


def test_max_bytes_ends_at_a_whole_character(prepared, val):
    corpus = prepared("ب" * 100, val=val, max_bytes=51)
    assert corpus.tokenizer.decode(corpus.train[1:]) == "ب" * 25


def test_a_copy_of_the_training_text_is_no_validation(prepared, val):
    with pytest.raises(HeedError, match="training text itself"):
        prepared("held out", val=val)


def test_large_ids_do_not_wrap_and_a_tokenizer_survives_its_file(prepared, val):
    tokenizer = BytePairs(
        {bytes([byte]): byte for byte in range(256)} | {b"ab": 70_000}, end=70_001
    )
    corpus = prepared("abab", tokenizer, val=val)
    assert corpus.train.tolist() == [70_001, 70_000, 70_000]
    assert read_tokenizer(corpus.folder / "vocabulary.json").encode("abc") == [70_000, 99]


def test_merges_span_vowel_marks():
    assert len(BytePairs.trained(["كَتَبَ " * 50], 300).encode(" كَتَبَ")) == 1


def test_a_named_encoding_is_used_or_its_download_fails_with_a_remedy(monkeypatch):
    def offline(name):
        raise ConnectionError("no route")

    known = BytePairs.trained(["hello there " * 9], 270)
    monkeypatch.setattr(tiktoken, "get_encoding", lambda name: known.encoding)
    assert BytePairs.named("gpt2").digest == known.digest
    monkeypatch.setattr(tiktoken, "get_encoding", offline)
    with pytest.raises(HeedError, match="--tokenizer bpe"):
        BytePairs.named("gpt2")


def test_the_demo_text_repeats_no_paragraph():
    paragraphs = demo_text().split("\n\n")
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_a_pass_takes_each_window_once_however_it_is_batched():
    windows = Windows(np.arange(1000), 10, seed=0)
    first, second = windows.take(0, 98), windows.take(98, 98)
    assert len(set(first[:, 1:].flat)) == 980 and (np.diff(first) == 1).all()
    assert not np.array_equal(first, second)
    again = Windows(np.arange(1000), 10, seed=0).take(95, 6)
    assert np.array_equal(again, np.concatenate([first[95:], second[:3]]))
