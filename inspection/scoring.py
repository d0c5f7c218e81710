"""Quality: the loss on a text, per token and per byte."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model.gpt import GPT, evaluating
from model.kernels import Attend


@dataclass(frozen=True)
class Score:
    bits_per_byte: float  # compares across tokenizers
    loss: float  # nats per token
    tokens: int
    bytes: int


def score(model: GPT, tokens: np.ndarray, size: int) -> Score:
    """Score each token after the first, in consecutive windows. They stand for `size` bytes."""
    nats = total_loss(model, tokens)
    return Score(nats / size / math.log(2), nats / (len(tokens) - 1), len(tokens) - 1, size)


def total_loss(model: GPT, tokens: np.ndarray, attend: Attend | None = None) -> float:
    at_once = 2**11 if model.device.type == "cpu" else 2**15
    with evaluating(model):
        batches = windows(tokens, model.config.context, at_once)
        return sum(nats(model, *batch, attend).item() for batch in batches)


def nats(model: GPT, inputs: Tensor, targets: Tensor, attend: Attend | None = None) -> Tensor:
    logits = model(inputs.to(model.device), attend=attend).flatten(0, 1).float()
    return F.cross_entropy(logits, targets.to(model.device).flatten(), reduction="sum")


def windows(tokens: np.ndarray, context: int, at_once: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of inputs and targets, and last the shorter window that is left over."""
    whole = (len(tokens) - 1) // context * context
    edges = [*range(0, whole, context * max(1, at_once // context)), whole, len(tokens) - 1]
    for start, end in zip(edges, edges[1:], strict=False):
        if end > start:
            ids = torch.from_numpy(np.array(tokens[start : end + 1], np.int64))
            length = min(context, end - start)
            yield ids[:-1].view(-1, length), ids[1:].view(-1, length)
