"""Hugging Face models of the Llama and Qwen3 layouts, which differ from ours only in names."""

import dataclasses
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from checkpoints.run import assemble, read_tensors, skeleton
from checkpoints.vocabulary import import_tokenizer, read_json
from common.messages import HeedError, first_line, listing
from common.options import checked
from data.tokenizer import Tokenizer
from model.config import ModelConfig
from model.gpt import GPT

SETTINGS = {
    "layers": "num_hidden_layers",
    "width": "hidden_size",
    "heads": "num_attention_heads",
    "kv_heads": "num_key_value_heads",
    "key_dim": "head_dim",
    "feed_forward": "intermediate_size",
    "context": "max_position_embeddings",
    "vocab": "vocab_size",
    "tied": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
    "rope_base": "rope_theta",
}
# What transformers assumes for a missing field, where ModelConfig would assume something else.
LLAMA = {"layers": 32, "width": 4096, "heads": 32, "feed_forward": 11008, "context": 2048}
QWEN3 = LLAMA | {"kv_heads": 32, "key_dim": 128, "feed_forward": 22016, "context": 32768}
DEFAULTS = {"llama": LLAMA | {"vocab": 32000}, "qwen3": QWEN3 | {"vocab": 151936}}
# What the two layouts could also do, and the only value that Heed computes.
FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "is_causal": True,
    "rope_type": "default",
    "partial_rotary_factor": 1.0,
    "use_sliding_window": False,
    "sliding_window": None,
    "attention_chunk_size": None,
    "per_layer_config": None,
    "quantization_config": None,
    "transformers_weights": None,
}
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
OUTER = {"embedding": "model.embed_tokens", "norm": "model.norm", "head": "lm_head"}
INNER = {
    "attention_norm": ["input_layernorm"],
    "attention.query_key_value": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "attention.query_norm": ["self_attn.q_norm"],
    "attention.key_norm": ["self_attn.k_norm"],
    "attention.output": ["self_attn.o_proj"],
    "feed_forward_norm": ["post_attention_layernorm"],
    "feed_forward.gate": ["mlp.gate_proj"],
    "feed_forward.up": ["mlp.up_proj"],
    "feed_forward.down": ["mlp.down_proj"],
}


def weight_names(config: ModelConfig) -> dict[str, list[str]]:
    """Each of our weights, and theirs that stack up to it."""
    names = {ours: [theirs] for ours, theirs in OUTER.items() if ours != "head" or not config.tied}
    for layer in range(config.layers):
        for ours, theirs in INNER.items():
            if config.qk_norm or not ours.endswith(("query_norm", "key_norm")):
                names[f"blocks.{layer}.{ours}"] = [f"model.layers.{layer}.{n}" for n in theirs]
    return {f"{ours}.weight": [f"{n}.weight" for n in theirs] for ours, theirs in names.items()}


def their_weights(model: GPT) -> dict[str, Tensor]:
    """Views of the model's weights, under their names."""
    config = model.config
    theirs: dict[str, Tensor] = {}
    stacked = [heads * config.key_dim for heads in (config.heads, config.kv_heads, config.kv_heads)]
    for name, parts in weight_names(config).items():
        weight = model.get_parameter(name).detach()
        theirs.update(zip(parts, weight.split(stacked) if parts[1:] else [weight], strict=True))
    return theirs


def fetch(name: str, files: list[str]) -> Path:
    """The model's folder; for a model on the Hub, with these files downloaded into it."""
    bare = name.removeprefix("hf:")
    for folder in (name, bare):
        if os.path.isdir(folder):
            return Path(folder)
    from huggingface_hub import snapshot_download  # slow to import

    try:
        return Path(snapshot_download(bare, allow_patterns=files))
    except Exception as error:  # the client raises its HTTP library's errors too
        raise HeedError(f"cannot download {name}: {first_line(error)}; check the name") from None


def read_shape(theirs: dict[str, Any], origin: str) -> ModelConfig:
    if (kind := str(theirs.get("model_type"))) not in DEFAULTS:
        raise HeedError(f"{origin} is a {kind} model; Heed reads the llama and qwen3 layouts")
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    if not isinstance(rope, dict) or not isinstance(theirs.get("vocab_size", 0), int):
        raise HeedError(f"the config.json of {origin} has a malformed vocab_size or rope_scaling")
    if set(theirs.get("layer_types") or []) - {"full_attention"} or "full_attention" in rope:
        raise HeedError(f"{origin} sets attention by layer_types, which Heed does not support")
    theirs = theirs | {"rope_type": rope.get("type")} | rope
    if kind == "qwen3":  # there it counts only with use_sliding_window
        theirs["sliding_window"] = None
    for name, value in FIXED.items():
        if theirs.get(name) not in (None, value):
            raise HeedError(f"{origin} sets {name} to {theirs[name]}, which Heed does not support")
    shape = DEFAULTS[kind] | {ours: theirs[n] for ours, n in SETTINGS.items() if n in theirs}
    vocab = shape.pop("vocab")
    try:
        return ModelConfig(**checked(ModelConfig, shape), vocab=vocab, qk_norm=kind == "qwen3")
    except HeedError as error:
        raise HeedError(f"the config.json of {origin} has an impossible shape: {error}") from None


def read_weights(name: str, folder: Path) -> dict[str, Tensor]:
    """From the one file or else the shards of the index, and never from others beside them."""
    whole = "model.safetensors"
    shards = sorted(set(read_json(folder / f"{whole}.index.json").get("weight_map", {}).values()))
    folder = fetch(name, [whole, *shards])
    files = shards if shards and not (folder / whole).exists() else [whole]
    if missing := [file for file in files if not (folder / file).exists()]:
        raise HeedError(f"{name} has no {listing(missing, 3)}; Heed reads safetensors weights")
    return {  # a model saved without its head has no prefix
        key if key.startswith(("model.", HEAD)) else f"model.{key}": tensor
        for file in files
        for key, tensor in read_tensors(folder / file).items()
    }


def import_model(name: str) -> tuple[GPT, Tokenizer]:
    # The small files come first, so that a refusal does not wait for gigabytes.
    folder = fetch(name, ["*config.json", "*token*.json", "*.index.json", "*.jinja"])
    if (folder / "adapter_config.json").exists():
        raise HeedError(f"{name} has an adapter_config.json; merge the adapter into its model")
    for file in ("config.json", "tokenizer.json"):
        if not (folder / file).exists():
            raise HeedError(f"{name} has no {file}; save it again with transformers")
    settings = read_json(folder / "config.json")
    config = read_shape(settings, name)
    tokenizer = import_tokenizer(folder, settings, config.vocab, name)
    theirs = read_weights(name, folder)
    if config.tied and HEAD in theirs:  # transformers believes the weights over the config
        same = torch.equal(theirs.setdefault(EMBEDDING, theirs[HEAD]), theirs[HEAD])
        config = dataclasses.replace(config, tied=same)
    wanted = their_weights(skeleton(config))
    if wrong := [n for n, x in wanted.items() if n not in theirs or theirs[n].shape != x.shape]:
        raise HeedError(f"{name} lacks {listing(wrong, 3)} in the shape that config.json gives")
    tensors = {
        ours: torch.cat([theirs.pop(part) for part in parts])
        for ours, parts in weight_names(config).items()
    }
    return assemble(config, tensors, name), tokenizer
