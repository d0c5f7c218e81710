"""Text to tokens and back: tiktoken for our vocabularies, `tokenizers` for imported ones."""

import base64
import hashlib
import json
import multiprocessing
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from functools import cached_property
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import Any

import numpy as np
import rustbpe
import tiktoken
import tokenizers

from common.files import damage_named
from common.messages import HeedError, first_line

END = "<|endoftext|>"
DOWNLOAD_SECONDS = 30
BYTES = {bytes([byte]): byte for byte in range(256)}
# Marks (\p{M}) count as letters, so that merges span Arabic vowels and Indic signs.
# llama.cpp splits by a fixed set of patterns, and knows this one as qwen35.
PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Hugging Face spells each byte as one printable character; the unprintable ones move past 255.
PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
UNPRINTABLE = [byte for byte in range(256) if byte not in PRINTABLE]
SPELLING = {byte: chr(byte) for byte in PRINTABLE}
SPELLING |= {byte: chr(256 + index) for index, byte in enumerate(UNPRINTABLE)}
SPELLED = {character: byte for byte, character in SPELLING.items()}


class Tokenizer(ABC):
    """A special token's name in a text, such as <|endoftext|>, is encoded as plain text."""

    size: int
    end: int  # the end-of-text token
    ends: tuple[int, ...]  # every token that ends generation
    specials: frozenset[int]  # the control tokens, which stand for no text
    prefix: tuple[int, ...] = ()  # a start token, for imported models that expect one
    separator: tuple[int, ...]  # between two documents: end of text, then any start token

    @abstractmethod
    def encode(self, text: str, special: bool = False) -> list[int]:
        """With `special`, the names of special tokens are those tokens."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes: ...

    @abstractmethod
    def serialise(self) -> bytes: ...

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(self.token_bytes(int(token)) for token in ids).decode(errors="replace")

    @property
    def opening(self) -> int:
        """The token before a document's text, and so the first of a token file."""
        return self.separator[-1]

    def encode_prompt(self, text: str, special: bool = False) -> list[int]:
        """What the model is given: with no text at all, the start of a document."""
        ids = self.encode(text, special)
        if tuple(ids[: len(self.prefix)]) != self.prefix:  # a chat prompt may spell it out
            ids = [*self.prefix, *ids]
        return ids or [self.opening]

    def encode_documents(self, texts: list[str]) -> np.ndarray:
        """The tokens of all the texts, with the separator between them."""
        ids = [token for text in texts for token in (*self.separator, *self.encode(text))]
        return np.array(ids[len(self.separator) :], dtype=np.uint32)

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.serialise()).hexdigest()


class BytePairs(Tokenizer):
    def __init__(self, ranks: dict[bytes, int], pattern: str = PATTERN, end: int = 0) -> None:
        self.ranks, self.pattern, self.end = ranks, pattern, end or len(ranks)
        if len(set(ranks.values())) < len(ranks) or not BYTES.keys() <= ranks.keys():
            raise ValueError("ranks must be distinct and cover every byte")  # tiktoken would panic
        self.encoding = tiktoken.Encoding(
            "heed", pat_str=pattern, mergeable_ranks=ranks, special_tokens={END: self.end}
        )
        self.size = self.encoding.n_vocab
        self.ends = self.separator = (self.end,)
        self.specials = frozenset(self.ends)

    @classmethod
    def trained(cls, texts: Iterable[str], size: int) -> "BytePairs":
        trainer = rustbpe.Tokenizer()
        trainer.train_from_iterator(iter(texts), size - 1, pattern=PATTERN)
        return cls({bytes(token): rank for token, rank in trainer.get_mergeable_ranks()})

    @classmethod
    def named(cls, name: str) -> "BytePairs":
        if name == "bytes":
            return cls(BYTES)
        try:
            with ThreadPool(1) as pool:  # tiktoken's download has no time limit of its own
                known = pool.apply_async(tiktoken.get_encoding, [name]).get(DOWNLOAD_SECONDS)
        except (OSError, ValueError, multiprocessing.TimeoutError) as error:
            raise HeedError(
                f"cannot download the {name} encoding ({first_line(error)[:80]}); go online once, "
                "or use --tokenizer bpe, which needs no network"
            ) from None
        return cls(known._mergeable_ranks, known._pat_str, known.eot_token)

    def encode(self, text: str, special: bool = False) -> list[int]:
        allowed = {END} if special else set()
        try:
            return self.encoding.encode(text, allowed_special=allowed, disallowed_special=())
        except ValueError:  # the split pattern's stack is finite
            raise HeedError("the text has a run of over 500,000 blanks; shorten it") from None

    def encode_documents(self, texts: list[str]) -> np.ndarray:
        if any(END in text for text in texts):
            return super().encode_documents(texts)
        return self.encoding.encode_to_numpy(END.join(texts), allowed_special={END})

    def token_bytes(self, token: int) -> bytes:
        try:
            return self.encoding.decode_single_token_bytes(token)
        except KeyError:  # some named encodings leave gaps
            return b""

    def serialise(self) -> bytes:
        ranks = {base64.b64encode(token).decode(): rank for token, rank in self.ranks.items()}
        return json.dumps({"pattern": self.pattern, "end": self.end, "ranks": ranks}).encode()


