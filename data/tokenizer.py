"""Text to tokens and back: tiktoken for our vocabularies, `tokenizers` for imported ones."""

import hashlib
import json
import re
from base64 import b64decode, b64encode
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from unicodedata import normalize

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
# Hugging Face spells a printable byte as itself, and the others as the characters from 256 on.
ALPHABET = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
PRINTABLE_FIRST = sorted(range(256), key=lambda byte: chr(byte) not in ALPHABET)
SPELLING = dict(zip(PRINTABLE_FIRST, ALPHABET, strict=True))
SPELLED = dict(zip(ALPHABET, PRINTABLE_FIRST, strict=True))
# NFC gives one spelling to a letter with marks, whether it was typed as one character or several.
composed = partial(normalize, "NFC")


class Tokenizer:
    """A special token's name in a text, such as <|endoftext|>, is encoded as plain text."""

    size: int
    end: int  # the end-of-text token
    ends: Sequence[int]  # every token that ends generation
    specials: set[int]  # the control tokens, which stand for no text
    prefix: tuple = ()  # a start token, for imported models that expect one
    separator: tuple  # between two documents: end of text, then any start token
    nfc: bool  # whether a letter's composed and decomposed spellings get the same tokens
    stored: dict  # the content of vocabulary.json

    def encode(self, text: str, special: bool = False) -> list[int]:
        """With `special`, the names of special tokens are those tokens."""
        raise NotImplementedError

    def token_bytes(self, token: int) -> bytes:
        raise NotImplementedError

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(map(self.token_bytes, map(int, ids))).decode(errors="replace")

    @property
    def opening(self) -> int:
        """The token before a document's text, and so the first of a token file."""
        return self.separator[-1]

    def encode_prompt(self, text: str, special: bool = False) -> list[int]:
        """What the model is given. An empty prompt is the start of a document."""
        ids = self.encode(text, special)
        if tuple(ids[: len(self.prefix)]) != self.prefix:  # a chat prompt may spell it out
            ids = [*self.prefix, *ids]
        return ids or [self.opening]

    def encode_documents(self, texts: list[str]) -> np.ndarray:
        """The tokens of texts, with the separator between them. With `nfc`, they come in NFC."""
        ids = [token for text in texts for token in (*self.separator, *self.encode(text))]
        return np.array(ids[len(self.separator) :], np.uint32)

    def serialise(self) -> bytes:
        """Runs store a digest of these bytes, so an entry that is not in use is left out."""
        used = {name: entry for name, entry in self.stored.items() if entry is not None}
        return json.dumps(used).encode()

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.serialise()).hexdigest()


class BytePairs(Tokenizer):
    """Byte-level BPE. With `nfc`, text is normalised before it is encoded."""

    def __init__(
        self, ranks: dict[bytes, int], pattern: str = PATTERN, end: int = 0, nfc: bool = False
    ) -> None:
        if len(set(ranks.values())) < len(ranks) or BYTES.keys() - ranks:
            raise ValueError("ranks must be distinct and cover every byte")  # tiktoken would panic
        self.ranks = ranks
        self.pattern = pattern
        self.end = end = end or len(ranks)
        self.nfc = nfc
        self.encoding = tiktoken.Encoding(
            "heed", pat_str=pattern, mergeable_ranks=ranks, special_tokens={END: end}
        )
        self.size = self.encoding.n_vocab
        self.ends = self.separator = (end,)
        self.specials = {end}
        spelled = {b64encode(token).decode(): rank for token, rank in ranks.items()}
        self.stored = {"pattern": pattern, "end": end, "ranks": spelled, "nfc": nfc or None}

    @classmethod
    def trained(cls, texts: Iterable[str], size: int) -> "BytePairs":
        trainer = rustbpe.Tokenizer()
        trainer.train_from_iterator(iter(texts), size - 1, pattern=PATTERN)
        return cls({bytes(token): rank for token, rank in trainer.get_mergeable_ranks()}, nfc=True)

    @classmethod
    def named(cls, name: str) -> "BytePairs":
        if name == "bytes":
            return cls(BYTES)
        try:
            with ThreadPool(1) as pool:  # tiktoken's download has no time limit of its own
                known = pool.apply_async(tiktoken.get_encoding, [name]).get(DOWNLOAD_SECONDS)
        except Exception as error:  # a network error, a wrong checksum or the time limit
            raise HeedError(
                f"cannot download the {name} encoding ({first_line(error)[:80]}); go online once, "
                "or use --tokenizer bpe, which needs no network"
            ) from None
        return cls(known._mergeable_ranks, known._pat_str, known.eot_token)

    def encode(self, text: str, special: bool = False) -> list[int]:
        if self.nfc:
            text = composed(text)
        allowed = {END} if special else set()
        try:
            return self.encoding.encode(text, allowed_special=allowed, disallowed_special=())
        except ValueError:  # the regular expression overflowed its stack
            raise HeedError("the text has a run of over 500,000 blanks; shorten it") from None

    def encode_documents(self, texts: list[str]) -> np.ndarray:
        """One call for all the texts is much faster, but would take a literal END for the token."""
        if any(END in text for text in texts):
            return super().encode_documents(texts)
        return self.encoding.encode_to_numpy(END.join(texts), allowed_special={END})

    def token_bytes(self, token: int) -> bytes:
        try:
            return self.encoding.decode_single_token_bytes(token)
        except KeyError:  # some named encodings leave gaps
            return b""


