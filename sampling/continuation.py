"""One generated text: tokens in, whole characters out, until something ends it."""

import codecs
import random
from collections.abc import Iterator

import torch
from torch import Tensor

from configs.settings import Sampling
from sampling.prompts import Prompt, Prompter


class Continuation:
    loop: Iterator  # the decoding loop of its batch: each turn adds a token

    def __init__(self, prompt: Prompt, sample: int, prompter: Prompter, options: Sampling) -> None:
        self.prompt = prompt
        self.prompter = prompter
        self.options = options
        seed = None if options.seed is None else f"{options.seed} {sample} {prompt.ids}"
        self.random = random.Random(seed)
        self.window = prompt.ids[-prompter.context :]  # what the model sees, from position 0
        self.cached = False  # whether the cache holds all of the window but its newest token
        self.tail = prompt.tail
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.ids: list[int] = []
        self.unread = ""
        self.done = options.tokens == 0

    def constrain(self, logits: Tensor) -> None:
        """Apply the repetition penalty, by transformers' rule, and the mask of allowed tokens."""
        penalty = self.options.repetition_penalty
        if penalty != 1 and not self.tail:
            ids = torch.tensor(self.window, device=logits.device)
            used = logits[ids]
            logits[ids] = torch.where(used < 0, used * penalty, used / penalty)
        if self.prompt.text is None:
            logits[self.prompter.tokenizer.size :] = -torch.inf
        else:
            unfinished, _ = self.decoder.getstate()
            empty = not self.ids and not self.prompt.text
            logits.masked_fill_(self.prompter.forbidden(self.tail, unfinished, empty), -torch.inf)

    def add(self, token: int) -> None:
        self.window.append(token)
        self.cached = self.options.cache
        if len(self.window) > self.prompter.context:  # keep the last half, and prefill that again
            self.cached = False
            del self.window[: -(self.prompter.context // 2)]
        tokenizer = self.prompter.tokenizer
        self.done |= token in tokenizer.ends and not self.options.ignore_end
        if self.done:  # an ended text is still decoded, until its whole batch has ended
            return
        spelling = tokenizer.token_bytes(token).removeprefix(self.tail)
        if spelling or not self.tail:  # the prompt's own last token does not count
            self.ids.append(token)
        self.tail = b""
        self.unread += self.decoder.decode(spelling)  # it holds back an unfinished character
        self.done = len(self.ids) == self.options.tokens
        if found := [self.unread.index(stop) for stop in self.options.stop if stop in self.unread]:
            self.unread = self.unread[: min(found)]
            self.done = True

    def read(self) -> Iterator[str]:
        """The text in pieces. Its end is held back, since a stop text may begin there."""
        held = max(map(len, self.options.stop), default=1) - 1
        while not self.done:
            next(self.loop)
            if piece := self.unread[: -held or None]:
                self.unread = self.unread.removeprefix(piece)
                yield piece
        if self.unread:
            yield self.unread
