"""Small Hugging Face model folders, shaped like those on the Hub."""

import functools
import itertools
import json
import threading
from contextlib import contextmanager
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import torch
import transformers
from tokenizers import (
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

import heed
from data.sources import demo_text
from export import QWEN2_PATTERN
from tests.support import ARABIC, TINY

TEXTS = [
    "The class's name isn't bound; we'LL see.",
    f" {ARABIC} كَتَبَ الدَّرْسَ ١٢٣",
    "天下大势，分久必合。",
    "1234567 +  3.14\n\n1. x\r\n\ty  ",
    "🙂👍🏽 👨‍👩‍👧 ❤️ é",
]
CODE = "def f(x):\n    if x >= 1024:\n\t\treturn  x**2   # 12 of 3456\n\n\n        007"
TEMPLATE = "{{ bos_token }}{% for m in messages %}<|user|>{{ m.content }}<|end|>{% endfor %}"
SHAPE = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "head_dim": 16}
SHAPE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 64}
SHAPE |= {"vocab_size": 448, "eos_token_id": 2, "initializer_range": 0.3, "rope_theta": 500.0}


@functools.cache
def sentencepiece():
    """As Llama 2's: <unk>, <s>, </s> and <|end|> are 0 to 3, and a normalizer marks spaces."""
    specials = ["<unk>", "<s>", "</s>", "<|end|>", "<|user|>"]
    spelled = [f"<0x{byte:02X}>" for byte in range(256)]
    tokenizer = Tokenizer(models.BPE(byte_fallback=True, unk_token="<unk>"))
    marks = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence(marks)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    trainer = trainers.BpeTrainer(
        vocab_size=400, special_tokens=specials + spelled, show_progress=False
    )
    tokenizer.train_from_iterator(demo_text()[:5000].split(), trainer)
    definition = json.loads(tokenizer.to_str())
    return definition | {"added_tokens": definition["added_tokens"][: len(specials)]}


def byte_level(*steps):
    """Its merges span digits and runs of blanks, so that each step changes the tokens."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = BYTES_ONLY
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<|user|>", "<|end|>", "<|endoftext|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([*TEXTS, *[CODE] * 3], trainer)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    return json.loads(tokenizer.to_str())


def split_by(pattern):
    return byte_level(pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES_ONLY)


BYTES_ONLY = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
GPT2_SPLIT = pre_tokenizers.ByteLevel(add_prefix_space=False)
DIGITS = pre_tokenizers.Digits(individual_digits=True)
# The class that each kind names in its config, and its tokenizer.json.
TOKENIZERS = {
    "gpt-2": ("GPT2Tokenizer", lambda: byte_level(GPT2_SPLIT)),
    "smollm": ("GPT2Tokenizer", lambda: byte_level(DIGITS, GPT2_SPLIT)),
    "qwen": ("Qwen2Tokenizer", lambda: split_by(QWEN2_PATTERN) | {"normalizer": {"type": "NFC"}}),
    "llama 3": (
        "PreTrainedTokenizerFast",
        lambda: split_by(QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|")),
    ),
    "llama 2": ("LlamaTokenizer", sentencepiece),
    "no start token": ("LlamaTokenizer", lambda: sentencepiece() | {"post_processor": None}),
}


@contextmanager
def hub_serving(folder):
    """A stand-in for the Hub on this machine, where every model has the folder's files."""

    class Files(SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(folder / path.split("/")[-1])

        def end_headers(self):
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("ETag", self.path.split("/")[-1].encode().hex())
            self.send_header("X-Error-Code", "EntryNotFound")  # read only after a 404
            super().end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def foreign(folder, family="LlamaConfig", tokenizer=None, **settings):
    config = getattr(transformers, family)(**SHAPE | settings)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        if "norm" in name:
            torch.nn.init.normal_(weight, 1, 0.2)
    model.save_pretrained(folder)
    edit(folder / "tokenizer.json", **tokenizer or sentencepiece())
    edit(folder / "tokenizer_config.json", tokenizer_class="PreTrainedTokenizerFast")
    return folder


def names_run(folder, tied):
    """A `--lines` run on bytes, whose context holds just one name."""
    parts = itertools.product(["ka", "mi", "so", "lu"], "bdfglmnprstv", ["ana", "iri", "olo"])
    (folder / "names.txt").write_text("\n".join(map("".join, parts)), "utf-8")
    settings = TINY | {"steps": 60, "model.context": 12, "model.tied": tied, "tokenizer": "bytes"}
    del settings["vocab"]
    heed.train(folder / "names.txt", out=folder / "run", lines=True, **settings)
    return folder / "run"


def edit(path, *removed, **changes):
    content = json.loads(path.read_bytes()) if path.exists() else {}
    kept = {name: value for name, value in content.items() if name not in removed}
    path.write_bytes(json.dumps(kept | changes).encode())
