"""What a model remembers between decoding steps. It is allocated once and never changes shape."""

import copy
from typing import Self

import torch
from torch import Tensor

from model.config import ModelConfig
from model.formula import per_query_head
from model.kernels import Attend, causal_attention, chunked_linear, fused
from model.visibility import visible

EMPTY = 2**30  # the position of a slot that holds nothing: in every query's future


class Cache:
    """Keys and values for `rows` texts of up to `length` tokens, or linear attention's sums."""

    def __init__(self, config: ModelConfig, rows: int, length: int, like: Tensor) -> None:
        self.config = config
        self.keys: list[Tensor] = []
        self.values: list[Tensor] = []
        self.sums: list[Tensor] = []
        slots = (
            0
            if not config.variant.softmax
            else int(config.variant.slot(config, torch.arange(length)).max()) + 1
        )
        self.held = torch.full((slots, rows), EMPTY, device=like.device)  # each slot's position
        for _ in range(config.layers):
            if slots:
                self.keys.append(like.new_zeros(rows, config.kv_heads, slots, config.key_dim))
                self.values.append(like.new_zeros(rows, config.kv_heads, slots, config.value_dim))
            else:
                shape = rows, config.kv_heads, config.key_dim, config.value_dim + 1
                self.sums.append(like.new_zeros(shape, dtype=torch.float32))

    @property
    def tensors(self) -> list[Tensor]:
        return [self.held, *self.keys, *self.values, *self.sums]

    def over(self, tensors: list[Tensor]) -> Self:
        """The same kind of cache, made of other tensors."""
        other, count = copy.copy(self), len(self.keys)
        other.held, *rest = tensors
        other.keys, other.values, other.sums = (
            rest[:count],
            rest[count : 2 * count],
            rest[2 * count :],
        )
        return other

    def row(self, index: int) -> Self:
        """One text's part of the cache, sharing its memory."""
        rows = slice(index, index + 1)
        return self.over([self.held[:, rows], *(tensor[rows] for tensor in self.tensors[1:])])

    def first(self, slots: int) -> Self:
        """The same cache, for a step that need not read its slots past these."""
        return self.over([self.held[:slots], *self.tensors[1:]])

    def open(self, positions: Tensor, restart: bool = False) -> Attend:
        """Admit the tokens at `positions` [rows, tokens], and return the attention for their pass.

        With `restart`, they begin a new text. Several tokens at once must align across rows.
        """
        if restart:
            self.held.fill_(EMPTY)
            for sums in self.sums:
                sums.zero_()
        if self.sums:
            return self.attend_linearly
        if positions.size(1) == 1:
            return self.open_step(positions)
        return self.open_chunk(positions, restart)

    def attend_linearly(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output, sums = chunked_linear(query, key, value, self.sums[layer])
        self.sums[layer].copy_(sums)
        return output

    def open_step(self, positions: Tensor) -> Attend:
        """One token a row: store its key and value, then read the whole cache."""
        config, (used, rows) = self.config, self.held.shape
        each, slots = (
            torch.arange(rows, device=positions.device)[:, None],
            config.variant.slot(config, positions),
        )
        self.held[slots, each] = positions
        bias = (
            visible(config, positions, self.held.T)
            .contiguous()[:, None, None]
            .type_as(self.keys[0])
            .log()
        )  # 0 or -inf
        place = (
            each[:, None],
            torch.arange(config.kv_heads, device=positions.device)[:, None],
            slots[:, None],
        )

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys = self.keys[layer].index_put_(place, key)
            values = self.values[layer].index_put_(place, value)
            return read_cache(query, keys.narrow(2, 0, used), values.narrow(2, 0, used), bias)

        return attend

    def open_chunk(self, positions: Tensor, restart: bool) -> Attend:
        """Several tokens: read first, since storing them may evict keys that the earliest need."""
        config, new = self.config, positions[0]
        if not restart:
            mask = visible(
                config, positions[..., None], torch.cat([self.held.T, positions], 1)[:, None]
            )
        kept = visible(config, new[-1], new).nonzero()[:, 0]
        slots = config.variant.slot(config, new[kept])
        self.held[slots] = new[kept, None]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            if restart:
                output = causal_attention(config, query, key, value)
            else:
                keys = per_query_head(torch.cat([self.keys[layer], key], dim=2), query)
                values = per_query_head(torch.cat([self.values[layer], value], dim=2), query)
                output = fused(query, keys, values, mask[:, None])
            self.keys[layer].index_copy_(2, slots, key.index_select(2, kept))
            self.values[layer].index_copy_(2, slots, value.index_select(2, kept))
            return output

        return attend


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
