"""Fast attention for whole sequences. A long one never costs a tokens x tokens matrix.

These compute what formula.py does, and can be skipped on a first reading.
Queries, keys and values are [batch, heads, tokens, size].
"""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from model.config import ModelConfig
from model.formula import causal_mask, per_query_head, positive
from model.visibility import Variant, visible

BLOCK = 64  # queries handled together: enough to keep a matrix product busy
LARGEST_BLOCK = 1024
ALIGNED = 16  # the flash kernel works in vectors: of this many keys, and of this many bytes

# (layer, query, key, value) -> output. The cache and the inspector replace attention through this.
Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]


def causal_attention(config: ModelConfig, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    attend = kernel_for(config, config.variant, query.size(2), query.device)
    return attend(0, query, key, value)


@functools.lru_cache(8)
@torch.inference_mode(False)  # training may reuse the masks that are made here
def kernel_for(config: ModelConfig, variant: Variant, length: int, device: torch.device) -> Attend:
    """The fastest attention that follows the variant's rule."""
    if not variant.softmax:
        return lambda _, *vectors: chunked_linear(*vectors)[0]
    positions = torch.arange(length, device=device, dtype=torch.int32)
    if variant.sees(config, positions[:1, None], positions) is True:  # whatever the positions
        return lambda _, *vectors: fused(*vectors)
    size = 2 ** int(math.log2(variant.reach(config))) // 2
    size = max(BLOCK, min(size, LARGEST_BLOCK))
    if length <= 2 * size:  # a block would read most keys anyway
        mask = causal_mask(config, length, device)
        return lambda _, query, key, value: fused(query, key, value, mask)

    # Each block of queries gathers only the keys that one of them sees. The lists of keys are
    # padded with a position past the end, which no query sees.
    queries = F.pad(positions, (0, -length % size), value=length - 1)
    queries = queries.view(-1, size, 1)
    read = [positions[visible(config, block, positions).amax(0)] for block in queries]
    keys = pad_sequence(read, batch_first=True, padding_value=length)  # [blocks, keys]
    keys = F.pad(keys, (0, -keys.size(1) % ALIGNED), value=length)
    mask = visible(config, queries, keys[:, None])
    keys = keys.long() % length

    def gather(x: Tensor) -> Tensor:  # to [batch * heads, blocks, keys, size]
        rows = x.flatten(0, 1).index_select(1, keys.flatten())
        return rows.unflatten(1, keys.shape)

    def blocked(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        blocks = in_blocks(query, size).flatten(0, 1)
        key = gather(per_query_head(key, query))
        value = gather(per_query_head(value, query))
        output = fused(blocks, key, value, mask[None])
        output = output.reshape(*query.shape[:2], -1, value.size(-1))
        return output[:, :, :length]

    return blocked


def fused(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
    """torch's flash kernel; causal when there is no mask."""
    key = per_query_head(key, query)
    value = per_query_head(value, query)
    key_dim = key.size(-1)
    value_dim = value.size(-1)
    # It needs keys and values of one aligned width. Padding with zeros changes no dot product.
    width = max(key_dim, value_dim)
    width += -width % (ALIGNED // value.element_size())
    if not key_dim == value_dim == width:
        query, key, value = (F.pad(x, (0, width - x.size(-1))) for x in (query, key, value))
    output = F.scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=key_dim**-0.5
    )
    return output[..., :value_dim]


def chunked_linear(
    query: Tensor, key: Tensor, value: Tensor, state: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Linear attention, and its state afterwards: the sum of key x value over all tokens so far."""
    length = query.size(2)
    dtype = value.dtype
    size = min(BLOCK, length)
    with torch.autocast(query.device.type, enabled=False):  # long sums need fp32
        query = in_blocks(positive(query.float()), size)
        key = in_blocks(positive(key.float()), size)
        value = F.pad(value.float(), (0, 1), value=1)  # a column of ones sums the weights
        value = in_blocks(value, size)
        sums = key.mT @ value  # [batch, kv_heads, chunks, key_dim, value_dim + 1]
        start = torch.zeros_like(sums[:, :, 0]) if state is None else state
        before = torch.cat([start[:, :, None], sums[:, :, :-1]], 2).cumsum(2)
        # The query heads that share a key/value head go first, and broadcast against it.
        query = query.unflatten(1, (key.size(1), -1)).movedim(2, 0)
        earlier_chunks = query @ before
        own_chunk = (query @ key.mT).tril() @ value
    output = (earlier_chunks + own_chunk).movedim(0, 2)
    output = output.flatten(1, 2).flatten(2, 3)[:, :, :length]
    output, total = output.split(value.size(-1) - 1, dim=-1)
    output = output / total.clamp(min=torch.finfo().tiny)
    return output.to(dtype), before[:, :, -1] + sums[:, :, -1]


def in_blocks(x: Tensor, size: int) -> Tensor:
    """[batch, heads, tokens, d] to [batch, heads, blocks, size, d], padded with zeros."""
    if padding := -x.size(2) % size:
        x = F.pad(x, (0, 0, 0, padding))
    return x.unflatten(2, (-1, size))
