"""Hugging Face's tokenizer files: read as transformers 5 reads them, and written for it."""

import json
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, models, normalizers, pre_tokenizers

from common.files import damage_named
from common.messages import HeedError
from data.tokenizer import END, SPELLING, BytePairs, Imported, Tokenizer

QWEN2_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
AS_WRITTEN = ("PreTrainedTokenizer", "TokenizersBackend")  # these take tokenizer.json as it is
# These take only its vocabulary, merges and post-processor, and have default special tokens.
REBUILT = {
    "LlamaTokenizer": {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"},
    "GPT2Tokenizer": {"bos_token": END, "eos_token": END, "unk_token": END},
    "Qwen2Tokenizer": {"eos_token": END, "unk_token": END, "pad_token": END},
}
# Fields whose effect is in the definition once it is built, and must not be applied again.
APPLIED = ("tokenizer_class", "legacy", "add_prefix_space", "add_bos_token", "add_eos_token")

LABELS = {"id", "__type"}  # stored with an added token, but not among its options


def read_json(path: Path) -> dict[str, Any]:
    """A missing file is an empty one."""
    with damage_named(path, ValueError, TypeError):
        return dict(json.loads(path.read_bytes())) if path.exists() else {}


def split_bytes(pattern: str, prefix_space: bool = False) -> pre_tokenizers.PreTokenizer:
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=False)
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), to_bytes])


def rebuild(stored: dict[str, Any], kind: str, config: dict[str, Any]) -> tokenizers.Tokenizer:
    """The pipeline that one of transformers' classes puts around a vocabulary."""
    llama, space = kind == "LlamaTokenizer", config.get("add_prefix_space")
    model = {name: stored["model"][name] for name in ("type", "vocab", "merges")}
    kept = {"model": model | {"byte_fallback": llama}, "post_processor": stored["post_processor"]}
    inner = tokenizers.Tokenizer.from_str(json.dumps(kept))
    inner.decoder = decoders.ByteLevel()
    if llama:
        scheme = "never" if space is False else "always" if config.get("legacy") else "first"
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
        steps = [decoders.Replace("\u2581", " "), decoders.ByteFallback(), decoders.Fuse()]
        strip = [] if space is False else [decoders.Strip(" ", left=1)]
        inner.decoder = decoders.Sequence(steps + strip)
    elif kind == "Qwen2Tokenizer":
        inner.normalizer = normalizers.NFC()
        inner.pre_tokenizer = split_bytes(QWEN2_PATTERN, bool(space))
    else:
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(space))
    return inner


def add_tokens(
    inner: tokenizers.Tokenizer, listed: dict[Any, Any], config: dict[str, Any], rows: int
) -> None:
    """Add the listed tokens, then those that the config only names, while the model has rows."""
    named = [value for key, value in config.items() if key.endswith("_token")]
    for key in ("additional_special_tokens", "extra_special_tokens"):
        more = config.get(key) or []
        named += more.values() if isinstance(more, dict) else more
    tokens = {listed[key]["content"]: listed[key] for key in sorted(listed, key=int)}
    for token in ({"content": x} if isinstance(x, str) else x for x in named):
        if isinstance(token, dict):  # add_bos_token and unset names are not
            tokens[token["content"]] = tokens.get(token["content"], token) | {"special": True}
    for name, token in tokens.items():
        if inner.token_to_id(name) is not None or inner.get_vocab_size() < rows:
            inner.add_tokens([AddedToken(**{key: token[key] for key in token.keys() - LABELS})])


