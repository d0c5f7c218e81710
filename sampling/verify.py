"""Is the cache right? Its logits must equal recomputed ones, up to rounding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from common.messages import HeedError
from model.cache import Cache
from model.formula import causal_mask, textbook
from model.gpt import GPT

# For logits up to TYPICAL_LOGIT. Rounding is relative, so larger logits get more room.
TOLERANCES = {"fp32": 1e-4, "fp16": 0.06, "bf16": 0.5, "int8": 0.5}
TYPICAL_LOGIT = 16
SHALLOW = 8  # layers; fp32's tolerance is so close to its rounding that it must grow with more


@dataclass
class Comparison:
    """The largest difference over a series of steps."""

    precision: str = "fp32"
    layers: int = 1
    difference: float = 0.0
    largest_logit: float = 0.0

    def add(self, found: Tensor, expected: Tensor) -> None:
        gaps = (found - expected).abs().where(found != expected, 0).nan_to_num(math.inf)
        gap, logit = torch.stack([gaps.max(), expected.nan_to_num(0, 0, 0).abs().max()]).tolist()
        self.difference = max(self.difference, gap)
        self.largest_logit = max(self.largest_logit, logit)

    @property
    def tolerance(self) -> float:
        depth = max(1, self.layers / SHALLOW) if self.precision == "fp32" else 1
        return TOLERANCES[self.precision] * depth * max(1, self.largest_logit / TYPICAL_LOGIT)

    def require(self, fault: str = "cached and recomputed logits disagree") -> None:
        if self.difference > self.tolerance:
            raise HeedError(f"{fault}: {self}")

    def __str__(self) -> str:
        return (
            f"largest difference {self.difference:.1e}, "
            f"tolerance {self.tolerance:.1e} in {self.precision}"
        )


@torch.no_grad()
def randomise(model: GPT, seed: int = 0) -> GPT:
    """Weights under which attention matters. A new model's zeros would hide every fault."""
    generator = torch.Generator().manual_seed(seed)
    for name, weight in model.named_parameters():
        noise = torch.randn(weight.shape, generator=generator)
        if weight.ndim < 2:
            weight.copy_(1 + 0.2 * noise)
        else:
            weight.copy_(noise if name == "embedding.weight" else noise * weight.size(1) ** -0.5)
    return model.eval()


@torch.inference_mode()
def check_model(model: GPT) -> float:
    """Raise at the first position where the future leaks, or training's logits are not those of
    the formula, which inspection uses, or of the cache."""
    config, context, generator = model.config, model.config.context, torch.Generator()
    ids = torch.randint(config.vocab, (1, context), generator=generator).to(model.device)
    whole, comparison = model(ids)[0], Comparison(layers=config.layers)

    def compare(logits: Tensor, start: int, fault: str) -> None:
        for position, row in enumerate(logits[0], start):
            comparison.add(row, whole[position])
            comparison.require(f"{fault} position {position}")

    for end in range(1, context):
        changed = torch.cat([ids[:, :end], (ids[:, end:] + 1) % config.vocab], 1)
        compare(model(changed)[:, end - 1 : end], end - 1, "the future leaks into")

    mask = causal_mask(config, context, model.device)
    formula = model(ids, attend=lambda _, q, k, v: textbook(config, q, k, v, mask)[0])
    compare(formula, 0, "the textbook formula differs from the fast attention at")

    # Token by token; a prompt and then tokens; and in chunks, as a long text is scored.
    for prompt, size in ((1, 1), (context // 2, 1), (context // 2, 7)):
        cache = Cache(config, 1, context, model.embedding.weight)
        cuts = list(range(prompt, context, size))
        for positions in torch.arange(context, device=model.device)[None].tensor_split(cuts, 1):
            start = int(positions[0, 0])
            logits = model(ids[:, positions[0]], positions, cache.open(positions, start == 0))
            compare(logits, start, "the cache differs at")
    return comparison.difference
