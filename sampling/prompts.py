"""From a prompt as people type it to tokens, and which tokens may follow."""

import functools
from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor

from checkpoints.run import Run
from common.messages import HeedError
from data.tokenizer import Tokenizer
from model.gpt import GPT

FAMILIAR = 50  # times that training saw a token, for the model to know what follows it
MASKS_KEPT = 1024
CONTINUING = b"\x80", b"\xbf"  # the range of a UTF-8 character's bytes after its first


class Prompt(NamedTuple):
    text: str | None  # None for bare ids, whose bytes need not be text
    ids: list[int]
    tail: bytes = b""  # the end of the text, which `ids` leave out


class Prompter:
    def __init__(self, model: GPT, tokenizer: Tokenizer, run: Run | None) -> None:
        self.model = model
        self.tokenizer = tokenizer
        self.run = run
        self.context = model.config.context
        self.lines = bool(run and run.settings().lines)
        self.forbidden = functools.lru_cache(MASKS_KEPT)(self.mask)

    def tokens(self, text: str, special: bool = False) -> list[int]:
        """The text as the model would have met it in training."""
        if not isinstance(text, str):
            raise HeedError(f"a prompt is a str, not {type(text).__name__}; lm.extend takes ids")
        if not text:
            return list(self.opening)
        ids = self.tokenizer.encode_prompt(text, special)
        if self.lines and ids[0] != self.tokenizer.opening:  # it begins an item
            return [self.tokenizer.opening, *ids]
        return ids

    def encode(self, text: str, special: bool = False) -> Prompt:
        """Token healing: "is " may be on its way to "is Rome", whose last token holds the space.

        So the last token is taken back, and the model chooses among all that begin with it.
        """
        tokenizer = self.tokenizer
        *before, last = ids = self.tokens(text, special)
        if last in tokenizer.specials and not text:  # SentencePiece puts a space before any text
            spelled = b"".join(map(tokenizer.token_bytes, tokenizer.encode("a")))
            return Prompt(text, ids, spelled.removesuffix(b"a"))
        tail = tokenizer.token_bytes(last)
        if last in tokenizer.specials or not text or len(self.between(tail, tail)) < 2:
            return Prompt(text, ids)
        if tuple(before) == tokenizer.prefix:  # nothing would be left to go on from
            before = self.opening
        return Prompt(text, before, tail)

    def mask(self, tail: bytes, unfinished: bytes, empty: bool) -> Tensor:
        """True for each token that would not spell the prompt's `tail`, or would break UTF-8.

        `unfinished` holds the first bytes of a character, if the text so far ends inside one.
        """
        choices = self.between(*CONTINUING) if unfinished else self.between(tail, tail)
        allowed = [token for text, token in choices if is_utf8(unfinished + text[len(tail) :])]
        if not (tail or unfinished or (empty and self.lines)):  # an item is never empty
            allowed += self.tokenizer.specials
        forbidden = torch.ones(self.model.config.vocab, dtype=torch.bool)
        forbidden[allowed] = False
        return forbidden.to(self.model.device)

    def between(self, low: bytes, high: bytes) -> list[tuple[bytes, int]]:
        """The tokens that begin with `low`, `high` or any bytes in between."""
        first = bisect_left(self.spellings, (low,))
        last = bisect_left(self.spellings, (high + b"\xff",))
        return self.spellings[first:last]

    @functools.cached_property
    def spellings(self) -> list[tuple[bytes, int]]:
        tokens = set(range(self.tokenizer.size)) - self.tokenizer.specials
        pairs = ((self.tokenizer.token_bytes(token), token) for token in tokens)
        return sorted(pair for pair in pairs if pair[0])

    @functools.cached_property
    def opening(self) -> list[int]:
        """What precedes a text in this corpus: end of text, or in a single book a line break."""
        tokenizer = self.tokenizer
        if not self.run or self.lines:
            return tokenizer.encode_prompt("")
        counts = self.run.counts().tolist()
        choices = [tokenizer.opening]
        for ending in (b"\n\n", b"\n", b"."):
            tokens = [token for text, token in self.spellings if text.endswith(ending)]
            choices += sorted(tokens, key=counts.__getitem__)[-1:]
        best = max(choices, key=lambda token: min(counts[token], FAMILIAR))  # the first, if equal
        return [best] if best == tokenizer.opening else [*tokenizer.prefix, best]


def is_utf8(text: bytes) -> bool:
    """Its last character may be unfinished."""
    try:
        text.decode()
    except UnicodeDecodeError as error:
        return error.reason == "unexpected end of data"
    return True
