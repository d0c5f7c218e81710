"""Read back with gguf's reader; the checks against llama.cpp itself run where it is installed."""

import json
import shutil
import subprocess
import unicodedata

import gguf
import numpy as np
import pytest
import torch
from tiktoken_ext.openai_public import r50k_pat_str
from torch.testing import assert_close

from benchmarks.decoding import write_gguf_as
from checkpoints.load import Checkpoint, open_model
from data.sources import demo_text
from data.tokenizer import BytePairs, Imported, read_tokenizer
from export import convert, export, their_weights
from heed import HeedError
from model.config import ModelConfig
from model.gpt import GPT
from sampling.verify import randomise
from tests.checkpoints.folders import (
    DIGITS,
    GPT2_SPLIT,
    TEMPLATE,
    TEXTS,
    byte_level,
    edit,
    foreign,
    names_run,
)
from tests.support import ROOT

pytestmark = pytest.mark.slow  # transformers takes seconds to import

SHAPES = {
    "llama": {"qk_norm": False, "kv_heads": 2, "rope_base": 500.0},
    "llama, tied, wide heads": {"qk_norm": False, "tied": True, "key_dim": 24},
    "qwen3": {"qk_norm": True, "kv_heads": 1, "key_dim": 32, "norm_eps": 0.01},
}


@pytest.fixture(scope="module")
def tokenizer():
    return BytePairs.trained([demo_text()[:5000], *TEXTS * 9], 600)


def written(path, tokenizer, **shape):
    model = randomise(GPT(ModelConfig(**{"vocab": tokenizer.size + 3, "context": 256} | shape)))
    export(Checkpoint(model, tokenizer), path)
    return model


def fields(path):
    return {name: field.contents() for name, field in gguf.GGUFReader(path).fields.items()}


def llama_cpp(program, path, prompt, *options):
    if not shutil.which(program):
        pytest.skip(f"needs {program} on the PATH")
    command = [program, "-m", path, "-p", prompt, "--no-escape", *map(str, options)]
    return subprocess.run(command, input=b"", capture_output=True, check=True, timeout=60).stdout


def completion(path, prompt, tokens):
    """The ids of the prompt and of its greedy continuation, from the state that llama.cpp saves.

    It prints from another thread, and on a busy machine it may exit before all is printed.
    """
    state = path.with_suffix(".state")
    options = ["-no-cnv", "--temp", 0, "-t", 1, "--prompt-cache", state, "--prompt-cache-all"]
    llama_cpp("llama-completion", path, prompt, *options, "-n", tokens + 1)  # the last is not saved
    _magic, _version, count = np.fromfile(state, np.int32, 3)
    return np.fromfile(state, np.int32, count, offset=12).tolist()


def instruct(folder, tokenizer):
    """An imported model with a start token, two end tokens and a chat template."""
    start, steps = tokenizer.end, [{"Sequence": {"id": "A", "type_id": 0}}]
    processor = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<|endoftext|>", "type_id": 0}}, *steps],
        "pair": steps,
        "special_tokens": {
            "<|endoftext|>": {"id": "<|endoftext|>", "ids": [start], "tokens": [""]}
        },
    }
    definition = json.loads(convert(tokenizer).inner.to_str()) | {"post_processor": processor}
    foreign(folder, tokenizer=definition, vocab_size=640, eos_token_id=[start + 1, start + 2])
    config = {"additional_special_tokens": ["<|a|>", "<|b|>"], "chat_template": TEMPLATE}
    edit(folder / "tokenizer_config.json", **config)
    return open_model(str(folder))


@pytest.mark.parametrize("shape", SHAPES)
def test_the_file_holds_the_model_under_llama_cpps_names(shape, tokenizer, tmp_path):
    model = written(path := tmp_path / "model.gguf", tokenizer, **SHAPES[shape])
    config, layout, stored = model.config, shape.split(",")[0], fields(path)
    assert stored["general.architecture"] == layout
    assert stored[f"{layout}.attention.head_count_kv"] == config.kv_heads
    assert stored[f"{layout}.attention.key_length"] == config.key_dim
    assert stored[f"{layout}.rope.freq_base"] == config.rope_base
    assert stored["tokenizer.ggml.pre"] == "qwen35"
    assert stored["tokenizer.ggml.add_bos_token"] is False
    assert stored["tokenizer.ggml.eos_token_id"] == tokenizer.end
    assert len(set(stored["tokenizer.ggml.tokens"])) == config.vocab
    tensors = {x.name: torch.tensor(x.data) for x in gguf.GGUFReader(path).tensors}
    weights = their_weights(model)
    assert len(tensors) == len(weights) and ("output.weight" in tensors) != config.tied
    key = weights["model.layers.1.self_attn.k_proj.weight"]
    second_row = config.key_dim // 2 if layout == "llama" else 1
    assert torch.equal(tensors["blk.1.attn_k.weight"][1], key[second_row].half())


