import json
import shutil
import subprocess
import sys
import unicodedata

import nbclient
import nbformat
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from torch.testing import assert_close

import heed
from checkpoints.load import Checkpoint, open_model
from data.sources import demo_text
from data.tokenizer import BytePairs, read_tokenizer
from export import export
from heed import HeedError
from model.gpt import GPT, FeedForward
from tests.checkpoints.folders import (
    CODE,
    GPT2_SPLIT,
    TEMPLATE,
    TEXTS,
    TOKENIZERS,
    byte_level,
    edit,
    foreign,
    hub_serving,
    names_run,
)
from tests.support import ARABIC, ROOT, TINY, finish, logged, start

pytestmark = pytest.mark.slow  # transformers takes seconds to import

TEXT = f"The class's 1234567 names,\n\n  {ARABIC} <|endoftext|> 🙂"
CHAT = [{"role": "user", "content": "The name"}]
their_tokenizer = transformers.AutoTokenizer.from_pretrained


@pytest.fixture(scope="module")
def exported(run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    heed.dispatch(["export", str(run), str(folder)])
    return folder


@pytest.fixture
def llama(tmp_path):
    return foreign(tmp_path / "llama")


def theirs(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def assert_same_logits(folder, original=None):
    ids = torch.arange(40)[None] * 7
    assert_close(
        open_model(str(original or folder)).model(ids),
        theirs(folder)(ids).logits,
        atol=2e-4,
        rtol=0,
    )


def change_weights(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: x.clone() for name, x in change(safetensors.torch.load_file(path)).items()}
    path.unlink()
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def test_transformers_gets_the_same_ids_logits_and_attention(run, lm, exported):
    tokenizer = their_tokenizer(exported)
    for text in (
        TEXT,
        *TEXTS,
        unicodedata.normalize("NFD", "Tiếng Việt أهلا"),
        demo_text()[-20_000:],
    ):
        assert tokenizer(text).input_ids == lm.encode(text)
        assert tokenizer.decode(lm.encode(text)) == unicodedata.normalize("NFC", text)
    assert_same_logits(exported, run)
    text = "The class defines a name, and the name is bound."
    result = theirs(exported)(torch.tensor([lm.encode(text)]), output_attentions=True)
    assert_close(lm.attention(text).weights, torch.cat(result.attentions), atol=1e-5, rtol=0)


def test_an_export_continues_a_padded_batch(exported):
    tokenizer, model = their_tokenizer(exported), theirs(exported)

    def continued(*prompts):
        batch = tokenizer(list(prompts), padding=True, return_tensors="pt")
        return model.generate(**batch, max_new_tokens=5)[0, -5:].tolist()

    assert continued("The", "The class defines a name") == continued("The")


def test_an_export_comes_back_as_the_same_model(lm, exported, book):
    back = heed.load(exported, device="cpu")
    assert back.encode(TEXT) == lm.encode(TEXT)
    assert back.generate(TEXT, seed=0) == lm.generate(TEXT, seed=0)
    assert back.evaluate(book) == lm.evaluate(book)


@pytest.mark.parametrize("release", ["format-1", "format-2"])
def test_an_earlier_vocabulary_is_exported_without_normalising(release, tmp_path):
    tokenizer = read_tokenizer(ROOT / "tests" / release / "run/vocabulary.json")
    export(Checkpoint(GPT(heed.ModelConfig(vocab=tokenizer.size)), tokenizer), tmp_path)
    text = unicodedata.normalize("NFD", TEXT)
    assert their_tokenizer(tmp_path)(text).input_ids == tokenizer.encode(text)


@pytest.mark.parametrize("tied", [True, False])
def test_a_list_is_continued_as_heed_sample_continues_it(tied, tmp_path, cli):
    run = names_run(tmp_path, tied)
    cli("export", run, tmp_path / "out")
    tokenizer, model = their_tokenizer(tmp_path / "out"), theirs(tmp_path / "out")
    for prompt in ("ka", ""):
        ids = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=9)[0]
        expected = cli("sample", run, prompt, "--temperature", 0).out.strip()
        assert tokenizer.decode(ids, skip_special_tokens=True).strip() == expected != prompt


@pytest.mark.parametrize("family", ["LlamaConfig", "Qwen3Config"])
@pytest.mark.parametrize("tied", [True, False])
def test_both_layouts_import_and_export(family, tied, tmp_path, cli):
    folder = foreign(tmp_path / "in", family, tie_word_embeddings=tied)
    assert_same_logits(folder)
    sampled = cli("sample", folder, "--json", "--temperature", 9, "--ignore-end", "--verify")
    assert max(json.loads(sampled.out)["ids"]) < 400  # never a row beyond the tokenizer
    cli("export", folder, tmp_path / "out")
    assert_same_logits(tmp_path / "out", folder)


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: weights,  # a head of its own, whatever the config says
        lambda weights: weights | {"lm_head.weight": weights["model.embed_tokens.weight"]},
    ],
)
def test_a_tied_config_takes_the_weights_that_transformers_takes(change, llama):
    edit(llama / "config.json", tie_word_embeddings=True)
    change_weights(llama, change)
    assert_same_logits(llama)


