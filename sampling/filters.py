"""From logits to a choice of token."""

import torch
from torch import Tensor

from configs.settings import Sampling

GREEDY = 1e-6  # dividing by a lower temperature would overflow


def filtered(logits: Tensor, how: Sampling) -> Tensor:
    """Probabilities after temperature, top-k, top-p and min-p, in that order; not renormalised."""
    logits = logits / how.temperature
    if how.top_k and how.top_k < logits.size(-1):
        best, ids = logits.topk(how.top_k)
        logits = torch.full_like(logits, -torch.inf).scatter_(-1, ids, best)
    probabilities = logits.softmax(-1)
    if how.top_p < 1:
        ranked, ids = probabilities.sort(descending=True)
        ranked[:, 1:] *= ranked.cumsum(-1)[:, :-1] < how.top_p  # the best always stays
        probabilities = probabilities.scatter(-1, ids, ranked)
    if how.min_p:
        probabilities *= probabilities >= how.min_p * probabilities.amax(-1, keepdim=True)
    return probabilities


def choose(logits: Tensor, how: Sampling, draws: list[float]) -> list[int]:
    """One token a row. Each row brings its own draw from [0, 1), so batching changes no text."""
    if how.temperature < GREEDY:
        return logits.argmax(-1).tolist()
    cumulative = filtered(logits, how).cumsum(-1)
    # 1 - draw is above 0, so the search never lands on a token without probability.
    points = cumulative.new_tensor([[1 - draw] for draw in draws]) * cumulative[:, -1:]
    return [row[0] for row in torch.searchsorted(cumulative, points).tolist()]
