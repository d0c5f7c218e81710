"""Two ways to tell the model where a token stands: rotate queries and keys, or add waves."""

import torch
from torch import Tensor

Rope = tuple[Tensor, Tensor]  # cosines and signed sines, each [batch, tokens, 1, size]


def angles(positions: Tensor, size: int, base: float) -> Tensor:
    """[..., size / 2] angles, always in fp32: bf16 cannot tell position 2,047 from 2,048."""
    exponents = torch.arange(0, size, 2, device=positions.device, dtype=torch.float32) / size
    return positions[..., None] * (1 / base**exponents)


def rope_table(positions: Tensor, size: int, base: float) -> Rope:
    angle = angles(positions, size, base)[:, :, None]
    cos = angle.cos()
    sin = angle.sin()
    return torch.cat([cos, cos], -1), torch.cat([-sin, sin], -1)


def rotate(x: Tensor, rope: Rope) -> Tensor:
    """Rotate each pair (x[i], x[i + size / 2]) by its angle."""
    cos, sin = rope
    partner = x.roll(x.size(-1) // 2, -1)
    return torch.addcmul(x * cos.type_as(x), partner, sin.type_as(x))  # x cos + partner sin


def sinusoids(positions: Tensor, size: int, base: float) -> Tensor:
    angle = angles(positions, size, base)
    pairs = torch.stack([angle.sin(), angle.cos()], -1)
    return pairs.flatten(-2)[..., :size]