def test_an_instruct_model_keeps_its_template_and_its_special_tokens(tokenizer, tmp_path):
    export(instruct(tmp_path / "in", tokenizer), tmp_path / "a.gguf")
    stored = fields(tmp_path / "a.gguf")
    ids = [stored[f"tokenizer.ggml.{name}_token_id"] for name in ("bos", "eos", "eot")]
    assert ids == [tokenizer.end, tokenizer.end + 1, tokenizer.end + 2]
    assert {stored["tokenizer.ggml.token_type"][token] for token in ids} == {gguf.TokenType.CONTROL}
    assert stored["tokenizer.ggml.add_bos_token"] and stored["tokenizer.chat_template"] == TEMPLATE


def test_a_vocabulary_that_llama_cpp_would_split_differently_is_refused(tokenizer, tmp_path):
    unreachable = BytePairs(BytePairs.named("bytes").ranks | {b"word": 256})
    lowered = json.loads(convert(tokenizer).inner.to_str()) | {"normalizer": {"type": "Lowercase"}}
    refused = {
        "split pattern": read_tokenizer(ROOT / "tests/format-1/run/vocabulary.json"),
        "not byte-level": open_model(str(foreign(tmp_path / "llama"))).tokenizer,
        "normalizer": Imported(json.dumps(lowered), tokenizer.end),
        "word": unreachable,
    }
    for reason, vocabulary in refused.items():
        with pytest.raises(HeedError, match=reason):
            written(tmp_path / "model.gguf", vocabulary)
    assert not list(tmp_path.glob("model*"))


@pytest.mark.parametrize("kind", ["F32", "BF16", "Q8_0"])
def test_the_benchmarks_number_formats_hold_the_same_weights(kind, tmp_path):
    model = randomise(GPT(ModelConfig(vocab=257)))
    write_gguf_as(tmp_path / "model.gguf", model, kind)
    table = gguf.GGUFReader(tmp_path / "model.gguf").tensors[0]
    assert (table.name, table.tensor_type.name) == ("token_embd.weight", kind)
    values = torch.tensor(gguf.dequantize(table.data, table.tensor_type))
    assert_close(values, model.embedding.weight.detach(), atol=0.03, rtol=0)


@pytest.mark.parametrize("shape", SHAPES)
def test_llama_cpp_writes_the_same_text(shape, tokenizer, tmp_path):
    model = written(tmp_path / "model.gguf", tokenizer, **SHAPES[shape], vocab=tokenizer.size)
    ids = tokenizer.encode(TEXTS[0])
    for _ in range(8):
        ids.append(int(model(torch.tensor([ids]))[0, -1].argmax()))
    assert completion(tmp_path / "model.gguf", TEXTS[0], 8) == ids


@pytest.mark.parametrize("tied", [True, False])
def test_a_list_is_continued_as_heed_sample_continues_it(tied, tmp_path, cli):
    run = names_run(tmp_path, tied)
    cli("export", run, tmp_path / "names.gguf")
    assert fields(tmp_path / "names.gguf")["tokenizer.ggml.add_bos_token"]
    expected = cli("sample", run, "ka", "--temperature", 0).out.strip()
    _start, *item = completion(tmp_path / "names.gguf", "ka", 8)
    assert bytes(item).decode() == expected != "ka"


@pytest.mark.parametrize("kind", ["qwen35", "bytes", "gpt-2", "qwen2", "llama-bpe", "smollm"])
def test_llama_cpp_gives_the_same_ids(kind, tokenizer, tmp_path):
    qwen2 = tokenizer.pattern.replace(r"[\p{L}\p{M}]", r"\p{L}").replace(r"\p{M}", "")
    patterns = {"qwen35": tokenizer.pattern, "gpt-2": r50k_pat_str, "qwen2": qwen2}
    patterns["llama-bpe"] = qwen2.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
    if kind == "smollm":
        folder = foreign(tmp_path / "in", tokenizer=byte_level(DIGITS, GPT2_SPLIT))
        edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
        ours = open_model(str(folder)).tokenizer
    elif kind == "bytes":
        ours = BytePairs.named(kind)
    else:
        ours = BytePairs(tokenizer.ranks, patterns[kind])
    written(path := tmp_path / "model.gguf", ours)
    assert fields(path)["tokenizer.ggml.pre"] == kind.replace("bytes", "qwen35")
    text = "".join([*TEXTS, demo_text()[:20_000], "a<|endoftext|>"])
    text = unicodedata.normalize("NFC", text)
    for special, options in ((True, []), (False, ["--no-parse-special"])):
        ids = json.loads(llama_cpp("llama-tokenize", path, text, "--ids", *options))
        assert ids == ours.encode_prompt(text, special)