def import_tokenizer(folder: Path, settings: dict[str, Any], rows: int, origin: str) -> Imported:
    """`settings` is config.json, and `rows` the size of the model's embedding."""
    stored = read_json(folder / "tokenizer.json")
    config = read_json(folder / "tokenizer_config.json")
    default = "Qwen2Tokenizer" if settings["model_type"] == "qwen3" else AS_WRITTEN[0]
    kind = config.get("tokenizer_class") or settings.get("tokenizer_class") or default
    kind = kind.removesuffix("Fast")
    if kind == "LlamaTokenizer" and "ByteLevel" in str(stored.get("decoder")):
        kind = AS_WRITTEN[0]  # many models carry this wrong label, which transformers overlooks
    if kind not in (*AS_WRITTEN, *REBUILT):
        raise HeedError(f"{origin} sets tokenizer_class to {kind}, which Heed does not support")
    if (listed := config.pop("added_tokens_decoder", None)) is None:  # then older files count
        config |= read_json(folder / "special_tokens_map.json")
        listed = {n: {"content": x} for x, n in read_json(folder / "added_tokens.json").items()}
        listed |= {token["id"]: token for token in stored.get("added_tokens", [])}
    config = REBUILT.get(kind, {}) | config
    with damage_named(folder / "tokenizer.json", Exception):  # `tokenizers` raises bare Exceptions
        as_written = tokenizers.Tokenizer.from_str(json.dumps(stored))
    if kind in REBUILT and not isinstance(as_written.model, models.BPE):
        raise HeedError(f"{origin} sets tokenizer_class to {kind}, but its vocabulary is not BPE")
    inner = rebuild(stored, kind, config) if kind in REBUILT else as_written
    add_tokens(inner, listed, config, rows)
    # The tokens' options are in `inner` now, so the config keeps only their names.
    config = json.loads(json.dumps(config), object_hook=lambda entry: entry.get("content", entry))

    config |= read_templates(folder)
    generation = read_json(folder / "generation_config.json")
    ends = [end for file in (settings, generation) for end in as_list(file.get("eos_token_id"))]
    ends = ends or as_list(inner.token_to_id(config.get("eos_token") or ""))
    if not ends or not all(isinstance(end, int) and 0 <= end < rows for end in ends):
        raise HeedError(f"{origin} needs an eos_token_id from 0 to {rows - 1:,} in its config.json")
    ids = {name: settings[name] for name in ("bos_token_id", "pad_token_id") if name in settings}
    configs = {
        "tokenizer": {name: config[name] for name in config if name not in (*APPLIED, "auto_map")},
        "generation": ids | generation | {"eos_token_id": list(dict.fromkeys(ends))},
    }
    tokenizer = Imported(inner.to_str(), ends[0], configs)
    if tokenizer.size > rows:
        raise HeedError(f"{origin} has {tokenizer.size:,} tokens, but a vocab_size of {rows:,}")
    return tokenizer


def read_templates(folder: Path) -> dict[str, Any]:
    """Chat templates in files of their own, in the form that they take in the config."""
    main, named = folder / "chat_template.jinja", []
    paths = [*folder.glob(main.name), *sorted(folder.glob("additional_chat_templates/*.jinja"))]
    for path in paths:
        with damage_named(path, ValueError):
            template = path.read_text("utf-8")
        named.append({"name": "default" if path == main else path.stem, "template": template})
    return {"chat_template": template if paths == [main] else named} if paths else {}


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def exportable(tokenizer: Tokenizer) -> Imported:
    """The same tokenizer in Hugging Face's terms."""
    if isinstance(tokenizer, Imported):
        return tokenizer
    assert isinstance(tokenizer, BytePairs)
    vocab = {token.decode("latin-1").translate(SPELLING): n for token, n in tokenizer.ranks.items()}
    # tiktoken joins any two tokens that make a third, the lowest rank first.
    splits = (
        (token[:cut], token[cut:])
        for token in sorted(vocab, key=vocab.__getitem__)
        for cut in range(1, len(token))
    )
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    model = models.BPE(vocab | {END: tokenizer.end}, merges, ignore_merges=True)
    inner = tokenizers.Tokenizer(model)
    # Their regular expressions read the possessive {1,3}+ as a repeat of {1,3}.
    inner.pre_tokenizer = split_bytes(tokenizer.pattern.replace("{1,3}+", "{1,3}"))
    inner.decoder = decoders.ByteLevel()
    inner.add_special_tokens([END])
    configs = {  # in training, the name of end of text was plain text
        "tokenizer": {"split_special_tokens": True},
        "generation": {"eos_token_id": [tokenizer.end]},
    }
    return Imported(inner.to_str(), tokenizer.end, configs)
