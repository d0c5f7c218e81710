"""`heed export`: refused unless transformers and llama.cpp would compute what Heed computes."""

import copy
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from checkpoints.gguf import write_gguf
from checkpoints.huggingface import EMBEDDING, SETTINGS, their_weights, weight_names
from checkpoints.load import Checkpoint, open_model
from checkpoints.vocabulary import exportable
from common.files import write
from common.messages import HeedError, notice
from data.tokenizer import Imported
from model.config import ModelConfig
from model.gpt import GPT
from sampling.verify import randomise


def main(run: str, destination: str, step: str = "best") -> None:
    path = Path(destination).expanduser()
    if path.exists() and (is_gguf(path) or not path.is_dir() or any(path.iterdir())):
        raise HeedError(f"{path} already holds something; export under a new name")
    export(open_model(run, step), path)
    notice(f"wrote {path}")


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf"


def export(checkpoint: Checkpoint, path: Path) -> None:
    model, config = checkpoint.model, checkpoint.model.config
    plain = {"attention": "full", "positions": "rope", "value_dim": config.key_dim}
    for name, value in plain.items():
        if getattr(config, name) != value:
            raise HeedError(
                f"cannot export --model.{name} {getattr(config, name)}: "
                f"the Llama and Qwen3 layouts need {value}"
            )
    if not checkpoint.unchanged:
        raise HeedError(f"cannot export {checkpoint.name}: it was trained by edited code")
    # Random weights too: an edit can hide behind weights that training has left near zero.
    if not (matches_llama(model) and matches_llama(randomise(copy.deepcopy(model)))):
        raise HeedError(
            f"cannot export {checkpoint.name}: its network is your own or its code has been "
            "edited, and the Llama and Qwen3 layouts would compute something else"
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_gguf(path):
        write_gguf(path, model, checkpoint.tokenizer)
    else:
        write_folder(path, model, exportable(checkpoint.tokenizer))


def write_folder(folder: Path, model: GPT, tokenizer: Imported) -> None:
    config, family = model.config, "Qwen3" if model.config.qk_norm else "Llama"
    if family == "Llama" and config.width % config.heads:
        raise HeedError("cannot export: Llama needs --model.width a multiple of --model.heads")
    start = tokenizer.prefix[0] if tokenizer.prefix else tokenizer.end
    generation = {"bos_token_id": start, "eos_token_id": tokenizer.end}
    generation |= tokenizer.configs.get("generation", {})
    settings = {theirs: getattr(config, ours) for ours, theirs in SETTINGS.items()}
    settings |= {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower()}
    settings |= {name: generation[name] for name in ("bos_token_id", "eos_token_id")}

    options: dict[str, Any] = {"eos_token": tokenizer.inner.id_to_token(tokenizer.end)}
    if tokenizer.prefix:
        options["bos_token"] = tokenizer.inner.id_to_token(start)
    options |= tokenizer.configs.get("tokenizer", {})
    if not options.get("pad_token"):  # on the left, so that a batch can be continued
        options |= {"pad_token": options["eos_token"], "padding_side": "left"}
    options |= {
        "tokenizer_class": "PreTrainedTokenizerFast",  # the one that takes the file as it is
        "model_max_length": config.context,
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
    }
    folder.mkdir(exist_ok=True)
    weights = safetensors.torch.save(their_weights(model), {"format": "pt"})
    write(folder / "model.safetensors", weights)
    write(folder / "tokenizer.json", tokenizer.definition.encode())
    files = {"tokenizer_config": options, "generation_config": generation, "config": settings}
    for name, content in files.items():
        write(folder / f"{name}.json", json.dumps(content, indent=1).encode())


@torch.no_grad()
def matches_llama(model: GPT) -> bool:
    config, weights = model.config, dict(model.named_parameters())
    if weights.keys() != weight_names(config).keys():
        return False
    # An edit may show only late in the context, so take as much of it as is quick.
    affordable = max(256, min(4096, 2**33 // sum(weight.numel() for weight in weights.values())))
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(config.vocab, (1, min(config.context, affordable)), generator=generator)
    expected = llama_logits(config, their_weights(model), ids)
    return torch.allclose(model(ids), expected, rtol=0, atol=1e-4 * expected.abs().max().item())


def llama_logits(config: ModelConfig, weights: dict[str, Tensor], ids: Tensor) -> Tensor:
    """What the exported files mean. It shares no code with the network, which is the point."""

    def linear(x: Tensor, name: str) -> Tensor:
        return x @ weights[f"{name}.weight"].T

    def norm(x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config.norm_eps)

    def project(x: Tensor, name: str) -> Tensor:
        x = linear(x, f"{name}_proj").unflatten(-1, (-1, config.key_dim)).transpose(1, 2)
        if name.endswith("v"):
            return x
        x = torch.complex(*(norm(x, f"{name}_norm") if config.qk_norm else x).chunk(2, -1)) * rope
        return torch.cat([x.real, x.imag], -1)

    frequencies = 1 / config.rope_base ** (torch.arange(0, config.key_dim, 2) / config.key_dim)
    rope = torch.exp(1j * torch.arange(ids.size(1)).outer(frequencies))
    x = weights[EMBEDDING][ids]
    for layer in (f"model.layers.{number}" for number in range(config.layers)):
        h = norm(x, f"{layer}.input_layernorm")
        query, key, value = (project(h, f"{layer}.self_attn.{name}") for name in "qkv")
        h = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + linear(h.transpose(1, 2).flatten(2), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        h = F.silu(linear(h, f"{layer}.mlp.gate_proj")) * linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(h, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "model.embed_tokens" if config.tied else "lm_head")
