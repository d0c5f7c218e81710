import json

import pytest
import torch
import transformers
from torch.testing import assert_close

import heed
from configs.settings import Settings
from configs.stored import read_record
from data.demo import demo_text
from heed import HeedError
from model.gpt import FeedForward
from tests.support import ARABIC, TINY, logged

TEXT = f"The class's 1234567 names,\n\n  {ARABIC} <|endoftext|> 🙂"


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    heed.dispatch(["export", str(run), str(folder)])
    return folder


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def assert_same_model(lm, folder):
    ids = lm.encode("The class defines a name, and the name is bound.")
    result = theirs(folder)(torch.tensor([ids]), output_attentions=True)
    assert_close(lm.logits(ids), result.logits[0], atol=1e-4, rtol=0)
    assert_close(
        lm.attention(lm.decode(ids)).weights, torch.cat(result.attentions), atol=1e-5, rtol=0
    )


def test_transformers_gets_the_same_ids_logits_and_attention(lm, exported):
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    for text in (TEXT, demo_text()[-20_000:]):
        assert tokenizer(text).input_ids == lm.encode(text)
        assert tokenizer.decode(lm.encode(text)) == text
    assert_same_model(lm, exported)
    assert not (exported / "text.safetensors").exists()


def test_an_export_comes_back_as_the_same_model(lm, exported, book):
    back = heed.load(exported, device="cpu")
    assert back.encode(TEXT) == lm.encode(TEXT)
    assert back.generate(TEXT, seed=0) == lm.generate(TEXT, seed=0)
    assert back.evaluate(book) == lm.evaluate(book)


def foreign(family, folder, exported, **settings):
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
    shape |= {"vocab_size": 448, "eos_token_id": 399, "initializer_range": 0.3, "rope_theta": 500.0}
    model = transformers.AutoModelForCausalLM.from_config(
        getattr(transformers, family)(**shape | settings)
    )
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight, 1, 0.2)
    model.save_pretrained(folder, max_shard_size="50KB")
    (folder / "tokenizer.json").write_bytes((exported / "tokenizer.json").read_bytes())
    return folder


@pytest.mark.parametrize("family", ["LlamaConfig", "Qwen3Config"])
@pytest.mark.parametrize("tied", [True, False])
def test_both_layouts_import_and_export(family, tied, tmp_path, exported, cli):
    folder = foreign(family, tmp_path / "in", exported, tie_word_embeddings=tied)
    lm = heed.load(folder, device="cpu")
    assert_same_model(lm, folder)
    row = json.loads(
        cli("sample", folder, "--json", "--temperature", 9, "--ignore-end", "--verify").out
    )
    assert max(row["ids"]) < 400  # never one of the rows beyond the tokenizer
    cli("export", folder, tmp_path / "out")
    assert_same_model(lm, tmp_path / "out")


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "gpt2"}, "gpt2"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 8}}, "llama3"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "yarn"),
        ({"attention_bias": True}, "attention_bias"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(change, named, exported, tmp_path):
    config = json.loads((exported / "config.json").read_bytes())
    (tmp_path / "config.json").write_bytes(json.dumps(config | change).encode())
    with pytest.raises(HeedError, match=named):
        heed.load(tmp_path)


@pytest.mark.parametrize(
    ("name", "value"), [("attention", "linear"), ("positions", "none"), ("value_dim", 4)]
)
def test_a_variant_is_not_exported(name, value, book, tmp_path, cli):
    heed.train(book, out=tmp_path / "run", **TINY | {"steps": 1, f"model.{name}": value})
    with pytest.raises(HeedError, match=f"{name} {value}"):
        cli("export", tmp_path / "run", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_model_trained_on_edited_code_is_not_exported(book, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(FeedForward, "forward", lambda m, x: m.down(m.gate(x).relu() * m.up(x)))
    heed.train(book, out=tmp_path / "run", **TINY | {"steps": 1})
    with pytest.raises(HeedError, match="edited"):
        cli("export", tmp_path / "run", tmp_path / "out")


def test_export_overwrites_nothing(run, cli):
    with pytest.raises(HeedError, match="already holds"):
        cli("export", run, run)


@pytest.mark.parametrize("base", ["run", "exported"])
def test_fine_tuning_starts_from_the_weights_and_improves_on_them(base, request, tmp_path, lm):
    (text := tmp_path / "new.txt").write_bytes(demo_text()[-40_000:].encode())
    (held := tmp_path / "held.txt").write_bytes(demo_text()[-45_000:-40_000].encode())
    init = request.getfixturevalue(base)
    tuned = heed.train(
        text, val=held, init=init, out=tmp_path / "run", steps=20, device="cpu", precision="fp32"
    )
    scores = logged(tmp_path / "run", "bits_per_byte")
    assert scores[0] == pytest.approx(lm.evaluate(held).bits_per_byte) and scores[20] < scores[0]
    assert tuned.encode(TEXT) == lm.encode(TEXT)
    assert read_record(tmp_path / "run")["settings"]["lr"] < Settings.lr / 5
    with pytest.raises(HeedError, match="model.width 64"):
        heed.train(text, init=init, out=tmp_path / "wide", model={"width": 64})


def test_a_sentencepiece_tokenizer_keeps_its_start_token_and_its_bytes():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    from data.tokenizer import Imported

    names = ["<s>", "</s>", "▁", "a", "▁a", *(f"<0x{byte:02X}>" for byte in range(256))]
    inner = Tokenizer(
        models.BPE({n: i for i, n in enumerate(names)}, [("▁", "a")], byte_fallback=True)
    )
    inner.add_special_tokens(names[:2])
    inner.pre_tokenizer = pre_tokenizers.Metaspace()
    inner.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    )
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = Imported(inner.to_str(), 1)
    assert tokenizer.encode("a") == [4] and tokenizer.encode_prompt("a") == [0, 4]
    assert b"".join(map(tokenizer.token_bytes, tokenizer.encode("a ب</s>"))).decode() == " a ب</s>"
    assert 1 not in tokenizer.encode("</s>")
