"""What `heed.load` returns."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.messages import HeedError, notice, progress_bar
from common.options import as_list, checked
from configs import Reading
from data.corpus import read_tokens
from inspection.heads import Subject
from inspection.report import Report
from inspection.scoring import total_nats
from model.kernels import causal_attention
from sampling.prompts import Prompt


@dataclass(frozen=True)
class Score:
    bits_per_byte: float  # compares across tokenizers
    loss: float  # nats per token
    tokens: int
    bytes: int


class LanguageModel(Subject):
    """A sampler that can also be scored and inspected."""

    def evaluate(self, *sources: Any, **reading: Any) -> Score:
        """Each source is a name or a path, or a list of them."""
        options: dict = {"lines": self.prompter.lines} | checked(Reading, reading)
        tokens, size = read_tokens(as_list(sources), Reading(**options), self.tokenizer)
        nats = total_nats(self.model, tokens, opening=self.opening)
        count = len(tokens) - 1  # nothing predicts the first
        return Score(nats / size / math.log(2), nats / count, count, size)

    def attention(self, text: str, generate: int = 0, layer: int | None = None) -> Report:
        """The maps of all layers or of one, over the text and `generate` greedy tokens more."""
        return Report(self, self.inspected(text or "", generate), layer)

    def ablate(self, text: str | None = None, generate: int = 0) -> tuple[float, Tensor]:
        """The loss, and its change [layer, head] when a head's output is replaced by its mean."""
        config = self.model.config
        tokens = np.array(self.inspected(text, generate))
        count = len(tokens) - 1
        if not count:
            raise HeedError("ablation needs a text of at least two tokens")

        def without_head(layer: int, *vectors: Tensor) -> Tensor:
            output = causal_attention(config, *vectors)
            if layer == target:
                output[:, head] = output[:, head].mean((0, 1))
            return output

        base = total_nats(self.model, tokens, opening=self.opening)
        changes = torch.zeros(config.layers, config.heads)
        with progress_bar("ablating", changes.numel()) as advance:
            for target, head in np.ndindex(changes.shape):
                nats = total_nats(self.model, tokens, without_head, self.opening)
                changes[target, head] = nats - base
                advance(1, f"head {target}.{head}")
        return base / count, changes / count

    def inspected(self, text: str | None, generate: int) -> list[int]:
        """The text's tokens, and `generate` more, as greedy sampling would choose them."""
        if generate:
            prompt = self.prompter.encode(text or "")
        elif text:
            prompt = Prompt(text, self.prompter.tokens(text))
        elif text is None:
            return self.reference[0]
        else:
            raise HeedError("there is no text to inspect; give some, or --generate N")
        if prompt.length + generate > self.context:
            raise HeedError(
                f"that makes {prompt.length + generate:,} tokens, and the model's context is "
                f"{self.context:,}; shorten the text, or raise --context"
            )
        ids = prompt.ids
        if text and self.run and (self.counts[ids] == 0).sum() > len(ids) / 2:
            notice("most of these tokens never occurred in training, so their maps mean little")
        if generate:
            ids = self.completed(prompt, tokens=generate, temperature=0).window
            if ids[-1] in self.tokenizer.ends:
                ids.pop()
        return ids
