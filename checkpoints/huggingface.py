"""Hugging Face models of the Llama and Qwen3 layouts, which differ from ours only in names."""

import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from common.messages import HeedError, listing, notice_stream
from data.tokenizer import Imported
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
# Other settings of the two layouts, each with the only value that Heed computes.
FIXED = {
    "hidden_act": "silu",
    "attention_bias": False,
    "mlp_bias": False,
    "is_causal": True,
    "rope_type": "default",
    "partial_rotary_factor": 1,
    "sliding_window": None,
    "attention_chunk_size": None,
    "per_layer_config": None,
    "quantization_config": None,
    "transformers_weights": None,
}
# Patterns in our weights' names, and what replaces them in theirs, in this order.
NAMES = {
    "embedding": "model.embed_tokens",
    "blocks": "model.layers",
    "head": "lm_head",
    "^norm": "model.norm",
    "attention_norm": "input_layernorm",
    "attention": "self_attn",
    "query_norm": "q_norm",
    "key_norm": "k_norm",
    "output": "o_proj",
    "feed_forward_norm": "post_attention_layernorm",
    "feed_forward": "mlp",
    "(gate|up|down)": r"\1_proj",
}
STACKED = "query_key_value"


def their_names(name: str) -> list[str]:
    """Their name for one of our weights, or three names for our stacked Q, K and V."""
    for ours, theirs in NAMES.items():
        name = re.sub(ours, theirs, name)
    if STACKED in name:
        return [name.replace(STACKED, f"{part}_proj") for part in "qkv"]
    return [name]


@contextmanager
def using_transformers(purpose: str) -> Iterator[Any]:
    """Import transformers, which is slow. Keep it quiet, and turn its errors into one line."""
    import transformers

    # Otherwise it would ask the Hub to convert a model that has no safetensors.
    os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with redirect_stderr(notice_stream()):  # for the bar of a download
            yield transformers
    except Exception as error:  # it passes on the errors of many libraries
        raise HeedError(f"cannot {purpose}: {' '.join(str(error).split())}") from None


def import_model(name: str) -> tuple[ModelConfig, dict, Imported]:
    """The config, the fp32 weights under our names, and the tokenizer of a folder or hf:NAME."""
    source = name if os.path.isdir(name) else name.removeprefix("hf:")
    with using_transformers(f"import {name}") as transformers:
        if transformers.utils.find_adapter_config_file(source):
            raise HeedError("it has an adapter_config.json; merge the adapter into its model")
        shape = read_shape(transformers.AutoConfig.from_pretrained(source, trust_remote_code=False))
        # AutoTokenizer rebuilds a tokenizer from its class's name, and drops steps of the file.
        reader = transformers.AutoTokenizer
        if transformers.utils.cached_file(
            source, "tokenizer.json", _raise_exceptions_for_missing_entries=False
        ):
            reader = transformers.TokenizersBackend
        tokenizer = reader.from_pretrained(source, trust_remote_code=False)
        # The weights come last, so that a refusal is quick.
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            source,
            trust_remote_code=False,
            attn_implementation="eager",  # a config could name a kernel to download
            use_safetensors=True,
            dtype=torch.float32,  # the config may name a narrower type than the files hold
            tqdm_class=tqdm,  # in a notebook, the Hub's own bar needs ipywidgets
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
        resized = {key for key, *_ in report["mismatched_keys"]}
        if wrong := resized.union(report["missing_keys"], report["unexpected_keys"]):
            raise HeedError(f"its weights and config.json disagree on {listing(sorted(wrong), 3)}")
        tokenizer = import_tokenizer(tokenizer, model)
    # A stored head that differs from the embedding is used, even if the config says tied.
    shape["tied"] = model.lm_head.weight is model.model.embed_tokens.weight
    config = ModelConfig(**shape)
    theirs = model.state_dict()
    del model  # so that each of their weights is freed as soon as it has been copied
    with torch.device("meta"):
        wanted = GPT(config).named_parameters()
    ours = {key: torch.cat([theirs.pop(part) for part in their_names(key)]) for key, _ in wanted}
    return config, ours, tokenizer


def read_shape(config: Any) -> dict:
    if config.model_type not in ("llama", "qwen3"):
        raise HeedError(f"it is a {config.model_type} model; Heed reads llama and qwen3 models")
    settings = config.to_dict() | config.rope_parameters
    for name, value in FIXED.items():
        if settings.get(name) not in (None, value):
            raise HeedError(f"it sets {name} to {settings[name]}, which Heed does not support")
    shape = {ours: settings[theirs] for ours, theirs in SETTINGS.items()}
    return shape | {"qk_norm": config.model_type == "qwen3"}


def import_tokenizer(theirs: Any, model: Any) -> Imported:
    """Its definition and special tokens, so that a run needs only `tokenizers`."""
    rows = model.config.vocab_size
    generation = model.generation_config.to_diff_dict()
    ends = np.ravel(generation.get("eos_token_id", theirs.eos_token_id)).tolist()
    if not all(end in range(rows) for end in ends):
        raise HeedError(f"it needs an eos_token_id below {rows:,}")
    if theirs.vocab_size > rows:
        raise HeedError(f"it has {theirs.vocab_size:,} tokens, but a vocab_size of {rows:,}")
    definition = json.loads(theirs.backend_tokenizer.to_str())
    # Some models name a padding token that has no embedding.
    definition["added_tokens"] = [each for each in definition["added_tokens"] if each["id"] < rows]
    template = theirs.chat_template and theirs.get_chat_template()  # the default one, of several
    configs = {
        "tokenizer": theirs.special_tokens_map | {"chat_template": template},
        "generation": generation | {"eos_token_id": ends},
    }
    return Imported(json.dumps(definition), ends[0], configs)
