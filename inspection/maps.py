"""The attention of every head on one text."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

from common.messages import HeedError
from inspection.heads import watch
from inspection.labels import Pieces
from model.gpt import GPT

MAX_CELLS = 2**30  # 4 GB of weights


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
    queries: Tensor  # [layer, head, token, size], as attention receives them: after norm and RoPE
    keys: Tensor  # [layer, kv_head, token, size]
    values: Tensor

    @property
    def labels(self) -> list[str]:
        return self.pieces.labels()

    def membership(self) -> Tensor:
        """[piece, word]: 1 where the piece belongs to the word."""
        return torch.nn.functional.one_hot(torch.tensor(self.pieces.word_of_piece())).float()

    def words(self) -> Self:
        """Pieces merged into words: summed as keys, averaged as queries, so rows sum to 1."""
        member = self.membership()
        mean = (member / member.sum(0)).T
        vectors = {name: mean @ getattr(self, name) for name in ("queries", "keys", "values")}
        weights = mean @ self.weights @ member
        return dataclasses.replace(self, pieces=self.pieces.words(), weights=weights, **vectors)

    def link(self, query: str, key: str) -> list[Link]:
        """Heads by how much the first `query` after a `key` reads the nearest `key`."""
        keys = self.pieces.find(key)
        pairs = [(q, k) for q in self.pieces.find(query) for k in reversed(keys) if k[0] <= q[0]]
        if not pairs:
            raise HeedError(
                f"{key!r} comes after {query!r}, and the causal mask lets a word read only itself "
                f"and earlier words, so that weight is 0 in every head; try --link {key} {query}"
            )
        rows, columns = next((pair for pair in pairs if pair[0] != pair[1]), pairs[0])
        read = self.weights[:, :, rows].mean(2)
        weight = read[..., columns].sum(-1)
        read[..., columns] = 0
        rival_weight, rival = (read @ self.membership()).max(-1)
        names = [label.lstrip("\u2423") or label for label in self.pieces.words().labels()]
        links = [
            Link(
                layer,
                head,
                weight[n, head].item(),
                names[rival[n, head]],
                rival_weight[n, head].item(),
            )
            for n, layer in enumerate(self.layers)
            for head in range(weight.size(1))
        ]
        return sorted(links, key=lambda link: -link.weight)


def record(
    model: GPT, ids: list[int], layers: Sequence[int]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Weights, queries, keys and values of the given layers."""
    config = model.config
    if (cells := len(layers) * config.heads * len(ids) ** 2) > MAX_CELLS:
        raise HeedError(
            f"these maps would take {cells * 4 / 2**30:.0f} GB and the limit is 4; "
            "shorten the text, or choose one --head"
        )
    weights = torch.empty(len(layers), config.heads, len(ids), len(ids))
    vectors: list[list[Tensor]] = []

    def keep(layer: int, *tensors: Tensor) -> None:
        weights[len(vectors)] = tensors[-1][0]
        vectors.append([tensor[0].float().cpu() for tensor in tensors[:3]])

    watch(model, torch.tensor([ids]), keep, layers)
    queries, keys, values = map(torch.stack, zip(*vectors, strict=True))
    return weights, queries, keys, values
