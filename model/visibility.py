"""Who sees whom. Training masks, the cache and the inspection maps all follow from `visible`.

full          window 3, 1 global    sparse, stride 2
x . . . . .   x . . . . .           x . . . . .
x x . . . .   x x . . . .           x x . . . .
x x x . . .   x x x . . .           . x x . . .
x x x x . .   x x x x . .           . x x x . .
x x x x x .   x . x x x .           . x . x x .
x x x x x x   x . . x x x           . x . x x x
"""

import torch
from torch import Tensor

from configs.settings import ModelConfig


def visible(config: ModelConfig, query: Tensor, key: Tensor) -> Tensor:
    """May the query at one position see the key at another? The two broadcast."""
    if config.attention in ("full", "linear"):
        return key <= query
    return (key <= query) & ((key >= first_local(config, query)) | shared(config, key))


def first_local(config: ModelConfig, query: Tensor) -> Tensor:
    """Where the unbroken run of keys that ends at the query begins."""
    if config.attention == "window":
        return (query - config.window + 1).clamp(min=0)
    return query - query % config.stride


def shared(config: ModelConfig, key: Tensor) -> Tensor:
    """Does this key stay in view of every later query?"""
    if config.attention == "sparse":
        return key % config.stride == config.stride - 1
    return key < config.global_tokens


def causal_mask(config: ModelConfig, length: int, device: torch.device | None = None) -> Tensor:
    positions = torch.arange(length, device=device)
    return visible(config, positions[:, None], positions)


def slot(config: ModelConfig, key: Tensor) -> Tensor:
    """Where the cache keeps a key. It takes the place only of one that has gone out of view."""
    if config.attention == "window":
        ring = config.global_tokens + (key - config.global_tokens) % config.window
        return torch.where(shared(config, key), key, ring)
    if config.attention == "sparse":
        summary = config.stride - 1 + key // config.stride
        return torch.where(shared(config, key), summary, key % config.stride)
    return key
