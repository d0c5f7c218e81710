"""Texts as they are generated: from logits to a token, and from tokens to whole characters."""

import codecs
import itertools
import random
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from common.messages import HeedError, notice
from configs import Sampling
from model.cache import Cache
from sampling.prompts import Prompt, Prompter
from sampling.verify import Comparison

GREEDY = 1e-6  # dividing by a lower temperature would overflow
MOST_ROWS = 64
MOST_CACHED = 2**14  # tokens in a batch's cache


class Continuation:
    """One text: tokens in, whole characters out, until something ends it."""

    loop: Iterator  # the decoding loop of its batch: each turn adds a token
    comparison: Comparison  # what --verify has found so far

    def __init__(self, prompt: Prompt, sample: int, prompter: Prompter, options: Sampling) -> None:
        self.prompt = prompt
        self.prompter = prompter
        self.options = options
        seed = None if options.seed is None else f"{options.seed} {sample} {prompt.ids}"
        self.random = random.Random(seed)
        self.stops = options.stop
        if prompter.lines and not options.ignore_end:
            self.stops += ("\n",)
        self.window = prompt.ids[-prompter.context :]  # what the model sees, from position 0
        self.cached = False  # whether the cache holds all of the window but its newest token
        self.tail = prompt.tail
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.ids: list[int] = []
        self.unread = ""
        self.done = options.tokens == 0

    def constrain(self, logits: Tensor) -> None:
        """Apply the repetition penalty, by transformers' rule, and the mask of allowed tokens."""
        tokenizer = self.prompter.tokenizer
        penalty = self.options.repetition_penalty
        if penalty != 1 and not self.tail:
            # An end token may have opened the text, and a penalty would keep that from ending.
            seen = set(self.window).difference(tokenizer.ends)
            ids = torch.tensor(list(seen), dtype=torch.long, device=logits.device)
            used = logits[ids]
            logits[ids] = torch.where(used < 0, used * penalty, used / penalty)
        if self.prompt.text is None:
            logits[tokenizer.size :] = -torch.inf
        else:
            unfinished, _ = self.decoder.getstate()
            empty = not self.ids and not self.prompt.text
            logits.masked_fill_(self.prompter.forbidden(self.tail, unfinished, empty), -torch.inf)

    def add(self, token: int) -> None:
        tokenizer = self.prompter.tokenizer
        context = self.prompter.context
        self.window.append(token)
        self.cached = self.options.cache
        if len(self.window) > context:  # keep the last half, and prefill that again
            self.cached = False
            del self.window[: -(context // 2)]
        self.done |= token in tokenizer.ends and not self.options.ignore_end
        if self.done:  # an ended text is still decoded, until its whole batch has ended
            return
        spelling = tokenizer.token_bytes(token).removeprefix(self.tail)
        if spelling or not self.tail:  # the prompt's own last token does not count
            self.ids.append(token)
        self.tail = b""
        self.unread += self.decoder.decode(spelling)  # it holds back an unfinished character
        self.done = len(self.ids) == self.options.tokens
        if found := [self.unread.index(stop) for stop in self.stops if stop in self.unread]:
            self.unread = self.unread[: min(found)]
            self.done = True

    def read(self) -> Iterator[str]:
        """The text in pieces. Its end is held back, since a stop text may begin there."""
        held = max(map(len, self.stops), default=1) - 1
        while not self.done:
            next(self.loop)
            if piece := self.unread[: -held or None]:
                self.unread = self.unread.removeprefix(piece)
                yield piece
        if self.unread:
            yield self.unread


def batches(prompter: Prompter, prompts: Sequence, options: Sampling) -> Iterator[tuple]:
    """Texts that are decoded together, and their cache, which has a row for each."""
    model = prompter.model
    encoded = [x if isinstance(x, Prompt) else prompter.encode(x, options.special) for x in prompts]
    longest = max((prompt.length for prompt in encoded), default=0)
    if longest > prompter.context:
        notice(f"a prompt of {longest:,} tokens is cut to its last {prompter.context:,}")
    length = min(prompter.context, longest + options.tokens + 1)
    rows = min(MOST_ROWS, MOST_CACHED // length or 1)
    waiting = (
        Continuation(prompt, sample, prompter, options)
        for prompt in encoded
        for sample in range(options.samples)
    )
    while texts := list(itertools.islice(waiting, rows)):
        yield texts, Cache(model.config, len(texts), length, model.embedding.weight)


def filtered(logits: Tensor, options: Sampling) -> Tensor:
    """Probabilities after temperature, top-k, top-p and min-p, in that order; not renormalised."""
    logits = logits / options.temperature
    if options.top_k and options.top_k < logits.size(-1):
        logits[logits < logits.topk(options.top_k).values[:, -1:]] = -torch.inf
    chances = logits.softmax(-1)
    if options.top_p < 1:
        ranked, ids = chances.sort(descending=True)
        ranked[ranked.cumsum(-1) - ranked > options.top_p] = 0  # the likelier ones make up p
        chances.scatter_(-1, ids, ranked)
    if options.min_p:
        chances[chances < options.min_p * chances.amax(-1, keepdim=True)] = 0
    return chances


def choose_tokens(logits: Tensor, texts: list[Continuation]) -> None:
    """Add a token to each text. Each draws its own random numbers, so batching changes no text."""
    options = texts[0].options
    for row, text in enumerate(texts):
        text.constrain(logits[row])
    if options.temperature < GREEDY:
        tokens = logits.argmax(-1)
    else:
        cumulative = filtered(logits, options).cumsum(-1)
        # Each share is above 0, so the search never lands on a token without probability.
        shares = torch.tensor([[1 - text.random.random()] for text in texts], device=logits.device)
        tokens = torch.searchsorted(cumulative, shares * cumulative[:, -1:]).flatten()
    for text, token in zip(texts, tokens.tolist(), strict=True):
        if token == logits.size(-1):
            raise HeedError("the model's logits are not finite; try --precision fp32")
        text.add(token)
