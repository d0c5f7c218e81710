"""From a prompt as people type it to tokens, and which tokens may follow."""

import functools
from bisect import bisect_left
from typing import NamedTuple

import torch
from torch import Tensor

from checkpoints.load import Checkpoint
from common.messages import HeedError
from model.gpt import GPT

FAMILIAR = 50  # times that training saw a token, for the model to know what follows it
MOST_TAKEN_BACK = 4  # tokens
RECENT = 32  # tokens that the model reads to judge how many to take back
MASKS_KEPT = 1024
CONTINUING = b"\x80", b"\xbf"  # the range of a UTF-8 character's bytes after its first


class Prompt(NamedTuple):
    text: str | None  # None for bare ids, whose bytes need not be text
    ids: list[int]
    tail: bytes = b""  # the end of the text, which `ids` leave out

    @property
    def length(self) -> int:
        """In tokens, with the one that will spell the tail."""
        return len(self.ids) + bool(self.tail)


class Prompter:
    def __init__(self, model: GPT, checkpoint: Checkpoint) -> None:
        self.model = model
        self.tokenizer = checkpoint.tokenizer
        self.run = checkpoint.run
        self.context = model.config.context
        self.lines = checkpoint.lines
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

        So the last token is taken back, and the model chooses among all that begin with it. Where
        one token could replace several, as " Andrew" does " And" and "r", those may all go.
        """
        tokenizer = self.tokenizer
        ids = self.tokens(text, special)
        if not text and ids[-1] in tokenizer.specials:  # SentencePiece puts a space before any text
            spelled = b"".join(map(tokenizer.token_bytes, tokenizer.encode("a")))
            return Prompt(text, ids, spelled.removesuffix(b"a"))
        tails = {}  # by the number of tokens taken back, if a longer token begins with them
        tail = b""
        for back, token in enumerate(reversed(ids[-MOST_TAKEN_BACK:]), 1):
            if token in tokenizer.specials or not text:
                break
            tail = tokenizer.token_bytes(token) + tail
            if any(longer != tail for longer, _ in self.between(tail, tail)):
                tails[back] = tail
        if not tails:
            return Prompt(text, ids)
        tails[1] = tokenizer.token_bytes(ids[-1])
        if len(ids) - max(tails) == len(tokenizer.prefix):  # nothing would be left to go on from
            ids = self.opening + ids[-max(tails) :]
        back = 1
        if len(tails) > 1:
            back = max(tails, key=lambda back: self.likelihood(ids[-RECENT:-back], tails[back]))
        return Prompt(text, ids[:-back], tails[back])

    @torch.no_grad()
    def likelihood(self, before: list[int], tail: bytes) -> float:
        """The log probability of these tokens and then any token that begins with `tail`."""
        ids = torch.tensor(before, device=self.model.device)
        log_p = self.model(ids[None])[0].log_softmax(-1)
        last = log_p[-1][~self.forbidden(tail, b"", False)].logsumexp(0)
        return float(log_p.gather(1, ids[1:, None]).sum() + last)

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