@pytest.mark.parametrize(
    "change",
    [
        {"rope_parameters": None, "rope_theta": 77},
        {"rope_parameters": {"full_attention": {"rope_theta": 9}}},
    ],
)
def test_settings_mean_what_they_mean_to_transformers(change, llama):
    edit(llama / "config.json", **change)
    assert_same_logits(llama)


def test_shards_of_bf16_are_read_into_fp32(llama):
    model = theirs(llama).bfloat16()
    (llama / "model.safetensors").unlink()
    model.save_pretrained(llama, max_shard_size="50KB")
    assert_close(open_model(str(llama)).model.head.weight, model.lm_head.weight.float())


def test_weights_in_fp32_are_not_rounded_to_the_type_that_the_config_names(llama):
    stored = safetensors.torch.load_file(llama / "model.safetensors")["lm_head.weight"]
    edit(llama / "config.json", dtype="bfloat16")
    assert torch.equal(open_model(str(llama)).model.head.weight, stored)


@pytest.mark.parametrize("name", ["q_proj.bias", "q_norm.weight"])
def test_a_weight_that_nothing_would_use_is_refused(name, llama):
    extra = {f"model.layers.0.self_attn.{name}": torch.ones(16)}
    change_weights(llama, lambda weights: weights | extra)
    with pytest.raises(HeedError, match=name):
        open_model(str(llama))


def test_the_rope_table_of_an_old_checkpoint_is_no_weight(llama):
    table = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(8)}
    change_weights(llama, lambda weights: weights | table)
    assert_same_logits(llama)


