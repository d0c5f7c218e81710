"""Export to Hugging Face, refused unless transformers would compute what Heed computes."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor

from checkpoints.huggingface import SETTINGS, weight_names
from checkpoints.load import open_model
from common.files import write
from common.messages import HeedError, notice
from configs.settings import ModelConfig
from data.tokenizer import END, SPELLING, BytePairs, Imported, Tokenizer
from model.gpt import GPT
from sampling.verify import randomise

EDITED = "the model's code has been edited, and transformers would compute something else"


def main(run: str, destination: str, step: str) -> None:
    folder = Path(destination).expanduser()
    if folder.is_file() or (folder.exists() and any(folder.iterdir())):
        raise HeedError(f"{folder} already holds something; export to a new folder")
    checkpoint = open_model(run, step)
    model, tokenizer = checkpoint.model, checkpoint.tokenizer
    config = model.config
    plain = {"attention": "full", "positions": "rope", "value_dim": config.key_dim}
    for name, value in plain.items():
        if getattr(config, name) != value:
            raise HeedError(
                f"cannot export --model.{name} {getattr(config, name)}: "
                f"the Llama and Qwen3 layouts need {value}"
            )
    if not config.qk_norm and config.width % config.heads:
        raise HeedError(
            "cannot export: Llama needs --model.width to be a multiple of --model.heads"
        )
    tensors = their_weights(model)
    # Random weights too: an edit can hide behind weights that training has left near zero.
    if not (matches_llama(model) and matches_llama(randomise(model))):
        raise HeedError(f"cannot export: {EDITED}")

    family = "Qwen3" if config.qk_norm else "Llama"
    settings = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower()}
    settings |= {theirs: getattr(config, ours) for ours, theirs in SETTINGS.items()}
    start = tokenizer.prefix[0] if tokenizer.prefix else tokenizer.end
    documents = {
        "tokenizer.json": tokenizer_definition(tokenizer),
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "eos_token": tokenizer.token_bytes(tokenizer.end).decode(),
            "model_max_length": config.context,
            "model_input_names": ["input_ids", "attention_mask"],
            "split_special_tokens": True,
            "clean_up_tokenization_spaces": False,
        },
        "config.json": settings | {"bos_token_id": start, "eos_token_id": tokenizer.end},
    }
    folder.mkdir(parents=True, exist_ok=True)
    write(folder / "model.safetensors", safetensors.torch.save(tensors, {"format": "pt"}))
    for name, content in documents.items():
        write(folder / name, json.dumps(content, indent=1).encode())
    notice(f"wrote {folder}")


def their_weights(model: GPT) -> dict[str, Tensor]:
    config, ours = model.config, dict(model.named_parameters())
    theirs: dict[str, Tensor] = {}
    if ours.keys() != weight_names(config).keys():
        raise HeedError(f"cannot export: {EDITED}")
    for name, parts in weight_names(config).items():
        stacked = [config.heads, config.kv_heads, config.kv_heads]
        sizes = (
            [heads * config.key_dim for heads in stacked] if len(parts) > 1 else [len(ours[name])]
        )
        theirs |= {
            part: x.clone() for part, x in zip(parts, ours[name].detach().split(sizes), strict=True)
        }
    return theirs


@torch.no_grad()
def matches_llama(model: GPT) -> bool:
    config, generator = model.config, torch.Generator().manual_seed(0)
    ids = torch.randint(config.vocab, (min(config.context, 256),), generator=generator)
    expected = llama_logits(config, their_weights(model), ids)
    return torch.allclose(
        model(ids[None])[0], expected, rtol=0, atol=1e-4 * expected.abs().max().item()
    )


def llama_logits(config: ModelConfig, weights: dict[str, Tensor], ids: Tensor) -> Tensor:
    """What the exported files mean. It shares no code with the network, which is the point."""

    def linear(x: Tensor, name: str) -> Tensor:
        return x @ weights[f"{name}.weight"].T

    def norm(x: Tensor, name: str) -> Tensor:
        return F.rms_norm(x, x.shape[-1:], weights[f"{name}.weight"], config.norm_eps)

    def project(x: Tensor, name: str) -> Tensor:
        x = linear(x, f"{name}_proj").unflatten(-1, (-1, config.key_dim)).transpose(0, 1)
        if name.endswith("v"):
            return x
        turned = (
            torch.complex(*(norm(x, f"{name}_norm") if config.qk_norm else x).chunk(2, -1)) * turn
        )
        return torch.cat([turned.real, turned.imag], -1)

    speeds = config.rope_base ** (-torch.arange(0, config.key_dim, 2) / config.key_dim)
    turn = torch.exp(1j * torch.arange(len(ids)).outer(speeds))
    x = weights["model.embed_tokens.weight"][ids]
    for layer in (f"model.layers.{number}" for number in range(config.layers)):
        h = norm(x, f"{layer}.input_layernorm")
        query, key, value = (project(h, f"{layer}.self_attn.{name}") for name in "qkv")
        h = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        x = x + linear(h.transpose(0, 1).flatten(1), f"{layer}.self_attn.o_proj")
        h = norm(x, f"{layer}.post_attention_layernorm")
        h = F.silu(linear(h, f"{layer}.mlp.gate_proj")) * linear(h, f"{layer}.mlp.up_proj")
        x = x + linear(h, f"{layer}.mlp.down_proj")
    return linear(norm(x, "model.norm"), "model.embed_tokens" if config.tied else "lm_head")


def tokenizer_definition(tokenizer: Tokenizer) -> dict[str, Any]:
    if isinstance(tokenizer, Imported):
        return json.loads(tokenizer.definition)
    assert isinstance(tokenizer, BytePairs)
    from tokenizers import Regex, decoders, models, pre_tokenizers
    from tokenizers import Tokenizer as Theirs

    vocab = {token.decode("latin-1").translate(SPELLING): n for token, n in tokenizer.ranks.items()}
    # tiktoken joins any two tokens that make a third, the lowest rank first.
    splits = (
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(token))
    )
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    theirs = Theirs(models.BPE(vocab | {END: tokenizer.end}, merges, ignore_merges=True))
    # Their regular expressions read the possessive {1,3}+ as a repeat of {1,3}.
    words = pre_tokenizers.Split(Regex(tokenizer.pattern.replace("{1,3}+", "{1,3}")), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    theirs.pre_tokenizer = pre_tokenizers.Sequence([words, to_bytes])
    theirs.decoder = decoders.ByteLevel()
    theirs.add_special_tokens([END])
    return json.loads(theirs.to_str())
