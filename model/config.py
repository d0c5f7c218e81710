"""The shape of the network. Each field is also a --model.* flag."""

from dataclasses import dataclass
from typing import Literal

from common.messages import HeedError
from common.options import option
from model.visibility import VARIANTS, Variant

WIDE = 256  # from this width up, the feed-forward layer is as large as Llama's


def usual_feed_forward(width: int) -> int:
    if width < WIDE:
        return 2 * width
    return 32 * round(width / 12)  # Llama's 8/3 of the width, in steps of 32


@dataclass(frozen=True)
class ModelConfig:
    """A size left at None follows from the others."""

    layers: int = option(2, "transformer blocks", 1, 1024)
    width: int = option(64, "size of the residual stream", 2, 2**16)
    heads: int = option(4, "query heads in a layer", 1, 1024)
    kv_heads: int = option(None, "key/value heads, shared by groups of query heads", 1)
    key_dim: int = option(None, "size of a query or key (default: width / heads)", 2, 4096)
    value_dim: int = option(None, "size of a value (default: key_dim)", 1, 4096)
    feed_forward: int = option(None, "hidden size of the feed-forward layer", 1)
    context: int = option(128, "tokens that the model sees at once", 2, 2**24)
    dropout: float = option(0.0, "dropout on the residual branches", 0, 0.99)
    positions: Literal["rope", "sinusoidal", "none"] = option("rope", "how order is encoded")
    attention: str = option("full", f"who sees whom: {', '.join(VARIANTS)}")
    window: int = option(None, "window attention: keys in view, the current one included", 1)
    global_tokens: int = option(None, "window attention: first tokens that stay in view", 0)
    stride: int = option(None, "sparse attention: size of a block", 1)
    qk_norm: bool = option(True, "normalise queries and keys")
    tied: bool = option(False, "use the embedding matrix as the output head")
    rope_base: float = option(10_000.0, "longest wavelength of the positions, over 2 pi", 1)
    norm_eps: float = option(1e-6, "RMSNorm's epsilon", 1e-12, 1)
    vocab: int = 256  # set by the tokenizer

    @property
    def variant(self) -> Variant:
        return VARIANTS[self.attention]

    def __post_init__(self) -> None:
        if self.attention not in VARIANTS:
            names = ", ".join(VARIANTS)
            raise HeedError(
                f"--model.attention must be one of {names}, not {self.attention!r}; "
                "put a variant of your own into heed.VARIANTS first"
            )
        if self.key_dim is None and self.width % self.heads:
            raise HeedError(
                f"--model.width {self.width} is not a multiple of --model.heads {self.heads}; "
                "change one, or set --model.key_dim"
            )
        key_dim = self.key_dim or self.width // self.heads
        defaults = self.variant.settings(self.context) | {
            "kv_heads": self.heads,
            "key_dim": key_dim,
            "value_dim": key_dim,
            "feed_forward": usual_feed_forward(self.width),
        }
        for name, value in defaults.items():
            if getattr(self, name) is None:
                object.__setattr__(self, name, value)
        if self.heads % self.kv_heads:
            raise HeedError(f"--model.kv_heads must divide --model.heads, which is {self.heads}")
        if self.positions == "rope" and key_dim % 2:
            raise HeedError(f"RoPE rotates pairs: --model.key_dim must be even, not {key_dim}")
        for kind, variant in VARIANTS.items():
            for name in variant.settings(self.context).keys() - defaults.keys():
                if getattr(self, name):
                    raise HeedError(f"--model.{name} needs --model.attention {kind}")
