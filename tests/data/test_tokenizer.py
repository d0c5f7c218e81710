import json
from unicodedata import normalize

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from data.tokenizer import END, BytePairs, Imported, read_tokenizer
from tests.support import ROOT

START, STOP, A = 0, 1, 4
CONFIGS = {"tokenizer": {}, "generation": {"eos_token_id": [STOP, 3]}}


def sentencepiece():
    names = ["<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {name: token for token, name in enumerate(names)}
    inner = Tokenizer(models.BPE(vocab, [("▁", "a")], byte_fallback=True))
    inner.add_special_tokens(names[:2])
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    inner.decoder = decoders.Sequence(steps)
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", START)])
    return inner.to_str()


def test_a_start_token_opens_every_prompt_and_document_once():
    tokenizer = Imported(sentencepiece(), STOP, CONFIGS)
    assert tokenizer.encode("a") == [A] and tokenizer.encode_prompt("a") == [START, A]
    assert tokenizer.encode_prompt("<s>a", special=True) == [START, A]
    assert tokenizer.encode_prompt("") == [tokenizer.opening] == [START]
    assert tokenizer.encode_documents(["a", "a"]).tolist() == [A, STOP, START, A]


def test_a_token_that_both_ends_and_starts_stands_once_between_documents():
    tokenizer = Imported(sentencepiece(), START, CONFIGS)
    assert tokenizer.encode_documents(["a", "a"]).tolist() == [A, START, A]


def test_sentencepiece_tokens_give_back_their_bytes():
    tokenizer = Imported(sentencepiece(), STOP, CONFIGS)
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("a ب</s>"))).decode() == " a ب</s>"


def test_a_special_name_is_text_unless_asked_for():
    pairs = [(Imported(sentencepiece(), STOP, CONFIGS), "</s>"), (BytePairs.named("bytes"), END)]
    for tokenizer, name in pairs:
        assert tokenizer.encode(name, special=True) == [tokenizer.end]
        assert not tokenizer.specials & set(tokenizer.encode(name))


def test_an_imported_vocabulary_is_stored_whole(tmp_path):
    (path := tmp_path / "vocabulary.json").write_bytes(
        Imported(sentencepiece(), STOP, CONFIGS).serialise()
    )
    tokenizer = read_tokenizer(path)
    assert tokenizer.ends == [STOP, 3] and tokenizer.opening == START


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_an_earlier_vocabulary_keeps_its_bytes_and_does_not_normalise(release):
    path = ROOT / "tests" / release / "run/vocabulary.json"
    tokenizer = read_tokenizer(path)
    assert tokenizer.serialise() == path.read_bytes()
    assert tokenizer.decode(tokenizer.encode("e\u0301")) == "e\u0301"


@pytest.mark.parametrize("word", ["Tiếng", "أهلا"], ids=["vietnamese", "arabic"])
def test_a_trained_vocabulary_gives_both_spellings_the_same_ids(word, tmp_path):
    path = tmp_path / "vocabulary.json"
    path.write_bytes(BytePairs.trained([normalize("NFC", word)] * 9, 300).serialise())
    tokenizer = read_tokenizer(path)
    [token] = tokenizer.encode(normalize("NFC", word))
    assert tokenizer.encode_prompt(normalize("NFD", word)) == [token]


def test_an_imported_vocabulary_without_configs_keeps_its_bytes_and_its_tokens(tmp_path):
    path = tmp_path / "vocabulary.json"
    path.write_bytes(json.dumps({"end": STOP, "tokenizers": sentencepiece()}).encode())
    tokenizer = read_tokenizer(path)
    assert tokenizer.serialise() == path.read_bytes()
    assert tokenizer.opening == STOP and tokenizer.encode_prompt("a") == [START, A]
    assert tokenizer.encode_documents(["a", "a"]).tolist() == [A, STOP, A]


def test_new_vocabularies_take_digits_one_at_a_time_and_marks_with_their_letters():
    tokenizer = BytePairs.trained(["123 كَتَبَ " * 50], 300)
    assert len(tokenizer.encode("123")) == 3 and len(tokenizer.encode(" كَتَبَ")) == 1


def test_an_imported_vocabulary_needs_no_latin_letter_and_may_hold_plain_tokens():
    inner = Tokenizer(models.BPE({"<s>": 0, "</s>": 1, "ب": 2}, []))
    inner.decoder = decoders.ByteLevel()
    inner.post_processor = processors.TemplateProcessing(
        "<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)]
    )
    tokenizer = Imported(inner.to_str(), 1)
    assert tokenizer.encode_prompt("ب") == [0, 2]
    assert tokenizer.token_bytes(2).decode() == tokenizer.decode([2]) == "ب"
