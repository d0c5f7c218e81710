"""GGUF, the single file that llama.cpp, Ollama and LM Studio run."""

import json
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
from tiktoken_ext.openai_public import r50k_pat_str

from checkpoints.huggingface import their_weights
from checkpoints.vocabulary import QWEN2_PATTERN, exportable
from common.files import replacing
from common.messages import HeedError
from data.tokenizer import PATTERN, Imported, Tokenizer
from model.gpt import GPT

# The ways to split text that llama.cpp knows, by its names for them.
SPLITS = {
    (PATTERN,): "qwen35",
    (QWEN2_PATTERN,): "qwen2",
    (QWEN2_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),): "llama-bpe",
    (r50k_pat_str,): "gpt-2",
    (r"\p{N}", r50k_pat_str): "smollm",
}
# Chat programs would wrap the prompt in a format that the model has never seen.
PLAIN_TEMPLATE = "{% for message in messages %}{{ message['content'] }}{% endfor %}"


def write_gguf(
    path: Path, model: GPT, tokenizer: Tokenizer | None = None, kind: str = "F16"
) -> None:
    """Matrices become `kind`: F32, F16, BF16 or Q8_0. With no tokenizer the file takes only ids."""
    config = model.config
    layout = gguf.MODEL_ARCH.QWEN3 if config.qk_norm else gguf.MODEL_ARCH.LLAMA
    writer = gguf.GGUFWriter(None, gguf.MODEL_ARCH_NAMES[layout])
    writer.add_name(path.stem)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.key_dim)
    writer.add_value_length(config.value_dim)
    writer.add_feed_forward_length(config.feed_forward)
    writer.add_context_length(config.context)
    writer.add_vocab_size(config.vocab)
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rope_base)
    if tokenizer:
        add_vocabulary(writer, exportable(tokenizer), config.vocab)
    else:
        writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(layout, config.layers)
    for name, weight in their_weights(model).items():
        if layout == gguf.MODEL_ARCH.LLAMA and name.endswith(("q_proj.weight", "k_proj.weight")):
            # Its Llama rotates neighbouring rows, where we pair the two halves of a head.
            weight = weight.unflatten(0, (-1, 2, config.key_dim // 2)).transpose(1, 2).flatten(0, 2)
        dtype = gguf.GGMLQuantizationType[kind if weight.ndim == 2 else "F32"]
        data = gguf.quantize(weight.numpy(), dtype)
        writer.add_tensor(str(names.get_name(name, [".weight"])), data, raw_dtype=dtype)
    with replacing(path) as file, closing(writer):
        writer.write_header_to_file(Path(file.name))
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def add_vocabulary(writer: gguf.GGUFWriter, tokenizer: Imported, rows: int) -> None:
    definition = json.loads(tokenizer.inner.to_str())
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split_name(tokenizer, definition))
    tokens = [tokenizer.inner.id_to_token(token) for token in range(rows)]
    types = [gguf.TokenType.NORMAL if token else gguf.TokenType.UNUSED for token in tokens]
    for token, added in tokenizer.added.items():
        types[token] = gguf.TokenType.CONTROL if added.special else gguf.TokenType.USER_DEFINED
    writer.add_token_list([token or f"[PAD{row}]" for row, token in enumerate(tokens)])
    writer.add_token_types(types)
    # The list may not be empty. No token holds a plain space, so this one merges nothing.
    writer.add_token_merges([" ".join(pair) for pair in definition["model"]["merges"]] or ["  "])
    writer.add_bos_token_id(tokenizer.prefix[0] if tokenizer.prefix else tokenizer.end)
    writer.add_add_bos_token(bool(tokenizer.prefix))
    slots = (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id)
    for add, end in zip(slots, tokenizer.ends, strict=False):
        add(end)
    template = tokenizer.configs.get("tokenizer", {}).get("chat_template")
    writer.add_chat_template(template or PLAIN_TEMPLATE)


def split_name(tokenizer: Imported, definition: dict[str, Any]) -> str:
    """llama.cpp's name for the way in which this vocabulary splits text, or a refusal."""

    def refusal(reason: str) -> HeedError:
        return HeedError(
            f"cannot export to GGUF: llama.cpp would give other tokens, because {reason}; "
            "export to a folder instead, or train with a new --tokenizer bpe vocabulary"
        )

    model = definition["model"]
    if model["type"] != "BPE" or not tokenizer.byte_level:
        raise refusal("the vocabulary is SentencePiece's kind, not byte-level BPE")
    if definition["normalizer"] not in (None, {"type": "Sequence", "normalizers": []}):
        raise refusal(f"the tokenizer has a {definition['normalizer']['type']} normalizer")
    added = tokenizer.added.values()
    if len(tokenizer.prefix) > 1 or any(x.lstrip or x.rstrip or x.single_word for x in added):
        raise refusal("it has several start tokens, or added tokens that look at their neighbours")
    patterns = split_patterns(definition["pre_tokenizer"] or {"type": "none"})
    if not (name := SPLITS.get(patterns)):
        raise refusal(f"it does not know the split pattern {' then '.join(patterns)}")
    # A word that is a token may skip the merges. That matters only if they do not lead to it.
    if model["ignore_merges"] != (name == "llama-bpe"):
        merging = tokenizer.build(special=False).model
        merging.ignore_merges = False
        words = (word for word, token in model["vocab"].items() if token not in tokenizer.added)
        if word := next((word for word in words if len(merging.tokenize(word)) > 1), None):
            raise refusal(f"ignore_merges decides how {word} is split")
    return name


def split_patterns(step: dict[str, Any]) -> tuple[str, ...]:
    """The patterns that a pre-tokenizer applies in turn; for any other step, its description."""
    match step:
        case {"type": "Sequence", "pretokenizers": steps}:
            return tuple(pattern for inner in steps for pattern in split_patterns(inner))
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated"}:
            return (pattern,)
        case {"type": "Digits", "individual_digits": True}:
            return (r"\p{N}",)
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return (r50k_pat_str,) if step["use_regex"] else ()
    return (json.dumps(step),)
