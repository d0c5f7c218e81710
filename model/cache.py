"""What a model remembers between decoding steps. It is allocated once and never changes shape."""

import copy
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from model.config import ModelConfig
from model.kernels import Attend, causal_attention, chunked_linear, fused
from model.visibility import visible

EMPTY = 2**30  # the position of a slot that holds nothing: in every query's future


class Cache:
    """Keys and values for `rows` texts of up to `length` tokens, or linear attention's sums."""

    def __init__(self, config: ModelConfig, rows: int, length: int, like: Tensor) -> None:
        self.config = config
        # How many slots a text has filled by each position.
        self.filled = (config.variant.slot(config, torch.arange(length)).cummax(0)[0] + 1).tolist()
        slots = self.filled[-1] if config.variant.softmax else 0
        self.held = torch.full((slots, rows), EMPTY, device=like.device)  # each slot's position
        self.heads = torch.arange(config.kv_heads, device=like.device)[:, None]

        def zeros(*shape: int, dtype: torch.dtype = like.dtype) -> Tensor:
            return like.new_zeros(rows, config.kv_heads, *shape, dtype=dtype)

        self.layers = [
            [zeros(slots, config.key_dim), zeros(slots, config.value_dim)]
            if config.variant.softmax
            else [zeros(config.key_dim, config.value_dim + 1, dtype=torch.float32)]
            for _ in range(config.layers)
        ]

    def open(self, positions: Tensor, restart: bool = False) -> Attend:
        """Admit the tokens at `positions` [rows, tokens], and return the attention for their pass.

        With `restart`, they begin a new text. Several tokens at once must align across rows.
        """
        if not self.config.variant.softmax:
            return self.open_sums(restart)
        if restart:
            self.held.fill_(EMPTY)
        if positions.size(1) == 1:
            return self.open_step(positions)
        return self.open_chunk(positions[0], restart)

    def open_step(self, positions: Tensor) -> Attend:
        """One token a row: store its key and value, then read every slot that is in view."""
        config, (used, count) = self.config, self.held.shape
        positions = positions.reshape(count, 1, 1)
        rows = torch.arange(count, device=positions.device).view(count, 1, 1)
        slots = config.variant.slot(config, positions)
        self.held.index_put_((slots, rows), positions)
        seen = visible(config, positions.view(count, 1), self.held.T)
        # As numbers to add to the scores, or the kernel would make these anew for each layer.
        bias = self.layers[0][0].new_full((count, used), -torch.inf).masked_fill_(seen, 0)
        place, bias = (rows, self.heads, slots), bias.view(count, 1, 1, used)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self.layers[layer]
            keys = keys.index_put_(place, key).narrow(2, 0, used)
            values = values.index_put_(place, value).narrow(2, 0, used)
            # Heads that share keys go in as several queries of one head, so nothing is copied.
            grouped = query.reshape(count, config.kv_heads, -1, config.key_dim)
            return self.read(grouped, keys, values, bias).reshape(count, config.heads, 1, -1)

        return attend

    def read(self, query: Tensor, keys: Tensor, values: Tensor, bias: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(query, keys, values, bias)

    def open_chunk(self, positions: Tensor, restart: bool) -> Attend:
        """Several tokens: read first, since storing them may evict keys that the earliest need."""
        config = self.config
        if not restart:
            used = self.filled[int(positions[0]) - 1]
            mask = visible(config, positions[:, None], torch.cat([self.held[:used, 0], positions]))
        slots = config.variant.slot(config, positions)
        # Of the tokens that share a slot, the last one keeps it.
        latest = torch.zeros(len(self.held), device=positions.device)  # MPS reduces no int64
        latest = latest.scatter_reduce(0, slots, positions.float(), "amax").long()
        self.held[slots] = latest[slots, None]
        kept = latest[slots] - positions[0]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self.layers[layer]
            if restart:
                output = causal_attention(config, query, key, value)
            else:
                all_keys = torch.cat([keys[:, :, :used], key], 2)
                output = fused(query, all_keys, torch.cat([values[:, :, :used], value], 2), mask)
            keys.index_copy_(2, slots, key.index_select(2, kept))
            values.index_copy_(2, slots, value.index_select(2, kept))
            return output

        return attend

    def open_sums(self, restart: bool) -> Attend:
        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            (sums,) = self.layers[layer]
            output, updated = chunked_linear(query, key, value, None if restart else sums)
            sums.copy_(updated)
            return output

        return attend

    @property
    def tensors(self) -> list[Tensor]:
        """All that is remembered, each with a row for each text."""
        return [self.held.T, *(tensor for layer in self.layers for tensor in layer)]

    def view(self, held: Tensor, layers: list[list[Tensor]]) -> Self:
        other = copy.copy(self)
        other.held, other.layers = held, layers
        return other

    def row(self, index: int) -> Self:
        """One text's part of the cache, sharing its memory."""
        rows = slice(index, index + 1)
        return self.view(self.held[:, rows], [[x[rows] for x in layer] for layer in self.layers])
