"""`heed export`: refused unless transformers and llama.cpp would compute what Heed computes."""

import copy
import json
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import safetensors.torch
import torch
from tiktoken_ext.openai_public import r50k_pat_str
from tokenizers import Regex, pre_tokenizers, processors

from checkpoints.huggingface import SETTINGS, STACKED, their_names, using_transformers
from checkpoints.load import Checkpoint, open_model, weights
from common.files import replacing, write
from common.messages import HeedError, notice
from data.tokenizer import END, PATTERN, SPELLING, Imported
from model.gpt import GPT
from sampling.verify import randomise

# An edit may show only late in the context, so the check takes as many tokens as is quick.
FEWEST_TOKENS = 256
MOST_WORK = 2**32  # tokens times parameters

# GGUF is the single file that llama.cpp, Ollama and LM Studio run. These are its names for ours.
SIZES = {
    "layers": "block_count",
    "width": "embedding_length",
    "heads": "attention.head_count",
    "kv_heads": "attention.head_count_kv",
    "key_dim": "attention.key_length",
    "value_dim": "attention.value_length",
    "feed_forward": "feed_forward_length",
    "context": "context_length",
    "vocab": "vocab_size",
}
QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# The patterns that llama.cpp can split text by, and its names for them.
SPLITS = {
    PATTERN: "qwen35",
    QWEN2_PATTERN: "qwen2",
    QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"): "llama-bpe",
    r50k_pat_str: "gpt-2",
}
# llama.cpp does not normalise. Most text is in NFC already, so that normalizer is let through.
NORMALIZERS = (None, {"type": "NFC"}, {"type": "Sequence", "normalizers": []})
# Without a template, chat programs would wrap the prompt in a format that the model has never seen.
PLAIN_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def main(run: str, destination: str, step: str = "best") -> None:
    path = Path(destination).expanduser()
    if path.is_file() or any(path.glob("*")):
        raise HeedError(f"{path} already holds something; export under a new name")
    export(open_model(run, step), path)
    notice(f"wrote {path}")


def export(checkpoint: Checkpoint, path: Path) -> None:
    model = checkpoint.model
    config = model.config
    if (config.attention, config.positions, config.value_dim) != ("full", "rope", config.key_dim):
        raise HeedError(
            f"cannot export --model.attention {config.attention} --model.positions "
            f"{config.positions} --model.value_dim {config.value_dim}: "
            f"the Llama and Qwen3 layouts need full, rope and {config.key_dim}"
        )
    # Random weights too: an edit can hide behind weights that training has left near zero.
    if not (checkpoint.unchanged and matches(model) and matches(randomise(copy.deepcopy(model)))):
        raise HeedError(
            f"cannot export {checkpoint.name}: it was trained or opened with edited code, "
            "and the Llama and Qwen3 layouts would compute something else"
        )
    tokenizer = their_tokenizer(checkpoint)
    if path.suffix.lower() == ".gguf":
        write_gguf(path, model, tokenizer)
    else:
        write_folder(path, model, tokenizer)


def their_weights(model: GPT) -> dict:
    """Views of the model's weights, under their names."""
    theirs: dict = {}
    for name, weight in weights(model).items():
        rows = model.get_submodule("blocks.0.attention").sizes if STACKED in name else len(weight)
        theirs.update(zip(their_names(name), weight.detach().split(rows), strict=True))
    return theirs


def their_config(model: GPT) -> dict:
    family = "Qwen3" if model.config.qk_norm else "Llama"
    settings = {theirs: getattr(model.config, ours) for ours, theirs in SETTINGS.items()}
    return settings | {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower()}


