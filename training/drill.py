"""The copying drill: rows of random tokens that repeat, from which a model learns to copy.

It acts on the rows, the rate and the embedding, and all of that is here.
"""

import numpy as np
import torch
from torch.optim import Optimizer

from configs import Settings
from data.batches import IGNORED
from model.gpt import GPT

# It begins in short windows: in a long one, attention is slow to find the copy.
SHORT_STEPS = 55
SHORT_WINDOW = 16
# Then, up to this step, it takes a share of the rows at their full length.
MIXED_STEPS = 100
MIXED_SHARE = 1 / 4
MOST_OF_A_RUN = 1 / 3
COMMON_TOKENS = 1024
RATE = 2  # times the usual rate: the heads then form in half the steps

Rows = tuple[np.ndarray, np.ndarray]  # inputs and targets


@torch.no_grad()
def prepare_embedding(model: GPT) -> None:
    """Add one vector to every embedding. A head needs it to attend by position alone."""
    table = model.embedding.weight
    table += table.std() * torch.randn(table.size(1))


def adjust_update(model: GPT, optimizer: Optimizer) -> None:
    """For a step that is all drill. Its tokens would spoil what the embedding knows of the text."""
    model.embedding.weight.grad = None
    for group in optimizer.param_groups:
        group["lr"] *= RATE


class Drill:
    def __init__(self, settings: Settings, counts: np.ndarray) -> None:
        self.settings = settings
        self.common = np.argsort(-counts)[:COMMON_TOKENS]

    def mix(
        self, rows: Rows, step: int, progress: float, generator: np.random.Generator
    ) -> tuple[Rows, bool]:
        """The batch with the drill's rows in it, and whether it is all drill."""
        if not self.settings.copying:
            return rows, False
        inputs, targets = rows
        count, length = inputs.shape
        under_way = progress < MOST_OF_A_RUN
        if under_way and step < SHORT_STEPS:
            length = min(SHORT_WINDOW, length)
            return self.repeats(inputs.size // length, length, generator), True
        share = self.settings.echo
        if under_way and step < MIXED_STEPS:
            share = max(share, MIXED_SHARE)
        if share:
            chosen = np.flatnonzero(generator.random(count) < share)
            inputs[chosen], targets[chosen] = self.repeats(len(chosen), length, generator)
        return rows, False

    def repeats(self, count: int, length: int, generator: np.random.Generator) -> Rows:
        """Random common tokens, repeated to fill each row. Only the repeats are scored."""
        periods = 1 + generator.integers(length // 8, length * 2 // 3 + 1, (count, 1))
        strings = generator.choice(self.common, (count, length))
        ids = np.take_along_axis(strings, np.arange(length + 1) % periods, 1)
        return ids[:, :-1], np.where(np.arange(length) < periods, IGNORED, ids[:, 1:])
