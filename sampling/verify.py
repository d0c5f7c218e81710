"""Is the cache right? Its logits must equal recomputed ones, up to rounding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from common.messages import HeedError
from model.gpt import GPT
from sampling.predictors import Predictor

# For logits up to TYPICAL_LOGIT. Rounding is relative, so larger logits get more room.
TOLERANCES = {"fp32": 1e-4, "fp16": 0.06, "bf16": 0.5, "int8": 0.5}
TYPICAL_LOGIT = 16


@dataclass
class Comparison:
    """The largest difference over a series of steps."""

    precision: str
    difference: float = 0.0
    largest_logit: float = 0.0

    def add(self, cached: Tensor, recomputed: Tensor) -> None:
        gap = (cached - recomputed).abs().nan_to_num(math.inf).max().item()
        self.difference = max(self.difference, gap)
        self.largest_logit = max(
            self.largest_logit, recomputed.nan_to_num(0, 0, 0).abs().max().item()
        )

    @property
    def tolerance(self) -> float:
        return TOLERANCES[self.precision] * max(1, self.largest_logit / TYPICAL_LOGIT)

    @property
    def passed(self) -> bool:
        return self.difference <= self.tolerance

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
    """Raise at the first position where the future leaks or the cache differs."""
    config, generator = model.config, torch.Generator().manual_seed(0)
    ids = torch.randint(config.vocab, (1, config.context), generator=generator).to(model.device)
    whole, comparison = model(ids)[0].float(), Comparison("fp32")
    for position in range(config.context - 1):
        other = torch.cat([ids[:, : position + 1], (ids[:, position + 1 :] + 1) % config.vocab], 1)
        comparison.add(model(other)[0, position].float(), whole[position])
        if not comparison.passed:
            raise HeedError(f"the future leaks into position {position}: {comparison}")
    for prompt in (1, config.context // 2):
        predictor = Predictor(model, 1, config.context)
        for length in range(prompt, config.context + 1):
            cached = predictor([ids[0, :length].tolist()], [0] if length == prompt else [])
            comparison.add(cached[0], whole[length - 1])
            if not comparison.passed:
                raise HeedError(f"the cache differs at position {length - 1}: {comparison}")
    return comparison.difference
