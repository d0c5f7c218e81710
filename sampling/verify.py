"""Is the cache right? Its logits must equal recomputed ones, up to rounding."""

import itertools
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
DISAGREE = "cached and recomputed logits disagree"


@dataclass
class Comparison:
    """The largest difference over a series of steps."""

    precision: str
    layers: int
    steps: int = 0
    difference: float = 0.0
    tolerance: float = 0.0

    def check(self, found: Tensor, expected: Tensor, fault: str = DISAGREE) -> None:
        gaps = (found - expected).abs().where(found != expected, 0)  # a network may give -inf
        difference = gaps.nan_to_num(torch.inf).max().item()
        largest = expected.nan_to_num(0, 0, 0).abs().max().item()
        tolerance = TOLERANCES[self.precision] * max(1, largest / TYPICAL_LOGIT)
        if self.precision == "fp32":
            tolerance *= max(1, self.layers / SHALLOW)
        self.steps += 1
        self.difference = max(self.difference, difference)
        self.tolerance = max(self.tolerance, tolerance)
        if self.difference > self.tolerance:
            raise HeedError(f"{fault}: {self}")

    def __str__(self) -> str:
        return f"largest difference {self.difference:.1e}, tolerance {self.tolerance:.1e}"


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
    config = model.config
    context = config.context
    ids = torch.randint(config.vocab, (1, context), generator=torch.Generator()).to(model.device)
    whole = model(ids)[0]
    comparison = Comparison("fp32", config.layers)

    def compare(logits: Tensor, start: int, fault: str) -> None:
        for position, row in enumerate(logits[0], start):
            comparison.check(row, whole[position], f"{fault} position {position}")

    for end in range(1, context):
        changed = torch.cat([ids[:, :end], (ids[:, end:] + 1) % config.vocab], 1)
        compare(model(changed)[:, end - 1 : end], end - 1, "the future leaks into")

    mask = causal_mask(config, context, model.device)
    formula = model(ids, attend=lambda _, q, k, v: textbook(config, q, k, v, mask)[0])
    compare(formula, 0, "the textbook formula differs from the fast attention at")

    # Token by token; a prompt and then tokens; and in chunks, as a long text is scored.
    for prompt, size in ((1, 1), (context // 2, 1), (context // 2, 7)):
        cache = Cache(config, 1, context, model.embedding.weight)
        for start, end in itertools.pairwise([0, *range(prompt, context, size), context]):
            positions = torch.arange(start, end, device=model.device)[None]
            logits = model(ids[:, start:end], positions, cache.open(positions, start == 0))
            compare(logits, start, "the cache differs at")
    return comparison.difference
