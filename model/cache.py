"""The KV cache: what a model remembers between decoding steps. It is allocated once.

A key and its value are stored in a slot. With full attention the slot is the token's position;
other variants reuse the slots of keys that have gone out of view.
"""

import copy
from itertools import accumulate, chain
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from model.config import ModelConfig
from model.kernels import Attend, causal_attention, chunked_linear
from model.visibility import visible

EMPTY = 2**30  # the position given to an empty slot: it is in the future, so no query sees it


class Cache:
    """Keys and values for `rows` texts of up to `length` tokens, or linear attention's sums."""

    def __init__(self, config: ModelConfig, rows: int, length: int, like: Tensor) -> None:
        self.config = config
        # For each position: its slot, and the highest slot that is in use by then.
        self.slots = config.variant.slot(config, torch.arange(length)).tolist()
        self.highest = list(accumulate(self.slots, max))
        if config.variant.softmax:
            size = self.highest[-1] + 1
            shapes = [(size, config.key_dim), (size, config.value_dim)]
        else:
            size = 0
            shapes = [(config.key_dim, config.value_dim + 1)]
            like = like.new_empty(0).float()
        self.layers = [
            [like.new_zeros(rows, config.kv_heads, *shape) for shape in shapes]
            for _ in range(config.layers)
        ]
        self.held = torch.full((size, rows), EMPTY, device=like.device)  # each slot's position
        self.heads = torch.arange(config.kv_heads, device=like.device)[:, None]

    def open_prompt(self, length: int) -> Attend:
        """Begin a new text. Returns the attention for its first `length` tokens."""
        if not self.config.variant.softmax:
            for (sums,) in self.layers:
                sums.zero_()
            return self.attend_to_sums
        # Of the positions that share a slot, the last one keeps it.
        owners = {slot: position for position, slot in enumerate(self.slots[:length])}
        slots, kept = torch.tensor(list(owners.items()), device=self.held.device).T
        self.held.fill_(EMPTY)
        self.held[slots] = kept[:, None]

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self.layers[layer]
            keys.index_copy_(2, slots, key.index_select(2, kept))
            values.index_copy_(2, slots, value.index_select(2, kept))
            return causal_attention(self.config, query, key, value)

        return attend

    def open_step(self, positions: Tensor) -> Attend:
        """The attention for one more token of each text, at `positions` [rows, 1]."""
        config = self.config
        if not config.variant.softmax:
            return self.attend_to_sums
        used, batch = self.held.shape
        positions = positions[:, None]
        rows = torch.arange(batch, device=positions.device).view(batch, 1, 1)
        slots = config.variant.slot(config, positions)
        place = rows, self.heads, slots
        self.held.index_put_((slots, rows), positions)
        seen = visible(config, positions, self.held.T[:, None])[:, None]
        # The mask as numbers to add to the scores, so that it is not converted in each layer.
        bias = self.layers[0][0].new_full(seen.shape, -torch.inf)
        bias.masked_fill_(seen, 0)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values = self.layers[layer]
            keys = keys.index_put_(place, key).narrow(2, 0, used)
            values = values.index_put_(place, value).narrow(2, 0, used)
            # Heads that share keys go in as several queries of one head, so no key is copied.
            grouped = query.reshape(batch, config.kv_heads, -1, config.key_dim)
            output = F.scaled_dot_product_attention(grouped, keys, values, bias)
            return output.reshape(batch, config.heads, 1, -1)

        return attend

    def attend_to_sums(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (sums,) = self.layers[layer]
        output, updated = chunked_linear(query, key, value, sums)
        sums.copy_(updated)
        return output

    @property
    def tensors(self) -> list[Tensor]:
        """All that is remembered, each with a row for each text."""
        return [self.held.T, *chain(*self.layers)]

    def view(self, held: Tensor, layers: list) -> Self:
        other = copy.copy(self)
        other.held = held
        other.layers = layers
        return other

    def row(self, index: int) -> Self:
        """One text's part of the cache, sharing its memory."""
        layers = [[x[index, None] for x in layer] for layer in self.layers]
        return self.view(self.held[:, index, None], layers)
