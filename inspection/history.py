"""When the heads formed, from the scores that training logged."""

from dataclasses import dataclass
from typing import Any

import torch

from inspection.heads import CUT_OFF, PATTERNS, Scores, rounded


@dataclass
class History:
    steps: list[int]
    scores: Scores  # each [time, layer, head]
    validations: list[tuple[int, float]]  # step, bits per byte

    @classmethod
    def of(cls, metrics: list[dict[str, Any]]) -> "History":
        lines = [line for line in metrics if "heads" in line]
        scores = {name: torch.tensor([line["heads"][name] for line in lines]) for name in PATTERNS}
        validations = [
            (line["step"], line["bits_per_byte"]) for line in lines if "bits_per_byte" in line
        ]
        return cls([line["step"] for line in lines], scores, validations)

    def formed(self, pattern: str) -> list[tuple[int, str]]:
        """The step from which each head has stayed above the cut-off, earliest first."""
        stays = (self.scores[pattern] >= CUT_OFF).flip(0).cumprod(0).sum(0)
        heads = stays.nonzero().tolist()
        return sorted(
            (self.steps[-int(stays[layer, head])], f"{layer}.{head}") for layer, head in heads
        )

    def numbers(self) -> dict[str, Any]:
        return {"steps": self.steps, "validations": self.validations, **rounded(self.scores)}
