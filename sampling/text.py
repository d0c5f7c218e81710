"""Between text and tokens: a prompt as people type it, and its continuation as it streams."""

import codecs
import dataclasses
import functools
import json
import random
from bisect import bisect_left

import torch

from checkpoints.run import Run
from common.messages import HeedError
from configs.settings import Sampling
from data.tokenizer import Tokenizer
from model.gpt import GPT
from sampling.verify import Comparison

MOST_TAKEN_BACK = 4  # tokens
RECENT = 32  # tokens that the model reads to judge how many to take back
FAMILIAR = 50  # times that training saw a token, for the model to know what follows it
# Arabic stays legible in JSON, but no character may steer a terminal or break the line.
ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


@dataclasses.dataclass(frozen=True)
class Prompt:
    text: str
    ids: list[int]
    tail: bytes = b""  # the end of the text, which `ids` leave out
    # For the first token, if not all.
    candidates: list[int] = dataclasses.field(default_factory=list)


class Prompter:
    def __init__(self, model: GPT, tokenizer: Tokenizer, run: Run | None) -> None:
        self.model, self.tokenizer, self.run = model, tokenizer, run
        self.lines = bool(run and run.settings().lines)

    def tokens(self, text: str, special: bool = False) -> list[int]:
        """The text as the model would have met it in training."""
        if not isinstance(text, str):
            raise HeedError(f"a prompt is a str, not {type(text).__name__}; lm.extend takes ids")
        if not text:
            return list(self.opening)
        ids, opening = self.tokenizer.encode_prompt(text, special), self.tokenizer.opening
        return [opening, *ids] if self.lines and ids[0] != opening else ids  # it begins an item

    def encode(self, text: str, special: bool = False) -> Prompt:
        """Token healing: "is " may be on its way to "is Rome", whose last token holds the space.

        So the last token is taken back, and the model chooses among all that begin with it. Where
        one token could replace several, as " Andrew" does " And" and "r", those may all go.
        """
        tokenizer, start = self.tokenizer, len(self.tokenizer.prefix)
        ids = self.tokens(text, special)
        if not text and self.lines:  # no item is empty
            firsts = [token for spelling, token in self.spellings if spelling[:1] != b"\n"]
            return Prompt(text, ids, candidates=firsts)
        if not text:
            return Prompt(text, ids)
        cuts, tail = {}, b""  # by how many tokens they take back
        for back in range(1, min(MOST_TAKEN_BACK, len(ids), self.model.config.context) + 1):
            if ids[-back] in tokenizer.specials:
                break
            tail = tokenizer.token_bytes(ids[-back]) + tail
            if tail and (candidates := self.beginning_with(tail)):
                cuts[back] = Prompt(text, ids[:-back], tail, candidates)
        if sum(len(cut.candidates) for cut in cuts.values()) < 2:
            return Prompt(text, ids)
        if max(cuts) == len(ids) - start:  # nothing would be left to go on from
            ids = [*self.opening, *ids[start:]]
        back = self.likeliest(ids, cuts) if len(cuts) > 1 else max(cuts)
        return dataclasses.replace(cuts[back], ids=ids[:-back])

    @torch.no_grad()
    def likeliest(self, ids: list[int], cuts: dict[int, Prompt]) -> int:
        """The cut by way of which the model would most likely write the prompt's end."""
        recent = torch.tensor(ids[-min(RECENT, self.model.config.context) - 1 :])
        log_p = self.model(recent[None, :-1].to(self.model.device))[0].float().cpu().log_softmax(-1)
        own = log_p.gather(1, recent[1:, None])
        scores = {n: own[:-n].sum() + log_p[-n, cuts[n].candidates].logsumexp(0) for n in cuts}
        return max(cuts, key=lambda back: float(scores[back]))

    def beginning_with(self, tail: bytes) -> list[int]:
        first = bisect_left(self.spellings, (tail,))
        last = bisect_left(self.spellings, True, first, key=lambda x: not x[0].startswith(tail))
        return [token for _, token in self.spellings[first:last]]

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
        self,
        prompt: Prompt,
        sample: int,
        tokenizer: Tokenizer,
        options: Sampling,
        comparison: Comparison,
    ) -> None:
        self.prompt, self.tokenizer, self.options = prompt, tokenizer, options
        seed = None if options.seed is None else f"{options.seed} {sample} {prompt.ids}"
        self.random = random.Random(seed)
        self.comparison = comparison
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
