"""A linear layer for each kind of weight. Decoding reads every matrix once for each token."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling

from common.devices import native_bf16
from model.gpt import GPT
from tuning import enabled

SMALL = 2**17  # weights; up to here a product costs less than the calls around a better kernel
MANY = 2**16  # inputs; from here up a better kernel pays for a small matrix too
FEW = 16  # tokens; beyond these, widening an 8-bit matrix once costs less than doing so for each
PARTS = 4  # a core reads several distant places at once much faster than one
X86 = torch.backends.mkl.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")


def converted(model: GPT, dtype: torch.dtype, int8: bool) -> GPT:
    """On a CPU only the matrices shrink: small 16-bit operations are slower there than fp32."""
    tuned = enabled() and model.device.type == "cpu"
    if not tuned:
        model.to(dtype)
    for name, layer in list(model.named_modules()):
        if type(layer) is nn.Linear and layer.bias is None:
            if int8:
                model.set_submodule(name, Int8Linear(layer.weight.detach(), tuned))
            elif tuned and dtype != torch.float32:
                model.set_submodule(name, HalfLinear(layer.weight.detach().to(dtype)))
            elif tuned:
                layer.__class__ = FloatLinear
        elif type(layer) is nn.RMSNorm and tuned and layer.elementwise_affine and layer.eps:
            layer.__class__ = OneTokenNorm
    return model


def onednn(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


# The compiler takes that call only for constant weights, and this name for any.
torch.library.define("heed::onednn", "(Tensor x, Tensor weight) -> Tensor")
torch.library.impl("heed::onednn", "cpu", onednn)
torch.library.register_fake("heed::onednn", F.linear)


def product(x: Tensor, weight: Tensor) -> Tensor:
    """F.linear. In fp32 on x86 that may use one core for one token, and half speed for more."""
    large = weight.numel() > SMALL or (not is_compiling() and x.numel() > MANY)
    suited = large and X86 and x.is_cpu and x.dtype == weight.dtype == torch.float32
    if not suited or torch.is_grad_enabled():
        return F.linear(x, weight)
    threads = torch.get_num_threads()
    if x.numel() > x.size(-1) or weight.size(0) % threads:
        return (torch.ops.heed.onednn if is_compiling() else onednn)(x, weight)
    shares = weight.unflatten(0, (threads, -1))
    return torch.bmm(shares, x.reshape(1, -1).T.expand(threads, -1, 1)).view(*x.shape[:-1], -1)


def summed(x: Tensor, weight: Tensor) -> Tensor:
    """One token's product as sums, from which the compiler makes a loop that widens as it reads."""
    parts, vector = weight.chunk(PARTS if x.is_cpu else 1), x.flatten().float()
    return torch.cat([(part.float() * vector).sum(-1) for part in parts]).view(1, 1, -1)


def compiling_one(x: Tensor) -> bool:
    return is_compiling() and x.shape[:-1] == (1, 1)


