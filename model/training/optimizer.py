"""One optimizer for the whole model: Muon for the blocks' matrices, AdamW for the rest."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from configs.settings import Settings
from model.gpt import GPT

MOMENTUM = 0.93
# Each row is an odd quintic that pushes singular values toward 1; the first is the steepest.
QUINTICS = [(5.3, -13.5, 9.6), (3.6, -3.9, 1.2), (2.5, -1.9, 0.5)]


def orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz: keep each matrix's singular vectors, and bring its singular values near 1."""
    tall = matrices.size(1) > matrices.size(2)
    x = matrices.mT if tall else matrices
    x = x / (1.01 * x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for a, b, c in QUINTICS:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.mT if tall else x


class MuonAdamW(torch.optim.Optimizer):
    """Lightning's automatic optimisation takes a single optimizer, so the two share one."""

    def __init__(self, model: GPT, settings: Settings) -> None:
        self.dtype = torch.bfloat16 if settings.precision == "bf16" else torch.float32
        shapes = defaultdict(list)
        for weight in model.blocks.parameters():
            if weight.ndim == 2:
                shapes[weight.shape].append(weight)
        decay = settings.weight_decay
        # `rate` is a multiple of --lr. A pretrained embedding is small, and needs small steps.
        groups: list[dict[str, Any]] = [
            {"params": same, "muon": True, "rate": 1, "decay": decay} for same in shapes.values()
        ]
        embedding_rate = 0.2 if settings.init else 7
        groups += [{"params": [model.embedding.weight], "rate": embedding_rate, "decay": decay / 3}]
        if not model.config.tied:
            groups += [{"params": [model.head.weight], "rate": 0.2, "decay": decay / 3}]
        placed = {weight for group in groups for weight in group["params"]}
        groups += [
            {"params": [w for w in model.parameters() if w not in placed], "rate": 0.3, "decay": 0}
        ]
        super().__init__(groups, {"lr": settings.lr, "muon": False})

    def set_rate(self, lr: float) -> None:
        for group in self.param_groups:
            group["lr"] = lr * group["rate"]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = closure() if closure else None
        with torch.no_grad():
            for group in self.param_groups:
                (self.muon if group["muon"] else self.adamw)(
                    group["params"], group["lr"], group["decay"]
                )
        return loss

    def muon(self, weights: list[Any], lr: float, decay: float) -> None:
        """Matrices of one shape go as one stack."""
        gradient = torch.stack([weight.grad for weight in weights])
        state = self.state[weights[0]]
        if not state:
            state["momentum"] = torch.zeros_like(gradient)
        state["momentum"].lerp_(gradient, 1 - MOMENTUM)
        nesterov = gradient.lerp_(state["momentum"], MOMENTUM)
        update = orthogonalise(nesterov.to(self.dtype)).float().contiguous()
        rows, columns = weights[0].shape
        torch._foreach_mul_(weights, 1 - lr * decay)
        torch._foreach_add_(weights, update.unbind(), alpha=-lr * max(1, rows / columns) ** 0.5)

    def adamw(self, weights: list[Any], lr: float, decay: float) -> None:
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                state.update(mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
                state["count"] = weight.new_zeros(())
        means, squares, counts = (
            [state[key] for state in states] for key in ("mean", "square", "count")
        )
        gradients = [weight.grad for weight in weights]
        how: dict[str, Any] = {"beta1": 0.8, "beta2": 0.95, "eps": 1e-10, "fused": True}
        how |= {"lr": lr, "weight_decay": decay, "amsgrad": False, "maximize": False}
        adamw(weights, gradients, means, squares, [], counts, **how)
