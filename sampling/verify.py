"""Is the cache right? Its logits must equal recomputed ones, up to rounding."""

from dataclasses import dataclass

import torch
from torch import Tensor

from common.messages import HeedError
from model.cache import Cache
from model.formula import by_formula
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
    """Raise at the first position where another way to compute the logits differs from training."""
    config = model.config
    context = config.context
    ids = torch.randint(config.vocab, (1, context), generator=torch.Generator()).to(model.device)
    trained = model(ids)[0]
    formula = model(ids, attend=lambda _, *vectors: by_formula(config, vectors)[0])[0]
    # One cache is filled token by token. The other holds a prompt of all the earlier tokens.
    stepped, prompted = (Cache(config, 1, context, model.embedding.weight) for _ in range(2))
    comparison = Comparison("fp32", config.layers)
    for position in range(context):
        prefix = ids[:, : position + 1]
        positions = torch.tensor([[position]], device=model.device)
        steps = [
            model(prefix[:, -1:], positions, cache.open_step(positions))[0, 0]
            for cache in (stepped, prompted)
        ]
        without_future = model(prefix, attend=prompted.open_prompt(position + 1))
        found = {
            "the future leaks into": without_future[0, -1],
            "the textbook formula differs from the fast attention at": formula[position],
            "the cache differs at": torch.stack(steps),
        }
        for fault, logits in found.items():
            comparison.check(logits, trained[position], f"{fault} position {position}")
    return comparison.difference
