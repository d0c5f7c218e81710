"""From logits to a choice of token."""

import torch
from torch import Tensor

from common.messages import HeedError
from configs.settings import Sampling

GREEDY = 1e-6  # dividing by a lower temperature would overflow


def only(logits: Tensor, tokens: list[int]) -> Tensor:
    """The logits of one text, with no chance left for any other token."""
    ids = torch.tensor(tokens, device=logits.device)
    return torch.full_like(logits, -torch.inf).index_copy_(0, ids, logits[ids])


def filtered(logits: Tensor, options: Sampling) -> Tensor:
    """Probabilities after temperature, top-k, top-p and min-p, in that order; not renormalised."""
    logits = logits / options.temperature
    if options.top_k and options.top_k < logits.size(-1):
        best, ids = logits.topk(options.top_k)
        logits = torch.full_like(logits, -torch.inf).scatter_(-1, ids, best)
    probabilities = logits.softmax(-1)
    if options.top_p < 1:
        ranked, ids = probabilities.sort(descending=True)
        ranked[:, 1:].masked_fill_(ranked.cumsum(-1)[:, :-1] >= options.top_p, 0)  # the best stays
        probabilities = probabilities.scatter(-1, ids, ranked)
    if options.min_p:
        least = options.min_p * probabilities.amax(-1, keepdim=True)
        probabilities = probabilities.masked_fill(probabilities < least, 0)
    return probabilities


def choose(logits: Tensor, options: Sampling, draws: list[float]) -> list[int]:
    """One token a row. Each row brings its own draw from [0, 1), so batching changes no text."""
    if options.temperature < GREEDY:
        return logits.argmax(-1).tolist()
    cumulative = filtered(logits, options).cumsum(-1)
    # 1 - draw is above 0, so the search never lands on a token without probability.
    shares = torch.tensor([[1 - draw] for draw in draws])
    shares = shares.to(logits.device, non_blocking=logits.is_cuda)
    found = torch.searchsorted(cumulative, shares * cumulative[:, -1:])
    tokens = found[:, 0].tolist()  # the one wait for the device in a step
    if max(tokens) >= logits.size(-1):
        raise HeedError("the model's logits are not finite; try --precision fp32")
    return tokens
