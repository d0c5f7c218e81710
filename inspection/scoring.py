"""Quality: the loss on a text, per token and per byte."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from model.cache import Cache
from model.gpt import GPT, evaluating
from model.kernels import Attend
from tuning.training import tuned

MOST_LOGITS = 2**26  # from one pass: 256 MB


@dataclass(frozen=True)
class Score:
    bits_per_byte: float  # compares across tokenizers
    loss: float  # nats per token
    tokens: int
    bytes: int


def score(model: GPT, tokens: np.ndarray, size: int) -> Score:
    """Score each token after the first, in consecutive windows. They stand for `size` bytes."""
    total, count = total_nats(model, tokens), len(tokens) - 1
    return Score(total / size / math.log(2), total / count, count, size)


def total_nats(model: GPT, tokens: np.ndarray, attend: Attend | None = None) -> float:
    at_once = 2**11 if model.device.type == "cpu" else 2**15
    with evaluating(model), tuned(model.device, compiled=False):
        batches = windows(tokens, model.config.context, at_once)
        return sum(nats(model, *batch, attend).item() for batch in batches)


def nats(model: GPT, inputs: Tensor, targets: Tensor, attend: Attend | None = None) -> Tensor:
    """The summed loss on a batch of windows, whose logits need not fit in memory at once."""
    inputs, targets = inputs.to(model.device), targets.to(model.device).flatten()
    total, done = torch.zeros((), device=model.device), 0
    for logits in logits_in_parts(model, inputs, attend):
        for part in logits.flatten(0, 1).split(max(1, MOST_LOGITS // 8 // logits.size(-1))):
            start, done = done, done + len(part)
            total += F.cross_entropy(part.float(), targets[start:done], reduction="sum")
    return total


def logits_in_parts(model: GPT, inputs: Tensor, attend: Attend | None) -> Iterator[Tensor]:
    """Several windows at a time; or where one is too long for that, through the cache."""
    length, most = inputs.size(1), max(2, MOST_LOGITS // model.config.vocab)
    if length <= most or attend:
        for rows in inputs.split(max(1, most // length)):
            yield model(rows, attend=attend)
        return
    device, like = model.device.type, next(model.parameters()).data
    if torch.is_autocast_enabled(device):
        like = like.new_empty(0, dtype=torch.get_autocast_dtype(device))
    cache = Cache(model.config, 1, length, like)
    for row in inputs:
        for start in range(0, length, most):
            chunk = torch.arange(start, min(length, start + most), device=like.device)[None]
            yield model(row[chunk], positions=chunk, attend=cache.open(chunk, restart=start == 0))


def windows(tokens: np.ndarray, context: int, at_once: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Batches of inputs and targets, and last the shorter window that is left over."""
    whole = (len(tokens) - 1) // context * context
    edges = [*range(0, whole, context * max(1, at_once // context)), whole, len(tokens) - 1]
    for start, end in zip(edges, edges[1:], strict=False):
        if end > start:
            ids = torch.from_numpy(np.array(tokens[start : end + 1], np.int64))
            length = min(context, end - start)
            yield ids[:-1].view(-1, length), ids[1:].view(-1, length)
