"""Fast causal attention for whole sequences. A long one never costs a tokens x tokens matrix."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from configs.settings import ModelConfig
from model.formula import per_query_head, positive
from model.visibility import causal_mask, shared, visible

BLOCK = 64  # queries handled together: enough to keep a matrix product busy
SHORT = 512  # keys; up to here, a CPU's flash kernel is several times slower in bf16 than `plain`


def causal_attention(config: ModelConfig, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    if config.attention == "linear":
        return chunked_linear(query, key, value)[0]
    key, value = per_query_head(key, query), per_query_head(value, query)
    if config.attention == "full":
        return fused(query, key, value)
    return blocked(config, query, key, value)


def fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """torch's flash kernel; causal when there is no mask."""
    if query.is_cpu and query.dtype == torch.bfloat16 and key.size(2) <= SHORT:
        return plain(query, key, value, mask)
    key_dim, value_dim = key.size(-1), value.size(-1)
    if key_dim != value_dim:  # the kernel wants one width, and zeros change no dot product
        width = max(key_dim, value_dim)
        query, key, value = (F.pad(x, (0, width - x.size(-1))) for x in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=key_dim**-0.5
    )
    return output if key_dim == value_dim else output[..., :value_dim]


def plain(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """The formula, in as few passes over the scores as it can take."""
    if mask is None:
        mask = query.new_ones(query.size(2), key.size(2), dtype=torch.bool).tril()
    scores = (query * key.size(-1) ** -0.5) @ key.mT
    bias = mask if mask.is_floating_point() else torch.where(mask, 0, -torch.inf)
    return scores.add_(bias.type_as(scores)).softmax(-1) @ value


def read_cache(query: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
    """One new token a row, with its mask as numbers to add to the scores."""
    rows, kv_heads, _, key_dim = keys.shape
    # Heads that share keys go in as several queries of one head, so nothing is copied.
    grouped = query.reshape(rows, kv_heads, -1, key_dim)
    if query.is_cpu and torch.compiler.is_compiling():  # as sums, it fuses with its neighbours
        scores = (grouped[:, :, :, None] * keys[:, :, None]).sum(-1) * key_dim**-0.5 + bias
        output = (scores.softmax(-1)[..., None] * values[:, :, None]).sum(-2)
    else:
        output = fused(grouped, keys, values, bias)
    return output.reshape(rows, query.size(1), 1, -1)


def blocked(config: ModelConfig, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Window and sparse attention: a block of queries reads its local keys and the shared ones."""
    batch, heads, length, _ = query.shape
    if config.attention == "window":
        size, behind = max(BLOCK, config.window * 3 // 4), config.window
        shared_keys = torch.arange(min(config.global_tokens, length), device=query.device)
    else:
        size, behind = config.stride * math.ceil(BLOCK / config.stride), 0
        shared_keys = torch.arange(length // config.stride, device=query.device)
        shared_keys = (shared_keys + 1) * config.stride - 1
    if length <= behind + size + len(shared_keys):  # one block would read every key anyway
        return fused(query, key, value, causal_mask(config, length, query.device))

    starts = torch.arange(0, length, size, device=query.device)[:, None]
    local = starts + torch.arange(-behind, size, device=query.device)  # [blocks, local keys]
    keys = torch.cat([shared_keys.expand(len(starts), -1), local], dim=1)
    # A shared key inside the local run would otherwise be read twice.
    once = F.pad((local >= 0) & ~shared(config, local), (len(shared_keys), 0), value=True)
    mask = visible(config, local[:, behind:, None], keys[:, None]) & once[:, None]

    def gather(x: Tensor) -> Tensor:  # to [batch * heads, blocks, keys, size]
        rows = x.flatten(0, 1).index_select(1, keys.clamp(0, length - 1).flatten())
        return rows.unflatten(1, keys.shape)

    output = fused(in_blocks(query, size).flatten(0, 1), gather(key), gather(value), mask[None])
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
