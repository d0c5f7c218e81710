"""A sampled softmax. On a CPU, scoring the whole vocabulary would take most of a step."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.func import functional_call

from data.batches import Windows
from model.gpt import GPT, evaluating
from training.schedule import Schedule

OTHERS = 0.1  # the share that is scored of the tokens that are no target
UNTIL = 0.95  # the share of the run; the rest scores every token
ROUNDED = 128  # a product of a new shape has to be planned, so there should be few


class SampledSoftmax:
    """Scores a step's targets, and a few of the other tokens, which stand in for the rest."""

    def __init__(self, loss: Callable[..., Tensor], windows: Windows, schedule: Schedule) -> None:
        self.loss, self.windows, self.schedule = loss, windows, schedule
        self.candidates = functools.lru_cache(1)(self.draw)

    def draw(self, step: int) -> tuple[Tensor, Tensor]:
        """The tokens, and the log of how many each stands for. The same on every rank."""
        settings = self.schedule.settings
        vocab, batch = (
            settings.model.vocab,
            self.windows.take(step * settings.batch, settings.batch),
        )
        priority = np.random.default_rng([settings.seed, step, 2]).random(vocab)
        priority[batch] = -1
        present = int((priority < 0).sum())
        count = min(vocab, ROUNDED * math.ceil((present + OTHERS * (vocab - present)) / ROUNDED))
        offsets = torch.zeros(count)
        offsets[present:] = math.log(max(1, vocab - present) / max(1, count - present))
        return torch.from_numpy(priority.argsort(kind="stable")[:count]), offsets

    def __call__(self, model: GPT, inputs: Tensor, targets: Tensor) -> Tensor:
        tokens, offsets = self.candidates(self.schedule.step)
        if self.schedule.progress > UNTIL or len(tokens) > 0.7 * model.config.vocab:
            return self.loss(model, inputs, targets)
        columns = tokens.new_empty(model.config.vocab)
        columns[tokens] = torch.arange(len(tokens))

        def narrowed(inputs: Tensor, **options: Any) -> Tensor:
            logits = with_head(model, model.head.weight.index_select(0, tokens), inputs, **options)
            return logits + offsets.type_as(logits)

        return self.loss(narrowed, inputs, columns[targets])


def with_head(model: GPT, weight: Tensor, inputs: Tensor, **options: Any) -> Tensor:
    return functional_call(model, {"head.weight": weight}, inputs, options, tie_weights=False)


def can_sample(model: GPT) -> bool:
    """Is each logit made from its own row of the head alone? A user's network may mix them."""
    with evaluating(model):
        try:
            weight, ids = torch.randn_like(model.head.weight), torch.arange(2)[None]
            some = torch.randperm(len(weight))[: len(weight) // 2]
            wanted = with_head(model, weight, ids)[..., some]
            return torch.allclose(with_head(model, weight[some], ids), wanted, 0.02, 0.02)
        except (AttributeError, IndexError, RuntimeError):  # such as a bias for each token
            return False
