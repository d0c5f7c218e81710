"""From logits to a choice of token."""

import torch
from torch import Tensor

from common.messages import HeedError
from configs.settings import Sampling
from sampling.continuation import Continuation

GREEDY = 1e-6  # dividing by a lower temperature would overflow


def filtered(logits: Tensor, options: Sampling) -> Tensor:
    """Probabilities after temperature, top-k, top-p and min-p, in that order; not renormalised."""
    logits = logits / options.temperature
    if options.top_k and options.top_k < logits.size(-1):
        logits[logits < logits.topk(options.top_k).values[:, -1:]] = -torch.inf
    chances = logits.softmax(-1)
    if options.top_p < 1:
        ranked, ids = chances.sort(descending=True)
        ranked[ranked.cumsum(-1) - ranked > options.top_p] = 0  # the likelier ones make up p
        chances.scatter_(-1, ids, ranked)
    if options.min_p:
        chances[chances < options.min_p * chances.amax(-1, keepdim=True)] = 0
    return chances


def choose_tokens(logits: Tensor, texts: list[Continuation]) -> None:
    """Add a token to each text. Each draws its own random numbers, so batching changes no text."""
    options = texts[0].options
    for row, text in enumerate(texts):
        text.constrain(logits[row])
    if options.temperature < GREEDY:
        tokens = logits.argmax(-1)
    else:
        cumulative = filtered(logits, options).cumsum(-1)
        # Each share is above 0, so the search never lands on a token without probability.
        shares = torch.tensor([[1 - text.random.random()] for text in texts], device=logits.device)
        tokens = torch.searchsorted(cumulative, shares * cumulative[:, -1:]).flatten()
    for text, token in zip(texts, tokens.tolist(), strict=True):
        if token == logits.size(-1):
            raise HeedError("the model's logits are not finite; try --precision fp32")
        text.add(token)
