"""Attention as the textbook writes it. Inspection uses it; fast paths are tested against it.

Queries, keys and values are [..., heads, tokens, size]. A mask is 1 where a query may look.
"""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from model.config import ModelConfig
from model.visibility import visible


def attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """softmax(Q K^T / sqrt(d)) V, and its weights. Keys may come from another sequence."""
    key = per_query_head(key, query)
    value = per_query_head(value, query)
    scores = query @ key.mT / math.sqrt(query.size(-1))  # [..., queries, keys]
    if mask is not None:
        scores = scores.masked_fill(mask == 0, torch.finfo(scores.dtype).min)
    weights = scores.softmax(dim=-1)
    if mask is not None:
        weights = weights.masked_fill(mask == 0, 0)  # a query that may see nothing reads nothing
    return weights @ value, weights


def linear_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The same, with exp(q . k) replaced by positive(q) . positive(k)."""
    key = per_query_head(key, query)
    value = per_query_head(value, query)
    scores = positive(query) @ positive(key).mT
    if mask is not None:
        scores = scores.masked_fill(mask == 0, 0)
    total = scores.sum(dim=-1, keepdim=True)
    weights = scores / total.clamp(min=torch.finfo(total.dtype).tiny)
    return weights @ value, weights


def positive(x: Tensor) -> Tensor:
    return F.elu(x) + 1


def per_query_head(x: Tensor, query: Tensor) -> Tensor:
    """Grouped-query attention: each key/value head serves several neighbouring query heads."""
    if min(x.ndim, query.ndim) < 3 or x.size(-3) >= query.size(-3):
        return x
    return x.repeat_interleave(query.size(-3) // x.size(-3), dim=-3)


def textbook(
    config: ModelConfig, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> tuple[Tensor, Tensor]:
    formula = attention if config.variant.softmax else linear_attention
    return formula(query, key, value, mask)


def by_formula(config: ModelConfig, vectors: Sequence) -> tuple[Tensor, Tensor]:
    """A layer's output from its query, key and value, and the weights that no fast kernel forms."""
    query, key, value = vectors
    mask = causal_mask(config, query.size(2), query.device)
    return textbook(config, query, key, value, mask)


def causal_mask(config: ModelConfig, length: int, device: torch.device | None = None) -> Tensor:
    positions = torch.arange(length, device=device)
    return visible(config, positions[:, None], positions)
