"""Smaller weights. Decoding reads every matrix for each token, so fewer bytes are more tokens/s."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.gpt import GPT
from model.hardware import native_bf16

FEW_ROWS = 4  # up to here a product is bound by memory, not by arithmetic


class PackedLinear(nn.Module):
    """A linear layer held in 16 bits, or in 8 with a scale for each row."""

    weight: Tensor
    scale: Tensor | None

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        scale = None
        if dtype == torch.int8:
            scale = (weight.abs().amax(dim=1).clamp(min=1e-12) / 127).bfloat16()
            weight = (weight / scale[:, None]).round().clamp(-127, 127)
        self.register_buffer("weight", weight.to(dtype))
        self.register_buffer("scale", scale)
        self.native = not weight.is_cpu or (dtype != torch.float16 and native_bf16(weight.device))

    def forward(self, x: Tensor) -> Tensor:
        weight, scale = self.weight, self.scale
        rows = x.numel() // x.size(-1)
        if rows == 1 and torch.compiler.is_compiling():  # one pass, widening as it reads
            y = (weight.float() * x[..., None, :]).sum(-1)
        elif scale is None:
            dtype = weight.dtype if self.native or rows == 1 else x.dtype
            y = F.linear(x.to(dtype), weight.to(dtype))
        elif x.is_cpu and rows <= FEW_ROWS and x.size(-1) % 16 == 0:  # other widths crash it
            y = torch._weight_int8pack_mm(x.reshape(rows, -1).bfloat16(), weight, scale)
            return y.view(*x.shape[:-1], -1).type_as(x)
        else:
            y = F.linear(x, weight.type_as(x))
        return (y if scale is None else y * scale).type_as(x)


@torch.no_grad()
def pack(model: GPT, dtype: torch.dtype, int8: bool) -> GPT:
    """On a CPU only the matrices shrink: small 16-bit operations are slower there than fp32."""
    on_cpu = model.device.type == "cpu"
    if not on_cpu:
        model.to(dtype)
    if int8 or (on_cpu and dtype != torch.float32):
        for name, layer in list(model.named_modules()):
            if isinstance(layer, nn.Linear):
                model.set_submodule(
                    name, PackedLinear(layer.weight.float(), torch.int8 if int8 else dtype)
                )
    return model
