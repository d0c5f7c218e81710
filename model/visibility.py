"""Who sees whom. Training, the cache and the inspector's maps all follow from `visible`.

full          window 3, 1 global    sparse, stride 2
x . . . . .   x . . . . .           x . . . . .
x x . . . .   x x . . . .           x x . . . .
x x x . . .   x x x . . .           . x x . . .
x x x x . .   x x x x . .           . x x x . .
x x x x x .   x . x x x .           . x . x x .
x x x x x x   x . . x x x           . x . x x x

A new variant is a class here and a name in VARIANTS. It needs only `sees`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # --help and the plan read this file, and must not wait for torch
    from torch import Tensor


Config = Any  # a ModelConfig, which imports this file


def visible(config: Config, query: Tensor, key: Tensor) -> Tensor:
    """May the query at one position see the key at another? The two broadcast."""
    return (key <= query) & config.variant.sees(config, query, key)


class Variant:
    """Full attention, and what the other variants start from."""

    softmax = True

    def settings(self, context: int) -> dict[str, int]:
        """The --model.* settings that this variant reads, with their defaults."""
        return {}

    def sees(self, config: Config, query: Tensor, key: Tensor) -> Tensor | bool:
        """Which of the keys up to the query are in view. A plain True means all of them."""
        return True

    def slot(self, config: Config, key: Tensor) -> Tensor:
        """Where the cache keeps a key. It may replace one that no later query will see."""
        return key

    def reach(self, config: Config) -> int:
        """About how many keys a query reads, to plan time and memory by."""
        return config.context


class Window(Variant):
    def settings(self, context: int) -> dict[str, int]:
        return {"window": max(1, min(256, context // 4)), "global_tokens": 0}

    def sees(self, config: Config, query: Tensor, key: Tensor) -> Tensor:
        return (key > query - config.window) | (key < config.global_tokens)

    def slot(self, config: Config, key: Tensor) -> Tensor:
        ring = config.global_tokens + (key - config.global_tokens) % config.window
        return key.where(key < config.global_tokens, ring)

    def reach(self, config: Config) -> int:
        return config.window + config.global_tokens


class Sparse(Variant):
    def settings(self, context: int) -> dict[str, int]:
        return {"stride": round(context**0.5)}

    def sees(self, config: Config, query: Tensor, key: Tensor) -> Tensor:
        return (key >= query - query % config.stride) | ((key + 1) % config.stride == 0)

    def slot(self, config: Config, key: Tensor) -> Tensor:
        summary = config.stride - 1 + key // config.stride
        return summary.where((key + 1) % config.stride == 0, key % config.stride)

    def reach(self, config: Config) -> int:
        return config.stride + config.context // config.stride


class Linear(Variant):
    """Sees every earlier key, but without a softmax their sums can be carried along."""

    softmax = False

    def reach(self, config: Config) -> int:
        return 64 + config.key_dim  # a chunk of keys, and the sums of all before it


VARIANTS = {"full": Variant(), "window": Window(), "sparse": Sparse(), "linear": Linear()}