class FloatLinear(nn.Linear):
    """nn.Linear with the same weight in the same layout, and a better choice of kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return summed(x, self.weight) if compiling_one(x) else product(x, self.weight)


class NarrowLinear(nn.Module):
    """A weight of 16 or 8 bits; and the same values as `wide`, where those are as quick to read."""

    wide: Tensor | None

    def __init__(self, weight: Tensor, wide: Tensor | None) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight, requires_grad=False)
        self.register_buffer("wide", wide, persistent=False)

    def arrange(self, compiled: bool) -> None:
        """Lay the weight out for decoding one text."""


class HalfLinear(NarrowLinear):
    def __init__(self, weight: Tensor) -> None:
        super().__init__(weight, weight.float() if weight.numel() <= SMALL else None)
        self.native = weight.dtype == torch.bfloat16 and native_bf16(weight.device)
        self.columns = torch.arange(weight.size(1))
        self.shares = self.columns[:: math.ceil(weight.size(1) / torch.get_num_threads())].clone()

    def arrange(self, compiled: bool) -> None:
        by_columns = X86 and self.wide is None and not compiled
        self.weight.data = self.weight.T.contiguous().T if by_columns else self.weight.contiguous()

    def forward(self, x: Tensor) -> Tensor:
        weight, alone = self.weight, x.numel() == x.size(-1)
        if compiling_one(x):
            return summed(x, weight)
        if self.wide is not None:
            return product(x, self.wide)
        if alone and not weight.is_contiguous() and not x.requires_grad:
            # The product is a weighted sum of columns. Each thread sums a share of them, in the
            # one kernel of torch's that fetches memory ahead of itself.
            amounts = x.flatten().type_as(weight)
            sums = torch.embedding_bag(
                weight.T, self.columns, self.shares, False, 0, False, amounts
            )
            return sums[0].sum(0, dtype=x.dtype).view(*x.shape[:-1], -1)
        if alone or self.native:
            return F.linear(x.type_as(weight), weight).type_as(x)
        return product(x, weight.float())


class Int8Linear(NarrowLinear):
    """Whole numbers, and a scale for each row."""

    scale: Tensor
    triples: Tensor | None

    def __init__(self, weight: Tensor, tuned: bool) -> None:
        # torch's kernel takes the scales in bf16, and crashes on other widths.
        scale = (weight.float().abs().amax(1).clamp(min=1e-12) / 127).bfloat16().float()
        whole = (weight / scale[:, None]).round().clamp(-127, 127)
        kernel = tuned and hasattr(torch, "_weight_int8pack_mm") and weight.size(1) % 16 == 0
        narrow = kernel and weight.numel() > SMALL
        wide = None if narrow else (whole * scale[:, None]).type_as(weight)
        super().__init__(whole.to(torch.int8), wide)
        self.register_buffer("scale", scale.bfloat16() if tuned else scale)
        self.register_buffer("triples", None, persistent=False)

    def arrange(self, compiled: bool) -> None:
        """Without AVX-512, compiled code is slow to load bytes, so three go in a float's digits."""
        if (
            compiled
            and self.triples is None
            and torch.backends.cpu.get_cpu_capability() != "AVX512"
        ):
            first, second, third = thirds(self.weight.float())
            self.triples = first + second / 256 + third / 256**2

    def forward(self, x: Tensor) -> Tensor:
        if compiling_one(x):
            whole = summed(x, self.weight) if self.triples is None else unpacked(x, self.triples)
            return (whole * self.scale).type_as(x)
        if self.wide is not None:
            return product(x, self.wide)
        if x.requires_grad or (not is_compiling() and x.numel() > FEW * x.size(-1)):
            return product(x, self.weight.float()).mul_(self.scale)
        rows = x.reshape(-1, x.size(-1)).bfloat16().contiguous()
        y = torch._weight_int8pack_mm(rows, self.weight, self.scale)
        return y.view(*x.shape[:-1], -1).type_as(x)


def thirds(x: Tensor) -> tuple[Tensor, ...]:
    return F.pad(x, (0, -x.size(-1) % 24)).chunk(3, -1)  # each of whole vectors of eight


def unpacked(x: Tensor, triples: Tensor) -> Tensor:
    """`summed`, taking each float apart as it is read. No step of that rounds."""
    (a, b, c), sums = thirds(x.flatten()), []
    for part in triples.chunk(PARTS):
        first = part.round()
        rest = (part - first) * 256
        second = rest.round()
        sums.append((first * a + second * b + (rest - second) * (256 * c)).sum(-1))
    return torch.cat(sums).view(1, 1, -1)


class OneTokenNorm(nn.RMSNorm):
    """A step pays by the operation, and on a CPU torch's norm is seven."""

    zero = torch.zeros((), device="cpu")

    def forward(self, x: Tensor) -> Tensor:
        size = math.prod(self.normalized_shape)
        if is_compiling() or x.numel() > size or not x.is_cpu or torch.is_grad_enabled():
            return super().forward(x)
        scale = (torch.linalg.vector_norm(x).item() ** 2 / size + self.eps) ** -0.5
        return torch.addcmul(self.zero, x, self.weight, value=scale)
