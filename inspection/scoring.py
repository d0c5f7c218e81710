"""The loss on a text of any length, in bounded memory."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data.batches import longest, padded, spans
from model.gpt import GPT, evaluating
from model.kernels import Attend
from tuning.training import best_kernel

MOST_LOGITS = 2**26  # from one pass: 256 MB
CPU_LOGITS = 2**22  # a CPU is quickest on logits that fit its cache
ACTIVATIONS = 16  # numbers that a block holds for a token, in multiples of the width


def total_nats(
    model: GPT,
    tokens: np.ndarray,
    attend: Attend | None = None,
    opening: int | None = None,
    share: slice = slice(None),
) -> float:
    """The loss of every token but the first, summed. Each item, from its `opening`, is alone."""
    config = model.config
    rows = spans(tokens, config.context, opening)
    room = CPU_LOGITS if model.device.type == "cpu" else MOST_LOGITS
    per_token = max(config.vocab, ACTIVATIONS * config.width)
    count = 1 + room // per_token // longest(rows)
    rows = rows[share]
    size = MOST_LOGITS // config.vocab  # tokens whose logits are held at once
    total = 0.0
    with evaluating(model):
        for first in range(0, len(rows), count):
            some = rows[first : first + count]
            batch = padded(tokens, some, longest(some))
            inputs, targets = (torch.from_numpy(ids).to(model.device) for ids in batch)
            parts = logits_in_parts(model, inputs, attend or best_kernel(model, inputs), size)
            for logits, wanted in zip(parts, targets.split(size, 1), strict=True):
                logits = logits.flatten(0, 1).float()
                total += F.cross_entropy(logits, wanted.flatten(), reduction="sum").item()
    return total


def logits_in_parts(model: GPT, inputs: Tensor, attend: Attend, size: int) -> Iterable:
    """For a long window, the blocks run once, and the head on `size` tokens at a time."""
    if inputs.size(1) > size:
        outputs = []
        with model.blocks[-1].register_forward_hook(lambda _, __, x: outputs.append(x)):
            last = model(inputs, attend=attend, last_only=True)
        head = nn.Sequential(model.norm, model.head)
        if torch.equal(head(outputs[-1][:, -1:]), last):  # a user's network may do more
            return map(head, outputs[-1].split(size, 1))
    return model(inputs, attend=attend).split(size, 1)