class Imported(Tokenizer):
    """A Hugging Face tokenizer.json, with its model's `tokenizer` and `generation` configs.

    Without configs, `end` alone ends generation and separates documents.
    """

    def __init__(self, definition: str, end: int, configs: dict | None = None) -> None:
        self.stored = {"end": end, "tokenizers": definition, "configs": configs}
        self.end = end
        self.configs = configs or {}
        self.inner = inner = tokenizers.Tokenizer.from_str(definition)
        inner.no_padding()
        inner.no_truncation()
        inner.encode_special_tokens = True  # this means: read their names as plain text
        self.size = max(inner.get_vocab().values()) + 1
        self.added = inner.get_added_tokens_decoder()
        self.specials = {token for token, added in self.added.items() if added.special}
        self.nfc = self.encode("e\u0301") == self.encode("\xe9")
        self.byte_level = "ByteLevel" in str(inner.decoder)
        # The start tokens are those that the post-processor puts before a placeholder.
        placeholder = tokenizers.Encoding()
        placeholder.pad(1, pad_id=self.size)
        framed = inner.post_process(placeholder).ids
        self.prefix = tuple(framed[: framed.index(self.size)])
        self.ends = self.separator = (end,)
        if configs:
            self.ends = configs["generation"]["eos_token_id"]
            self.separator = tuple(dict.fromkeys([end, *self.prefix]))

    @cached_property
    def with_specials(self) -> tokenizers.Tokenizer:
        """A copy that reads special tokens' names. Switching `inner` would affect other threads."""
        return tokenizers.Tokenizer.from_str(self.inner.to_str())

    def encode(self, text: str, special: bool = False) -> list[int]:
        text = text.encode(errors="replace").decode()  # Rust refuses lone surrogates
        inner = self.with_specials if special else self.inner
        # Only the batch call lets other threads run.
        return inner.encode_batch_fast([text], add_special_tokens=False)[0].ids

    def decode(self, ids: Sequence[int]) -> str:
        return self.inner.decode(list(map(int, ids)), skip_special_tokens=False)

    def token_bytes(self, token: int) -> bytes:
        name = self.inner.id_to_token(token) or ""
        if token in self.added:
            return name.encode()
        if self.byte_level and SPELLED.keys() >= set(name):  # other names are plain text
            return bytes(SPELLED[character] for character in name)
        if re.fullmatch("<0x[0-9A-F]{2}>", name):  # SentencePiece's way to spell a byte
            return bytes.fromhex(name[3:5])
        return name.replace("\u2581", " ").encode()


def read_tokenizer(path: Path) -> Tokenizer:
    content = path.read_bytes()
    with damage_named(path, Exception):  # `tokenizers` raises bare Exceptions
        stored = json.loads(content)
        if "tokenizers" in stored:
            return Imported(stored.pop("tokenizers"), **stored)
        ranks = {b64decode(token): rank for token, rank in stored.pop("ranks").items()}
        return BytePairs(ranks, **stored)


def check_name(name: str) -> None:
    if name not in (known := ["bpe", "bytes", *tiktoken.list_encoding_names()]):
        raise HeedError(f"--tokenizer must be one of {', '.join(known)}, not {name!r}")