def test_a_download_shows_its_progress_in_a_notebook(llama, tmp_path, monkeypatch):
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    load = "import heed; lm = heed.load('hf:some/llama', device='cpu')"
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(load) for _ in range(2)])
    with hub_serving(llama) as address:
        monkeypatch.setenv("HF_ENDPOINT", address)
        nbclient.execute(notebook, cwd=ROOT, timeout=120)
    first, again = ("".join(output.text for output in cell.outputs) for cell in notebook.cells)
    assert "model.safetensors: 100%" in first and "Warning" not in first
    assert not again


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("config", {"model_type": "gpt2"}, "gpt2"),
        ("config", {"rope_scaling": {"type": "linear", "factor": 2}}, "linear"),
        ("config", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0}}, "yarn"),
        ("config", {"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary"),
        ("config", {"sliding_window": 8}, "sliding_window"),
        ("config", {"attention_bias": True}, "attention_bias"),
        ("config", {"is_causal": False}, "is_causal"),
        ("config", {"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ("config", {"num_hidden_layers": 3}, "model.layers.2"),
        ("config", {"num_hidden_layers": 1}, "model.layers.1"),
        ("config", {"num_attention_heads": 8}, "q_proj"),
        ("config", {"hidden_size": "wide"}, "hidden_size"),
        ("generation_config", {"eos_token_id": 9999}, "eos_token_id"),
        ("adapter_config", {"peft_type": "LORA"}, "adapter"),
        ("tokenizer", {"model": 3}, "cannot import"),
    ],
)
def test_what_cannot_be_computed_is_refused_by_name(file, change, named, llama):
    edit(llama / f"{file}.json", **change)
    with pytest.raises(HeedError, match=named):
        open_model(str(llama))


def test_a_vocabulary_larger_than_the_embedding_is_refused(tmp_path):
    with pytest.raises(HeedError, match="vocab_size of 300"):
        open_model(str(foreign(tmp_path, vocab_size=300)))


def test_a_padding_token_with_no_embedding_is_left_out(tmp_path):
    edit(foreign(tmp_path, vocab_size=400) / "tokenizer_config.json", pad_token="<pad>")
    assert open_model(str(tmp_path)).tokenizer.size == 400


def test_pickled_weights_are_not_read(llama):
    torch.save(theirs(llama).state_dict(), llama / "pytorch_model.bin")
    (llama / "model.safetensors").unlink()
    with pytest.raises(HeedError, match="model.safetensors"):
        open_model(str(llama))


def test_a_models_own_code_is_not_run(llama):
    (llama / "own.py").write_text("raise SystemExit('it ran')", "utf-8")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(llama / "config.json", auto_map=classes)
    edit(llama / "tokenizer_config.json", auto_map={"AutoTokenizer": ["own.Tokenizer", None]})
    assert open_model(str(llama)).model.config.layers == 2
    edit(llama / "config.json", model_type="own")
    with pytest.raises(HeedError, match="custom code"):
        open_model(str(llama))


def test_importing_is_quiet_and_the_fine_tuned_run_needs_no_transformers(llama, book, tmp_path):
    assert finish(start("export", llama, tmp_path / "out")).stderr == f"wrote {tmp_path / 'out'}\n"
    heed.train(book, init=llama, out=tmp_path / "run", steps=1, batch=2, device="cpu")
    program = "import heed, sys; heed.load(sys.argv[1]).generate(tokens=2); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program, tmp_path / "run"], cwd=ROOT)
    assert b"transformers" not in modules.split()


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_tokenizer_json_is_used_as_it_is_and_exported_so(kind, tmp_path, cli):
    name, definition = TOKENIZERS[kind]
    folder = foreign(tmp_path / "in", tokenizer=definition())
    edit(folder / "tokenizer_config.json", tokenizer_class=name, legacy=True, add_bos_token=True)
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    ours = open_model(str(folder)).tokenizer
    cli("export", folder, tmp_path / "out")
    exported = their_tokenizer(tmp_path / "out")
    for text in [*TEXTS, CODE, "a<|user|>b <|end|> c</s>d<|endoftext|>"]:
        ids = reference.encode(text).ids
        assert ours.encode_prompt(text, special=True) == exported(text).input_ids == ids
        assert ours.decode(ids) == reference.decode(ids, skip_special_tokens=False)


def test_a_special_token_that_only_the_config_names_is_added(llama):
    edit(llama / "tokenizer_config.json", additional_special_tokens=["<new>"])
    assert open_model(str(llama)).tokenizer.encode("<new>", special=True)[-1] == 400


def test_without_tokenizer_json_the_class_says_how_text_is_split(tmp_path):
    folder = foreign(tmp_path, tokenizer=byte_level(GPT2_SPLIT))
    reference = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    reference.model.save(str(folder))  # vocab.json and merges.txt
    (folder / "tokenizer.json").unlink()
    edit(folder / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert open_model(str(folder)).tokenizer.encode(CODE) == reference.encode(CODE).ids


def test_generation_stops_at_every_end_token(llama):
    lm = heed.load(llama, device="cpu")
    ids = lm.extend([1], tokens=9, temperature=0)
    edit(llama / "generation_config.json", eos_token_id=[2, ids[-1]])
    stopped = heed.load(llama, device="cpu").extend([1], tokens=9, temperature=0)
    assert stopped == ids[: ids.index(ids[-1])]


def test_the_loss_of_a_document_is_that_of_transformers(llama, tmp_path):
    (tmp_path / "text.txt").write_bytes(TEXTS[0].encode())
    ids = their_tokenizer(llama)(TEXTS[0], return_tensors="pt").input_ids
    score = heed.load(llama, device="cpu").evaluate(tmp_path / "text.txt")
    assert score.loss == pytest.approx(theirs(llama)(ids, labels=ids).loss.item(), abs=1e-4)


def test_a_fine_tuned_instruct_model_is_exported_whole(llama, book, tmp_path, cli):
    names = {"bos_token": "<s>", "eos_token": "<|end|>", "pad_token": "<unk>"}
    edit(llama / "tokenizer_config.json", **names, chat_template=TEMPLATE)
    edit(llama / "generation_config.json", eos_token_id=[2, 3], do_sample=True, temperature=0.6)
    chat = their_tokenizer(llama).apply_chat_template(CHAT).input_ids
    heed.train(book, init=llama, out=tmp_path / "run", steps=1, batch=2, device="cpu")
    shutil.rmtree(llama)
    cli("export", tmp_path / "run", tmp_path / "out")
    tokenizer, generation = (
        their_tokenizer(tmp_path / "out"),
        theirs(tmp_path / "out").generation_config,
    )
    assert tokenizer.apply_chat_template(CHAT).input_ids == chat and chat[:2] == [1, 4]
    assert {name: getattr(tokenizer, name) for name in names} == names
    assert (generation.eos_token_id, generation.temperature) == ([2, 3], 0.6)


def test_of_several_chat_templates_the_default_is_kept(llama, tmp_path, cli):
    (llama / "additional_chat_templates").mkdir()
    (llama / "additional_chat_templates/tool_use.jinja").write_bytes(b"tools")
    (llama / "chat_template.jinja").write_bytes(TEMPLATE.encode())
    cli("export", llama, tmp_path / "out")
    assert their_tokenizer(tmp_path / "out").chat_template == TEMPLATE


@pytest.mark.parametrize("destination", ["out", "out.gguf"])
@pytest.mark.parametrize(
    ("name", "value"), [("attention", "linear"), ("positions", "none"), ("value_dim", 4)]
)
def test_a_variant_is_not_exported(name, value, destination, tmp_path):
    checkpoint = Checkpoint(GPT(heed.ModelConfig(**{name: value})), BytePairs.named("bytes"))
    with pytest.raises(HeedError, match=f"{name}.*{value}"):
        export(checkpoint, tmp_path / destination)
    assert not list(tmp_path.iterdir())


def test_a_model_trained_by_edited_code_is_not_exported(book, tmp_path, cli, monkeypatch):
    monkeypatch.setattr(FeedForward, "forward", lambda m, x: m.down(m.gate(x).relu() * m.up(x)))
    heed.train(book, out=tmp_path / "run", **TINY)
    for _ in ("with the edit", "with the edit undone"):
        with pytest.raises(HeedError, match="edited"):
            cli("export", tmp_path / "run", tmp_path / "out")
        monkeypatch.undo()
    assert not (tmp_path / "out").exists()


class Forgetful(GPT):
    """Differs from GPT only late in a long context."""

    def forward(self, ids, *arguments, **options):
        logits = super().forward(ids, *arguments, **options)
        return logits * (torch.arange(ids.size(1)) < 300)[:, None]


class Larger(GPT):
    def __init__(self, config):
        super().__init__(config)
        self.gain = torch.nn.Parameter(torch.ones(1))

    def forward(self, *arguments, **options):
        return super().forward(*arguments, **options) * self.gain


@pytest.mark.parametrize("network", [Forgetful, Larger])
def test_a_network_that_computes_something_else_is_not_exported(network, tmp_path):
    model = network(heed.ModelConfig(vocab=257, context=512))
    with pytest.raises(HeedError, match="something else"):
        export(Checkpoint(model, BytePairs.named("bytes")), tmp_path / "out")


def test_export_overwrites_nothing(run, cli, tmp_path):
    (tmp_path / "old.gguf").touch()
    for destination in (run, tmp_path / "old.gguf"):
        with pytest.raises(HeedError, match="already holds"):
            cli("export", run, destination)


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
    with pytest.raises(HeedError, match='"width": 64'):
        heed.train(text, init=init, out=tmp_path / "wide", model={"width": 64})
