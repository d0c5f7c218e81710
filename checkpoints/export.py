"""`heed export`: refused unless transformers and llama.cpp would compute what Heed computes."""

import copy
import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from tokenizers import Regex, pre_tokenizers, processors

from checkpoints.gguf import write_gguf
from checkpoints.huggingface import SETTINGS, their_weights, using_transformers
from checkpoints.load import Checkpoint, open_model
from common.files import write
from common.messages import HeedError, notice
from data.tokenizer import END, SPELLING, Imported
from model.gpt import GPT
from sampling.verify import randomise

# An edit may show only late in the context, so the check takes as many tokens as is quick.
FEWEST_TOKENS = 256
MOST_WORK = 2**32  # tokens times parameters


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
    if tokenizer.prefix or not (checkpoint.run and checkpoint.run.settings().lines):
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
    weights = safetensors.torch.save(their_weights(model), {"format": "pt"})
    write(folder / "model.safetensors", weights)
    write(folder / "tokenizer.json", tokenizer.inner.to_str().encode())
    for name, content in files.items():
        write(folder / f"{name}.json", json.dumps(content, indent=1).encode())
