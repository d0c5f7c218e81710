"""The attention of every head on one text, and what the model predicted there."""

import copy
import math
from itertools import product
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from common.messages import HeedError
from inspection.heads import Head, watch
from inspection.labels import Pieces
from model.formula import by_formula, causal_mask

if TYPE_CHECKING:
    from language_model import LanguageModel

MOST_WEIGHTS = 2**30  # 4 GB
LIKELIEST = 5

Words = tuple[str, str]  # a link's query and key


class Link(NamedTuple):
    layer: int
    head: int
    weight: float
    rival: str  # the other word that the query reads most
    rival_weight: float


class Maps:
    unmerged: Self | None = None  # for words, the maps of their pieces

    def __init__(self, lm: "LanguageModel", ids: list[int], only_layer: int | None = None) -> None:
        self.lm = lm
        self.ids = ids
        self.only_layer = only_layer
        config = lm.model.config
        length = len(ids)
        layers = config.layers if only_layer is None else 1
        if (count := layers * config.heads * length**2) > MOST_WEIGHTS:
            raise HeedError(
                f"these maps would take {count * 4 / 2**30:.0f} GB and the limit is 4; "
                "shorten the text, or choose one --head"
            )
        logits, seen = watch(lm.model, torch.tensor([ids]), last_only=False)
        self.layers = [layer for layer in seen if only_layer in (None, layer)]
        if not self.layers:
            raise HeedError(f"there are no maps to show: the layers that attend are {list(seen)}")
        self.heads: list[Head] = list(product(self.layers, range(config.heads)))
        spell = lm.tokenizer.token_bytes
        self.pieces = Pieces(list(map(spell, ids)))

        self.mask = causal_mask(config, length)  # [query, key]: True where a query may look
        self.weights = torch.empty(len(self.layers), config.heads, length, length)
        for index, layer in enumerate(self.layers):
            self.weights[index] = by_formula(config, seen[layer])[1]
        # [layer, head, token, size], as attention receives them: after norm and RoPE.
        parts = zip(*map(seen.get, self.layers), strict=True)
        self.queries, self.keys, self.values = (torch.cat(x).cpu() for x in parts)

        log_chances = logits[0].float().cpu().log_softmax(-1)
        bits = -log_chances[range(length - 1), ids[1:]] / math.log(2)
        self.surprise = F.pad(bits, (1, 0), value=math.nan)  # nothing predicts the first token
        # After each token: the next ones, with their chances.
        self.likeliest = [
            [
                (self.pieces.label_after(index, spell(token)), math.exp(row[token]))
                for token in row.topk(LIKELIEST).indices.tolist()
            ]
            for index, row in enumerate(log_chances)
        ]

    @property
    def labels(self) -> list[str]:
        return self.pieces.labels(joined=False)

    def map(self, head: Head) -> Tensor:
        return self.weights.flatten(0, 1)[self.heads.index(head)]

    def membership(self) -> Tensor:
        """[piece, word]: 1 where the piece belongs to the word."""
        return F.one_hot(torch.tensor(self.pieces.word_of_piece)).float()

    def words(self) -> Self:
        """Pieces merged into words: summed as keys, averaged as queries, so rows sum to 1."""
        member = self.membership()
        sizes = member.sum(0)
        mean = (member / sizes).T
        words = copy.copy(self)
        words.unmerged = self.unmerged or self
        words.pieces = self.pieces.words()
        words.weights = mean @ self.weights @ member
        words.mask = mean @ self.mask.float() @ member > 0
        words.queries = mean @ self.queries
        words.keys = mean @ self.keys
        words.values = mean @ self.values
        words.surprise = self.surprise.nan_to_num() @ member
        words.surprise[0] = math.nan
        words.likeliest = [self.likeliest[int(end) - 1] for end in sizes.cumsum(0)]
        return words

    def reading(self, query: str, key: str) -> tuple[Tensor, range]:
        """How much `query` reads each word, as [head of `heads`, word], and the words of `key`."""
        rows, columns = self.pieces.link(query, key)
        word_of = self.pieces.word_of_piece
        reading = self.weights[:, :, rows].mean(2).flatten(0, 1) @ self.membership()
        keys = range(word_of[columns[0]], word_of[columns[-1]] + 1)
        return reading[:, : word_of[rows[-1]] + 1], keys

    def link(self, query: str, key: str) -> list[Link]:
        """Heads by how much the first `query` after a `key` reads the nearest `key`."""
        reading, keys = self.reading(query, key)
        names = self.pieces.words().labels(joined=False)
        links = []
        for (layer, head), row in zip(self.heads, reading, strict=True):
            weight = row[keys].sum().item()
            row[keys] = 0
            rival = names[row.argmax()] if row.any() else ""
            links.append(Link(layer, head, weight, rival, row.max().item()))
        return sorted(links, key=lambda link: -link.weight)