@torch.no_grad()
def matches(model: GPT) -> bool:
    """Whether transformers computes the same logits from the exported config and weights."""
    with using_transformers("export") as transformers:
        config = transformers.AutoConfig.for_model(**their_config(model))
        network = getattr(transformers, config.architectures[0])
        reference = network.from_pretrained(None, config=config, state_dict=their_weights(model))
    affordable = max(FEWEST_TOKENS, MOST_WORK // reference.num_parameters())
    ids = torch.arange(model.config.context)[None, :affordable] % model.config.vocab
    expected = reference(ids).logits
    return (model(ids) - expected).abs().max() <= 1e-4 * expected.abs().max()


def their_tokenizer(checkpoint: Checkpoint) -> Imported:
    tokenizer = checkpoint.tokenizer
    if not isinstance(tokenizer, Imported):
        tokenizer = convert(tokenizer)
    if tokenizer.prefix or not checkpoint.lines:
        return tokenizer
    # In training, end of text came before every item, so it must come before every prompt.
    inner = copy.copy(tokenizer.inner)
    name = inner.id_to_token(tokenizer.end)
    inner.post_processor = processors.TemplateProcessing(
        [name, "$A"], special_tokens=[(name, tokenizer.end)]
    )
    return Imported(inner.to_str(), tokenizer.end, tokenizer.configs)


def convert(ours: Any) -> Imported:
    """One of our BytePairs in Hugging Face's terms. Qwen's tokenizer has the same steps."""
    from transformers import Qwen2Tokenizer
    from transformers.tokenization_utils_base import generate_merges

    vocab = {token.decode("latin-1").translate(SPELLING): n for token, n in ours.ranks.items()}
    inner = Qwen2Tokenizer(vocab | {END: ours.end}, generate_merges(vocab)).backend_tokenizer
    inner.model.ignore_merges = True  # like tiktoken, take a word whole if it is a token
    if not ours.nfc:
        inner.normalizer = None
    # Their regular expressions read the possessive {1,3}+ as a repeat of {1,3}.
    pattern = Regex(ours.pattern.replace("{1,3}+", "{1,3}"))
    inner.pre_tokenizer[0] = pre_tokenizers.Split(pattern, "isolated")
    # In training, the name of end of text was plain text.
    configs = {
        "tokenizer": {"split_special_tokens": True},
        "generation": {"eos_token_id": ours.ends},
    }
    return Imported(inner.to_str(), ours.end, configs)


def write_folder(folder: Path, model: GPT, tokenizer: Imported) -> None:
    """Not by `save_pretrained`, whose configs transformers 4 would misread."""
    ids = {"bos_token_id": tokenizer.encode_prompt("")[0], "eos_token_id": tokenizer.ends}
    end = tokenizer.inner.id_to_token(tokenizer.end)
    defaults = {"eos_token": end, "pad_token": end, "padding_side": "left"}
    fixed = {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the one that takes the file as it is
        "model_max_length": model.config.context,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    files = {
        "tokenizer_config": defaults | tokenizer.configs.get("tokenizer", {}) | fixed,
        "generation_config": ids | tokenizer.configs.get("generation", {}),
        "config": ids | their_config(model),
    }
    folder.mkdir(parents=True, exist_ok=True)
    tensors = safetensors.torch.save(their_weights(model), {"format": "pt"})
    write(folder / "model.safetensors", tensors)
    write(folder / "tokenizer.json", tokenizer.inner.to_str().encode())
    for name, content in files.items():
        write(folder / f"{name}.json", json.dumps(content, indent=1).encode())


def write_gguf(path: Path, model: GPT, tokenizer: Imported) -> None:
    config = model.config
    layout = "qwen3" if config.qk_norm else "llama"
    writer = gguf.GGUFWriter(None, layout)
    for ours, theirs in SIZES.items():
        writer.add_uint32(f"{layout}.{theirs}", getattr(config, ours))
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rope_base)
    add_vocabulary(writer, tokenizer, config.vocab)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[layout.upper()], config.layers)
    for name, weight in their_weights(model).items():
        if layout == "llama" and ("q_proj" in name or "k_proj" in name):
            # Its Llama rotates neighbouring rows, where we pair the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.key_dim // 2)).transpose(1, 2).flatten(0, 2)
        if weight.ndim == 2:  # llama.cpp needs the norms' weights in fp32
            weight = weight.half()
        writer.add_tensor(str(names.get_name(name, [".weight"])), weight.numpy())
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file, closing(writer):
        writer.write_header_to_file(Path(file.name))
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Imported, rows: int) -> None:
    definition = json.loads(tokenizer.inner.to_str())
    split = split_name(definition["pre_tokenizer"])
    if reason := obstacle(tokenizer, definition, split):
        raise HeedError(
            f"llama.cpp would give other tokens, because the vocabulary has {reason}; "
            "export to a folder instead of GGUF, or train a new one with --tokenizer bpe"
        )
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split)
    tokens = [tokenizer.inner.id_to_token(row) or f"[PAD{row}]" for row in range(rows)]
    types = [gguf.TokenType.NORMAL] * rows
    for token, added in tokenizer.added.items():
        types[token] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    # The list may not be empty. No token holds a plain space, so this one merges nothing.
    writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]] or ["  "])
    writer.add_bos_token_id(tokenizer.encode_prompt("")[0])
    writer.add_add_bos_token(bool(tokenizer.prefix))
    for role, end in zip(("eos", "eot", "eom"), tokenizer.ends, strict=False):
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", end)
    template = tokenizer.configs.get("tokenizer", {}).get("chat_template")
    writer.add_chat_template(template or PLAIN_TEMPLATE)


def split_name(pre_tokenizer: dict) -> str:
    """llama.cpp's name for this way to split text into words of bytes, if it has one."""
    match pre_tokenizer:
        case {"add_prefix_space": False, "use_regex": True}:
            return "gpt-2"
        case {"pretokenizers": [{"individual_digits": True}, rest]} if split_name(rest) == "gpt-2":
            return "smollm"
        case {
            "pretokenizers": [
                {"pattern": {"Regex": pattern}, "behavior": "Isolated"},
                {"add_prefix_space": False, "use_regex": False},
            ]
        }:
            return SPLITS.get(pattern, "")
    return ""


def obstacle(tokenizer: Imported, definition: dict, split: str) -> str:
    """The part of the vocabulary that llama.cpp cannot follow, if there is one."""
    model = definition["model"]
    if not split or model["type"] != "BPE":
        return "a split pattern that it does not know, or is not byte-level BPE"
    if definition["normalizer"] not in NORMALIZERS:
        return "a normalizer"
    added = tokenizer.added.values()
    if tokenizer.prefix[1:] or any(x.lstrip or x.rstrip or x.single_word for x in added):
        return "several start tokens, or added tokens that depend on their neighbours"
    # A word that is a token may skip the merges. That matters only if they do not lead to it.
    if model["ignore_merges"] != (split == "llama-bpe"):
        merging = copy.copy(tokenizer.inner.model)
        merging.ignore_merges = False
        for word, token in model["vocab"].items():
            if token not in tokenizer.added and merging.tokenize(word)[1:]:
                return f"a token that no merges lead to, {word}"
    return ""
