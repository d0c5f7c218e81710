"""Between text and tokens: a prompt as people type it, and its continuation as it streams."""

import codecs
import functools
import json
import random
from bisect import bisect_left
from dataclasses import dataclass, field

from checkpoints.run import Run
from configs.settings import Sampling
from data.tokenizer import Tokenizer
from sampling.verify import Comparison

FAMILIAR = 50  # times that training saw a token, for the model to know what follows it
# Arabic stays legible in JSON, but no character may steer a terminal or break the line.
ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


@dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    tail: bytes = b""  # the end of the text, which `ids` leave out
    candidates: list[int] = field(default_factory=list)  # for the first token, if not all


class Prompter:
    def __init__(self, tokenizer: Tokenizer, run: Run | None) -> None:
        self.tokenizer, self.run = tokenizer, run
        self.lines = bool(run and run.settings().lines)

    def encode(self, text: str, special: bool = False) -> Prompt:
        """Token healing: "is " may be on its way to "is Rome", whose last token holds the space.

        So the last token is taken back, and the model chooses among all that begin with it.
        """
        tokenizer = self.tokenizer
        if not text and self.lines:  # no item is empty
            firsts = [token for spelling, token in self.spellings if spelling[:1] != b"\n"]
            return Prompt(text, self.opening, candidates=firsts)
        if not text:
            return Prompt(text, self.opening)
        ids = tokenizer.encode_prompt(text, special)
        if self.lines and ids[0] != tokenizer.opening:  # the prompt begins an item
            ids = [tokenizer.opening, *ids]
        tail = b"" if ids[-1] in tokenizer.specials else tokenizer.token_bytes(ids[-1])
        first = bisect_left(self.spellings, (tail,))
        last = bisect_left(self.spellings, True, first, key=lambda x: not x[0].startswith(tail))
        if not tail or last - first < 2:
            return Prompt(text, ids)
        before = ids[:-1] if ids[:-1] != list(tokenizer.prefix) else self.opening
        return Prompt(text, before, tail, [token for _, token in self.spellings[first:last]])

    @functools.cached_property
    def spellings(self) -> list[tuple[bytes, int]]:
        tokens = set(range(self.tokenizer.size)) - self.tokenizer.specials
        return sorted((self.tokenizer.token_bytes(token), token) for token in tokens)

    @functools.cached_property
    def opening(self) -> list[int]:
        """What precedes a text in this corpus: end of text, or in a single book a line break."""
        tokenizer = self.tokenizer
        if not self.run or self.lines:
            return tokenizer.encode_prompt("")
        counts, choices = self.run.counts().tolist(), [tokenizer.opening]
        for ending in (b"\n\n", b"\n", b"."):
            tokens = [token for spelling, token in self.spellings if spelling.endswith(ending)]
            choices += [max(tokens, key=counts.__getitem__)] if tokens else []
        best = max(choices, key=lambda token: min(counts[token], FAMILIAR))  # the first, if equal
        return [*tokenizer.prefix, best] if best != tokenizer.opening else [best]


class Continuation:
    """One generated text: tokens in, whole characters out, until something ends it."""

    def __init__(
        self, prompt: Prompt, sample: int, tokenizer: Tokenizer, options: Sampling, precision: str
    ) -> None:
        self.prompt, self.tokenizer, self.options = prompt, tokenizer, options
        seed = None if options.seed is None else f"{options.seed} {sample} {prompt.ids}"
        self.random = random.Random(seed)
        self.comparison = Comparison(precision)
        self.ids: list[int] = []
        self.text = ""
        self.held = ""  # text that may yet turn out to begin a stop string
        self.tail, self.candidates = prompt.tail, prompt.candidates
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.done = options.tokens == 0

    def add(self, token: int) -> str:
        """Returns the text that is now final."""
        ended = token in self.tokenizer.ends and not self.options.ignore_end
        spelling = b"" if ended else self.tokenizer.token_bytes(token)
        if not ended and not (self.tail and spelling == self.tail):  # the prompt's own token again
            self.ids.append(token)
        spelling = spelling.removeprefix(self.tail)
        self.tail, self.candidates = b"", []
        self.done = ended or len(self.ids) == self.options.tokens
        text, stops = self.held + self.decoder.decode(spelling, final=self.done), self.options.stop
        final = len(text)
        if found := [text.index(stop) for stop in stops if stop in text]:
            final, self.done = min(found), True
        elif stops and not self.done:
            begun = (at for at in range(final) if any(stop.startswith(text[at:]) for stop in stops))
            final = next(begun, final)
        self.text += text[:final]
        self.held = text[final:]
        return text[:final]

    def json(self, **more: object) -> str:
        line = {"prompt": self.prompt.text, "text": self.text, "ids": self.ids} | more
        if self.options.verify:
            line["difference"] = self.comparison.difference
            line["tolerance"] = self.comparison.tolerance
        return json.dumps(line, ensure_ascii=False).translate(ESCAPES)
