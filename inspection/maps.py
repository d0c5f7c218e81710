"""The attention of every head on one text, and what the model predicted there."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from common.messages import HeedError
from data.tokenizer import Tokenizer
from inspection.heads import Head, Seen, watch
from inspection.labels import Pieces
from model.formula import causal_mask
from model.gpt import GPT

MAX_CELLS = 2**30  # 4 GB of weights
LIKELIEST = 5


class Link(NamedTuple):
    layer: int
    head: int
    weight: float
    rival: str  # the other word that the query reads most
    rival_weight: float


@dataclass(repr=False)
class Maps:
    pieces: Pieces
    layers: list[int]  # which of the model's layers these are
    weights: Tensor  # [layer, head, query, key]; each row sums to 1
    mask: Tensor  # [query, key]: True where a query may look
    queries: Tensor  # [layer, head, token, size], as attention receives them: after norm and RoPE
    keys: Tensor  # [layer, kv_head, token, size]
    values: Tensor
    surprise: Tensor  # [token], in bits; nothing predicts the first, so it is NaN
    likeliest: list[list[tuple[str, float]]]  # after each token: the next ones, with their chances
    unmerged: "Self | None"  # for words, the maps of their pieces

    @classmethod
    def record(
        cls, model: GPT, tokenizer: Tokenizer, ids: list[int], layers: Sequence[int], **fields: Any
    ) -> Self:
        config, length = model.config, len(ids)
        if (cells := len(layers) * config.heads * length**2) > MAX_CELLS:
            raise HeedError(
                f"these maps would take {cells * 4 / 2**30:.0f} GB and the limit is 4; "
                "shorten the text, or choose one --head"
            )
        weights = torch.empty(len(layers), config.heads, length, length)
        vectors: dict[int, list[Tensor]] = {}

        def keep(layer: int, seen: Seen) -> None:
            if layer not in vectors:  # a user's network may run a layer twice, or not at all
                weights[len(vectors)] = seen.weights[0]
                vectors[layer] = [x[0].float().cpu() for x in (seen.query, seen.key, seen.value)]

        logits = watch(model, torch.tensor([ids]), keep, layers)[0].float().cpu()
        if not vectors:
            raise HeedError("no chosen layer of this network calls `attend`, so it has no maps")
        queries, keys, values = map(torch.stack, zip(*vectors.values(), strict=True))
        log_chances = logits.log_softmax(-1)
        bits = -log_chances[range(length - 1), ids[1:]] / math.log(2)
        pieces = Pieces([tokenizer.token_bytes(token) for token in ids])
        top, tokens = (part.tolist() for part in log_chances.topk(LIKELIEST))
        likeliest = [
            [
                (pieces.label_after(index, tokenizer.token_bytes(token)), math.exp(log_chance))
                for token, log_chance in zip(tokens[index], top[index], strict=True)
            ]
            for index in range(length)
        ]
        attention = weights[: len(vectors)], causal_mask(config, length), queries, keys, values
        surprise = F.pad(bits, (1, 0), value=math.nan)
        return cls(pieces, list(vectors), *attention, surprise, likeliest, None, **fields)

    @property
    def labels(self) -> list[str]:
        return self.pieces.labels()

    @property
    def heads(self) -> list[Head]:
        return [(layer, head) for layer in self.layers for head in range(self.weights.size(1))]

    def map(self, head: Head) -> Tensor:
        return self.weights[self.layers.index(head[0]), head[1]]

    def membership(self) -> Tensor:
        """[piece, word]: 1 where the piece belongs to the word."""
        return F.one_hot(torch.tensor(self.pieces.word_of_piece)).float()

    def words(self) -> Self:
        """Pieces merged into words: summed as keys, averaged as queries, so rows sum to 1."""
        member, word_of_piece = self.membership(), torch.tensor(self.pieces.word_of_piece)
        mean = (member / member.sum(0)).T
        return dataclasses.replace(
            self,
            pieces=self.pieces.words(),
            weights=mean @ self.weights @ member,
            mask=mean @ self.mask.float() @ member > 0,
            queries=mean @ self.queries,
            keys=mean @ self.keys,
            values=mean @ self.values,
            surprise=torch.zeros(len(mean)).index_add(0, word_of_piece, self.surprise),
            likeliest=[self.likeliest[end - 1] for end in word_of_piece.bincount().cumsum(0)],
            unmerged=self.unmerged or self,
        )

    def reading(self, query: str, key: str) -> tuple[Tensor, list[int]]:
        """How much `query` reads each word, as [head of `heads`, word], and the words of `key`."""
        rows, columns = self.pieces.link(query, key)
        reading = self.weights[:, :, rows].mean(2).flatten(0, 1) @ self.membership()
        word_of_piece = self.pieces.word_of_piece
        return reading[:, : word_of_piece[rows[-1]] + 1], sorted(
            {word_of_piece[n] for n in columns}
        )

    def link(self, query: str, key: str) -> list[Link]:
        """Heads by how much the first `query` after a `key` reads the nearest `key`."""
        reading, keys = self.reading(query, key)
        weights, names = reading[:, keys].sum(-1).tolist(), self.pieces.words().labels()
        reading[:, keys] = 0
        most, rivals = (part.tolist() for part in reading.max(-1))
        links = [
            Link(*head, weights[n], names[rivals[n]] if most[n] else "", most[n])
            for n, head in enumerate(self.heads)
        ]
        return sorted(links, key=lambda link: -link.weight)
