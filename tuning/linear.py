"""A linear layer for each kind of weight. Decoding reads every matrix once for each token."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from common.devices import AVX512, native_bf16
from model.gpt import GPT
from tuning import enabled

SMALL = 2**17  # weights; up to here a product costs less than the calls around a better kernel
MANY = 2**16  # inputs; from here up a better kernel pays for a small matrix too
X86 = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def converted(model: GPT, dtype: torch.dtype, int8: bool, compile: bool) -> GPT:
    """On a CPU only the matrices shrink: small 16-bit operations are slower there than fp32."""
    tuned = enabled() and model.device.type == "cpu"
    if not tuned:
        model.to(dtype)
    for name, layer in list(model.named_modules()):
        if type(layer) is not nn.Linear or layer.bias is not None:
            continue
        weight = layer.weight.detach()
        if int8:
            model.set_submodule(name, Int8Linear(weight, tuned))
        elif tuned and dtype != torch.float32:
            model.set_submodule(name, HalfLinear(weight.to(dtype), compile))
        elif tuned:
            layer.__class__ = FloatLinear
    return model


def onednn(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


# The compiler accepts that call only for constant weights, and this name for any.
torch.library.define("heed::onednn", "(Tensor x, Tensor weight) -> Tensor")
torch.library.impl("heed::onednn", "cpu", onednn)
torch.library.register_fake("heed::onednn", F.linear)


def one_token(x: Tensor) -> bool:
    return x.numel() == x.size(-1)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """F.linear. In fp32 on x86 that may use one core for one token, and half speed for more."""
    if is_compiling() and one_token(x):  # sums compile to a loop that converts weights as it reads
        return (weight * x[..., None, :]).sum(-1)
    large = weight.numel() > SMALL or (not is_compiling() and x.numel() > MANY)
    suited = large and X86 and x.is_cpu and x.dtype == torch.float32
    if not suited or torch.is_grad_enabled():
        return F.linear(x, weight)
    threads = torch.get_num_threads()
    if not one_token(x) or len(weight) % threads:
        return torch.ops.heed.onednn(x, weight)
    shares = weight.unflatten(0, (threads, -1))
    column = x.reshape(1, -1).T.expand(threads, -1, 1)
    return torch.bmm(shares, column).view(*x.shape[:-1], -1)


class FloatLinear(nn.Linear):
    """nn.Linear with the same weight in the same layout, and a better choice of kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight)


class HalfLinear(nn.Module):
    """16-bit weights: stored by rows for compiled code, and otherwise by columns."""

    def __init__(self, weight: Tensor, compile: bool) -> None:
        super().__init__()
        self.native = weight.dtype == torch.bfloat16 and native_bf16(weight.device)
        if X86 and not compile:
            weight = weight.T.contiguous().T
        self.weight = nn.Buffer(weight)
        width = weight.size(1)
        self.columns = torch.arange(width)
        self.shares = torch.arange(0, width, math.ceil(width / torch.get_num_threads()))

    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if is_compiling() and one_token(x):
            return product(x, weight)
        if one_token(x) and not weight.is_contiguous() and not x.requires_grad:
            # The product is a weighted sum of columns. Each thread sums a share of them, in the
            # one kernel of torch's that prefetches memory.
            amounts = x.flatten().type_as(weight)
            sums, *_ = torch.embedding_bag(
                weight.T, self.columns, self.shares, per_sample_weights=amounts
            )
            return sums.sum(0, dtype=x.dtype).view(*x.shape[:-1], -1)
        if one_token(x) or self.native:
            return F.linear(x.type_as(weight), weight).type_as(x)
        return product(x, weight.float())


class Int8Linear(nn.Module):
    """8-bit integers, and a scale for each row."""

    def __init__(self, weight: Tensor, tuned: bool) -> None:
        super().__init__()
        # torch's kernel takes its scales in bf16, and crashes unless 16 divides the width.
        self.packed = tuned and weight.size(1) % 16 == 0
        scale = weight.abs().amax(1).float().clamp(min=1e-12) / 127
        self.scale = nn.Buffer(scale.bfloat16() if tuned else scale)
        integers = (weight / self.scale[:, None]).round().clamp(-127, 127)
        self.weight = nn.Buffer(integers.to(torch.int8))

    def forward(self, x: Tensor) -> Tensor:
        if not self.packed or x.requires_grad:
            return F.linear(x, (self.weight * self.scale.float()[:, None]).type_as(x))
        if AVX512 and is_compiling() and one_token(x):  # without it, such code loads bytes slowly
            return product(x, self.weight) * self.scale
        rows = x.flatten(0, -2).bfloat16().contiguous()
        y = torch._weight_int8pack_mm(rows, self.weight, self.scale)
        return y.view(*x.shape[:-1], -1).type_as(x)
