"""Fast attention for whole sequences. A long one never costs a tokens x tokens matrix.

These compute what formula.py does, and can be skipped on a first reading.
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from model.config import ModelConfig
from model.formula import causal_mask, per_query_head, positive
from model.visibility import Variant, visible

BLOCK = 64  # queries handled together: enough to keep a matrix product busy

# (layer, query, key, value) -> output. The cache and the inspector step in through this.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def causal_attention(config: ModelConfig, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    return kernel_for(config, config.variant, query.size(2), query.device)(0, query, key, value)


@functools.lru_cache(8)
@torch.inference_mode(False)  # training may reuse what is made here
def kernel_for(config: ModelConfig, variant: Variant, length: int, device: torch.device) -> Attend:
    """The fastest attention that obeys `visible`, found by trying the rule on every position."""
    if not variant.softmax:
        return lambda _, query, key, value: chunked_linear(query, key, value)[0]
    if sees_all_earlier(config, variant, 1024 * math.ceil(length / 1024), device):
        return lambda _, query, key, value: fused(query, key, value)
    size = max(BLOCK, min(1024, 2 ** int(math.log2(variant.reach(config))) // 2))
    if length <= 2 * size:  # a block would read most keys anyway
        mask = causal_mask(config, length, device)
        return lambda _, query, key, value: fused(query, key, value, mask)

    positions = torch.arange(length, device=device, dtype=torch.int32)
    queries = torch.arange(size * math.ceil(length / size), device=device, dtype=torch.int32)
    queries = queries.clamp(max=length - 1).view(-1, size, 1)
    read = [positions[visible(config, rows, positions).amax(0)] for rows in queries]
    keys = nn.utils.rnn.pad_sequence(read, batch_first=True, padding_value=-1)  # [blocks, keys]
    keys = F.pad(keys, (0, -keys.size(1) % 16), value=-1)  # the kernel is quickest on whole vectors
    mask = visible(config, queries, keys[:, None]) & (keys[:, None] >= 0)
    keys = keys.clamp(min=0).long()
    return lambda _, query, key, value: blocked(query, key, value, keys, mask)


@functools.lru_cache(8)
def sees_all_earlier(config: ModelConfig, _: Variant, length: int, device: torch.device) -> bool:
    positions = torch.arange(length, device=device, dtype=torch.int32)
    return all(
        torch.equal(visible(config, rows, positions), positions <= rows)
        for rows in positions[:, None].split(BLOCK)
    )


def fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """torch's flash kernel; causal when there is no mask."""
    key, value = per_query_head(key, query), per_query_head(value, query)
    key_dim, value_dim = key.size(-1), value.size(-1)
    # It wants one width, of a multiple of 16 bytes. Zeros change no dot product.
    width = max(key_dim, value_dim)
    width += -width % (16 // value.element_size())
    if not key_dim == value_dim == width:
        query, key, value = (F.pad(x, (0, width - x.size(-1))) for x in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=key_dim**-0.5
    )
    return output if width == value_dim else output[..., :value_dim]


def blocked(query: Tensor, key: Tensor, value: Tensor, keys: Tensor, mask: Tensor) -> Tensor:
    """Each block of queries gathers only the `keys` that one of them sees."""
    batch, heads, length, _ = query.shape

    def gather(x: Tensor) -> Tensor:  # to [batch * heads, blocks, keys, size]
        rows = per_query_head(x, query).flatten(0, 1).index_select(1, keys.flatten())
        return rows.unflatten(1, keys.shape)

    blocks = in_blocks(query, mask.size(1)).flatten(0, 1)
    output = fused(blocks, gather(key), gather(value), mask[None])
    return output.reshape(batch, heads, -1, value.size(-1))[:, :, :length]


def chunked_linear(
    query: Tensor, key: Tensor, value: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Linear attention, and its state afterwards: the sum of key x value over all tokens so far."""
    length, dtype = query.size(2), value.dtype
    groups = query.size(1) // key.size(1)
    with torch.autocast(query.device.type, enabled=False):  # long sums need fp32
        value = F.pad(value.float(), (0, 1), value=1.0)  # a column of ones sums the weights
        parts = positive(query.float()), positive(key.float()), value
        query, key, value = (in_blocks(x, min(BLOCK, length)) for x in parts)
        sums = key.mT @ value  # [batch, kv_heads, chunks, key_dim, value_dim + 1]
        start = torch.zeros_like(sums[:, :, :1]) if state is None else state[:, :, None]
        before = torch.cat([start, sums[:, :, :-1]], dim=2).cumsum(dim=2)
        query = query.unflatten(1, (-1, groups))
        earlier_chunks = query @ before[:, :, None]
        own_chunk = (query @ key[:, :, None].mT).tril() @ value[:, :, None]
    output = (earlier_chunks + own_chunk).flatten(1, 2).flatten(2, 3)[:, :, :length]
    output, total = output.split([value.size(-1) - 1, 1], dim=-1)
    output = output / total.clamp(min=torch.finfo(total.dtype).tiny)
    return output.to(dtype), before[:, :, -1] + sums[:, :, -1]


def in_blocks(x: Tensor, size: int) -> Tensor:
    """[batch, heads, tokens, d] to [batch, heads, blocks, size, d], padded with zeros."""
    if x.size(2) % size:
        x = F.pad(x, (0, 0, 0, -x.size(2) % size))
    return x.unflatten(2, (-1, size))
