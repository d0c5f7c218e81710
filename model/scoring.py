"""Quality: the loss on a text, per token and per byte."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model.attention import Attend
from model.gpt import GPT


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


@torch.no_grad()
def total_loss(model: GPT, tokens: np.ndarray, attend: Attend | None = None) -> float:
    training, nats = model.training, 0.0
    model.eval()
    # Tokens and logits at once. A long window's logits would not fit in memory.
    at_once, logits = (2**11, 2**20) if model.device.type == "cpu" else (2**15, 2**26)
    rows = max(128, logits // model.config.vocab)
    for inputs, targets in windows(tokens, model.config.context, at_once):
        features = model.features(inputs.to(model.device), attend=attend).flatten(0, 1)
        parts = zip(
            features.split(rows), targets.to(model.device).flatten().split(rows), strict=True
        )
        for x, y in parts:  # as numbers: small tensors, kept, would pin the logits' memory
            nats += F.cross_entropy(model.head(x).float(), y, reduction="sum").item()
    model.train(training)
    return nats


def windows(tokens: np.ndarray, context: int, at_once: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of inputs and targets, and last the shorter window that is left over."""
    whole = (len(tokens) - 1) // context * context
    edges = [*range(0, whole, context * max(1, at_once // context)), whole, len(tokens) - 1]
    for start, end in zip(edges, edges[1:], strict=False):
        if end > start:
            ids = torch.from_numpy(np.array(tokens[start : end + 1], np.int64))
            length = min(context, end - start)
            yield ids[:-1].view(-1, length), ids[1:].view(-1, length)
