"""Weights laid out for decoding, which reads every matrix once for each token."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.devices import native_bf16
from model.gpt import GPT

# Weights. Above this on x86, torch's usual kernels reach half of the speed that others do.
LARGE = 2**17 if torch.backends.mkl.is_available() else math.inf


class PackedLinear(nn.Module):
    """A linear layer in 32 or 16 bits, or in 8 with a scale for each row."""

    scale: Tensor | None
    columns: Tensor
    shares: Tensor

    def __init__(self, weight: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        scale = None
        if dtype == torch.int8:
            scale = (weight.abs().amax(dim=1).clamp(min=1e-12) / 127).bfloat16()
            weight = (weight.float() / scale[:, None]).round().clamp(-127, 127)
        same = weight.dtype == dtype  # then a tied head stays tied
        self.weight = weight if same else nn.Parameter(weight.to(dtype), requires_grad=False)
        self.register_buffer("scale", scale)
        self.native = not weight.is_cpu or (dtype == torch.bfloat16 and native_bf16(weight.device))
        self.by_columns = weight.is_cpu and scale is None and weight.numel() > LARGE
        if self.by_columns:
            self.weight.data = self.weight.T.contiguous().T
            columns = torch.arange(weight.size(1))
            shares = columns[:: math.ceil(len(columns) / torch.get_num_threads())].contiguous()
            self.register_buffer("columns", columns, persistent=False)
            self.register_buffer("shares", shares, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        weight, alone = self.weight, x.numel() == x.size(-1)
        if alone and self.by_columns and not torch.is_grad_enabled():
            # The product is a weighted sum of columns. Each thread sums a share of them, in the
            # one kernel of torch's that fetches memory ahead of itself.
            table, amounts = weight.detach().T, x.flatten().type_as(weight)
            sums = torch.embedding_bag(table, self.columns, self.shares, per_sample_weights=amounts)
            return sums[0].sum(0, dtype=x.dtype).view(*x.shape[:-1], -1)
        if weight.dtype == x.dtype and weight.ndim == 2:
            return product(x, weight)
        scale = self.scale
        if weight.ndim == 3 or (alone and torch.compiler.is_compiling()):
            slabs = weight if weight.ndim == 3 else weight[None]
            y = (slabs.float() * x.view(len(slabs), 1, -1)).sum(0).sum(-1)  # widens as it reads
        elif scale is None and (alone or self.native):
            y = F.linear(x.type_as(weight), weight)
        elif scale is not None and alone and x.is_cpu and x.size(-1) % 16 == 0:  # or it crashes
            y, scale = torch._weight_int8pack_mm(x.view(1, -1).bfloat16(), weight, scale), None
        else:  # scaled first, or sums of whole numbers overflow fp16
            wide = weight.type_as(x)
            y, scale = product(x, wide if scale is None else wide.mul_(scale[:, None])), None
        return (y if scale is None else y * scale).view(*x.shape[:-1], -1).type_as(x)


def product(x: Tensor, weight: Tensor) -> Tensor:
    large = weight.numel() > LARGE and x.is_cpu and x.dtype == torch.float32
    if large and not (torch.is_grad_enabled() or torch.compiler.is_compiling()):
        return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")
    # For a batch of single tokens, a CPU is much faster with the matrix on the left.
    if x.ndim == 3 and x.size(1) == 1 and x.size(0) > 1 and x.is_cpu:
        return (weight @ x[:, 0].T).T.contiguous()[:, None]
    return F.linear(x, weight)


def in_slabs(weight: Tensor) -> Tensor:
    """[slab, row, column]: a core reads several distant places at once much faster than one."""
    count = next((n for n in (6, 4, 5, 3, 2) if weight.size(1) % (16 * n) == 0), 1)
    return weight.unflatten(1, (count, -1)).transpose(0, 1).contiguous()


@torch.no_grad()
def pack(model: GPT, dtype: torch.dtype, int8: bool) -> GPT:
    """On a CPU only the matrices shrink: small 16-bit operations are slower there than fp32."""
    on_cpu = model.device.type == "cpu"
    if not on_cpu:
        model.to(dtype)
    for name, layer in list(model.named_modules()):
        if isinstance(layer, nn.Linear) and layer.bias is None and (int8 or on_cpu):
            model.set_submodule(name, PackedLinear(layer.weight, torch.int8 if int8 else dtype))
    return model
