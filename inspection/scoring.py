"""Quality: the loss on a text, per token and per byte."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from data.batches import cuts, padded
from model.cache import Cache
from model.gpt import GPT, evaluating
from model.kernels import Attend
from tuning.training import best_kernel

MOST_LOGITS = 2**26  # from one pass: 256 MB
CPU_LOGITS = 2**22  # a CPU is quickest on logits that fit its cache


@dataclass(frozen=True)
class Score:
    bits_per_byte: float  # compares across tokenizers
    loss: float  # nats per token
    tokens: int
    bytes: int


def score(model: GPT, tokens: np.ndarray, size: int, opening: int | None = None) -> Score:
    """Score each token after the first, in consecutive windows. They stand for `size` bytes."""
    total, count = total_nats(model, tokens, opening=opening), len(tokens) - 1
    return Score(total / size / math.log(2), total / count, count, size)


def total_nats(
    model: GPT,
    tokens: np.ndarray,
    attend: Attend | None = None,
    opening: int | None = None,
    share: slice = slice(None),
) -> float:
    """With --lines, each item begins with `opening` and is scored alone."""
    config, edges = model.config, cuts(tokens, model.config.context, opening)
    rows = [tokens[start : end + 1] for start, end in itertools.pairwise(edges)][share]
    logits = CPU_LOGITS if model.device.type == "cpu" else MOST_LOGITS
    count = 1 + logits // max(config.vocab, 16 * config.width) // np.diff(edges).max()
    total = 0.0
    with evaluating(model):
        for first in range(0, len(rows), count):
            batch = padded(rows[first : first + count])
            inputs, targets = (torch.from_numpy(ids).to(model.device) for ids in batch)
            for part, columns in logits_in_parts(model, inputs, attend):
                wanted = targets[:, columns].flatten()
                total += F.cross_entropy(part.flatten(0, 1).float(), wanted, reduction="sum").item()
    return total


def logits_in_parts(
    model: GPT, inputs: Tensor, attend: Attend | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Logits and their positions. A window too long for one pass goes through the cache."""
    positions = torch.arange(inputs.size(1), device=model.device)
    parts = positions.split(max(2, MOST_LOGITS // model.config.vocab))
    if attend or len(parts) == 1:
        yield model(inputs, attend=attend or best_kernel(model, inputs)), positions
        return
    like = model.embedding.weight
    if torch.is_autocast_enabled(model.device.type):
        like = like.new_empty(0, dtype=torch.get_autocast_dtype(model.device.type))
    cache = Cache(model.config, 1, len(positions), like)
    for part in parts:
        attend = cache.open(part[None], restart=part is parts[0])
        yield model(inputs[:, part], part[None], attend), part