class Imported(Tokenizer):
    """A Hugging Face tokenizer.json, with its model's `tokenizer` and `generation` configs.

    Format 1 stored no configs, and its runs trained with no start token in their documents.
    """

    def __init__(self, definition: str, end: int, configs: dict[str, Any] | None = None) -> None:
        self.definition, self.end, self.configs = definition, end, configs or {}
        self.inner = self.build(special=False)
        self.size = max(self.inner.get_vocab().values()) + 1
        self.added = self.inner.get_added_tokens_decoder()
        self.byte_level = "ByteLevel" in str(self.inner.decoder)
        # Around a token of its own, because a vocabulary may have no letter that we could name.
        text = tokenizers.Encoding()
        text.pad(1, pad_id=self.size)
        framed = self.inner.post_process(text).ids
        self.prefix = tuple(framed[: framed.index(self.size)])
        self.ends = tuple(configs["generation"]["eos_token_id"]) if configs else (end,)
        self.separator = (end, *self.prefix) if configs and self.prefix != (end,) else (end,)
        self.specials = frozenset(token for token, added in self.added.items() if added.special)

    def build(self, special: bool) -> tokenizers.Tokenizer:
        inner = tokenizers.Tokenizer.from_str(self.definition)
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = not special  # their name for reading them as plain text
        return inner

    @cached_property
    def with_specials(self) -> tokenizers.Tokenizer:
        """A second copy, because the switch would reach other threads in mid-call."""
        return self.build(special=True)

    def encode(self, text: str, special: bool = False) -> list[int]:
        text = text.encode(errors="replace").decode()  # Rust refuses lone surrogates
        inner = self.with_specials if special else self.inner
        # The batch call is the one that lets other threads run.
        return inner.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode([int(token) for token in ids], skip_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        name = self.inner.id_to_token(token) or ""
        if token in self.added:
            return name.encode()
        if self.byte_level and SPELLED.keys() >= set(name):  # others stand for themselves
            return bytes(SPELLED[character] for character in name)
        if re.fullmatch("<0x[0-9A-F]{2}>", name):  # SentencePiece's way to spell a byte
            return bytes.fromhex(name[3:5])
        return name.replace("\u2581", " ").encode()

    def serialise(self) -> bytes:
        configs = {"configs": self.configs} if self.configs else {}
        return json.dumps({"end": self.end, "tokenizers": self.definition} | configs).encode()


def read_tokenizer(path: Path) -> Tokenizer:
    content = path.read_bytes()
    with damage_named(path, Exception):  # `tokenizers` raises bare Exceptions
        stored = json.loads(content)
        if "tokenizers" in stored:
            return Imported(stored["tokenizers"], stored["end"], stored.get("configs"))
        ranks = {base64.b64decode(token): rank for token, rank in stored["ranks"].items()}
        return BytePairs(ranks, stored["pattern"], stored["end"])


def check_name(name: str) -> None:
    if name not in (known := ["bpe", "bytes", *tiktoken.list_encoding_names()]):
        raise HeedError(f"--tokenizer must be one of {', '.join(known)}, not {name!r}")
