"""Hugging Face models of the Llama and Qwen3 layouts, which differ from ours only in names."""

import json
import os
from pathlib import Path

import torch

from checkpoints.run import assemble, read_tensors
from common.files import damage_named
from common.messages import HeedError, first_line
from configs.settings import ModelConfig
from data.tokenizer import Imported, Tokenizer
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
# What the two layouts could also do, and the only value that Heed computes.
FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "use_sliding_window": False,
}
FIXED |= {"quantization_config": None, "partial_rotary_factor": 1.0}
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
                names[f"blocks.{layer}.{ours}"] = [
                    f"model.layers.{layer}.{name}" for name in theirs
                ]
    return {
        f"{ours}.weight": [f"{name}.weight" for name in theirs] for ours, theirs in names.items()
    }


def download(name: str) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        read_config(Path(hf_hub_download(name, "config.json")), f"hf:{name}")  # before gigabytes
        files = ["config.json", "tokenizer.json", "model*.safetensors"]
        return Path(snapshot_download(name, allow_patterns=files))
    except HeedError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors too
        raise HeedError(f"cannot download hf:{name}: {first_line(error)}; check the name") from None


def read_config(path: Path, origin: str) -> tuple[ModelConfig, int]:
    """The shape, and the end-of-text token."""
    with damage_named(path, ValueError, TypeError):
        theirs = dict(json.loads(path.read_bytes()))
    if (kind := theirs.get("model_type")) not in ("llama", "qwen3"):
        raise HeedError(f"{origin} is a {kind} model; Heed reads the llama and qwen3 layouts")
    rope = theirs.get("rope_scaling") or theirs.get("rope_parameters") or {}
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise HeedError(f"{origin} uses {scaling} RoPE scaling, which Heed does not support")
    theirs |= rope
    for name, value in FIXED.items():
        if theirs.get(name) not in (None, value):
            raise HeedError(f"{origin} sets {name} to {theirs[name]}, which Heed does not support")
    shape = {ours: theirs[name] for ours, name in SETTINGS.items() if theirs.get(name) is not None}
    end = theirs.get("eos_token_id") or 0
    shape.setdefault("context", 2048)
    config = ModelConfig(**shape, qk_norm=kind == "qwen3")
    return config, end[0] if isinstance(end, list) else end


def import_model(name: str) -> tuple[GPT, Tokenizer]:
    local = name if os.path.isdir(name) else name.removeprefix("hf:")
    folder = Path(local) if os.path.isdir(local) else download(local)
    config, end = read_config(folder / "config.json", name)
    files = sorted(folder.glob("model*.safetensors"))
    if not files or not (folder / "tokenizer.json").exists():
        raise HeedError(f"{name} needs a tokenizer.json, and its weights as safetensors")
    with damage_named(folder / "tokenizer.json", Exception):
        tokenizer = Imported((folder / "tokenizer.json").read_text("utf-8"), end)
    theirs = {key: tensor for file in files for key, tensor in read_tensors(file).items()}
    tensors = {
        ours: torch.cat([theirs.pop(part) for part in parts])
        for ours, parts in weight_names(config).items()
        if all(part in theirs for part in parts)
    }
    return assemble(config, tensors, name), tokenizer
