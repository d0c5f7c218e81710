"""One attention layer, forward and backward, at long contexts: time and memory of each variant."""

import itertools
from collections.abc import Callable
from typing import Any

import torch

from benchmarks.common import race, verdict
from model.attention import Attention
from model.config import ModelConfig

VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "window": {"attention": "window", "window": 256},
    "sparse": {"attention": "sparse", "stride": 128},
    "linear": {"attention": "linear"},
}


def layer_pass(
    variant: str, length: int, device: str = "cpu", width: int = 256
) -> Callable[[], None]:
    config = ModelConfig(
        width=width, heads=width // 64, context=length, qk_norm=False, **VARIANTS[variant]
    )
    dtype = torch.float32 if device == "cpu" else torch.bfloat16
    layer = Attention(config).to(device, dtype)
    x = torch.randn(1, length, width, device=device, dtype=dtype, requires_grad=True)
    return lambda: layer(x).sum().backward()


def tensor_memory(variant: str, length: int) -> int:
    """The peak of live tensors, from the profiler's record of allocations."""
    with torch.profiler.profile(profile_memory=True) as profile:
        layer_pass(variant, length)()
    assert profile.profiler
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return max(itertools.accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


def main() -> None:
    seconds = race({variant: layer_pass(variant, 16_384) for variant in VARIANTS}, rounds=3)
    print(
        "16,384 tokens:",
        ", ".join(f"{name} {1e3 * value:,.0f} ms" for name, value in seconds.items()),
    )
    for variant, target in {"window": 8, "sparse": 4, "linear": 8}.items():
        verdict(f"{variant} over full", seconds["full"] / seconds[variant], target)
    print("from 1,600 to 16,000 tokens:")
    for variant in ("window", "linear"):
        both = race(
            {str(length): layer_pass(variant, length) for length in (1600, 16_000)}, rounds=9
        )
        verdict(f"{variant}, growth in time", both["16000"] / both["1600"], 13, at_most=True)
        growth = tensor_memory(variant, 16_000) / tensor_memory(variant, 1600)
        verdict(f"{variant}, growth in memory", growth, 13, at_most=True)


if __name__ == "__main__":
    main()
