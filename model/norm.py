"""RMSNorm: x / rms(x) * weight."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

ZERO = torch.zeros((), device="cpu")


class RMSNorm(nn.Module):
    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and not torch.compiler.is_compiling():  # torch has no fused CPU kernel for it
            if x.requires_grad:
                return ShortBackward.apply(x.type_as(self.weight), self.weight, self.eps)
            if x.numel() == x.size(-1):  # decoding pays by the operation
                scale = (torch.linalg.vector_norm(x).item() ** 2 / x.numel() + self.eps) ** -0.5
                return torch.addcmul(ZERO, x, self.weight, value=scale)
        return F.rms_norm(x.type_as(self.weight), x.shape[-1:], self.weight, self.eps)


class ShortBackward(torch.autograd.Function):
    """The same formula with its gradient worked out, which takes fewer passes over memory."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
        scale = (length.square() / x.size(-1) + eps).rsqrt()
        unit = x * scale
        ctx.save_for_backward(unit, scale, weight)
        return unit * weight

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        unit, scale, weight = ctx.saved_tensors
        along = gradient * unit
        radial = (along @ weight)[..., None]  # the norm discards changes of length
        to_x = (gradient * weight).addcmul_(unit, radial, value=-1 / unit.size(-1)).mul_(scale)
        return to_x, along.sum_to_size(weight.shape), None
