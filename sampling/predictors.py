"""Next-token logits for a batch of growing texts: through the cache, or recomputed in full."""

import functools
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from model.cache import Cache
from model.gpt import GPT
from tuning.decoding import Step, step

Texts = list[list[int]]


def recompute(model: GPT, texts: Texts) -> Tensor:
    rows = [model(torch.tensor([text], device=model.device), last_only=True) for text in texts]
    return torch.cat(rows)[:, 0].float()


def prefill(model: GPT, cache: Cache, ids: Tensor) -> Tensor:
    positions = torch.arange(ids.size(1), device=ids.device)[None]
    return model(ids, positions, cache.open(positions, restart=True), last_only=True)[:, 0].float()


class Predictor:
    """Owns the cache. Between calls each text grows by one token, unless it is `restarted`."""

    def __init__(self, model: GPT, rows: int, length: int, compiled: Step | None = None) -> None:
        self.model, self.device = model, model.device
        if compiled and self.device.type == "cuda":  # so that requests share a graph
            length = max(256, 1 << (length - 1).bit_length())
        self.cache = Cache(
            model.config, rows, min(length, model.config.context), model.embedding.weight
        )
        self.step = compiled or functools.partial(step, model)

    def __call__(self, texts: Texts, restarted: Collection[int]) -> Tensor:
        if len(restarted) < len(texts):
            # numpy reads a list several times faster than torch does.
            ids = torch.from_numpy(np.array([text[-1:] for text in texts])).to(self.device)
            positions = torch.from_numpy(np.array([[len(text) - 1] for text in texts])).to(
                self.device
            )
            # A text fills no more slots than it has tokens. A CUDA graph needs one shape.
            cache = (
                self.cache if self.device.type == "cuda" else self.cache.first(max(map(len, texts)))
            )
            logits = self.step(cache, ids, positions)
        else:
            logits = torch.empty(len(texts), self.model.config.vocab, device=self.device)
        filled: dict[tuple[int, ...], int] = {}
        for row in restarted:
            twin = filled.setdefault(tuple(texts[row]), row)
            if twin == row:
                ids = torch.tensor([texts[row]], device=self.device)
                logits[row] = prefill(self.model, self.cache.row(row), ids)[0]
            else:  # samples of one prompt share its prefill
                for tensor in (logits, self.cache.held.T, *self.cache.tensors[1:]):
                    tensor[row] = tensor[twin]
        return logits
