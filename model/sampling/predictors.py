"""Next-token logits for a batch of growing texts: through the cache, or recomputed in full."""

import functools
import os
from collections.abc import Callable, Collection

import torch
from torch import Tensor

from data.files import cache_folder
from model.cache import Cache
from model.gpt import GPT

Texts = list[list[int]]


def recompute(model: GPT, texts: Texts) -> Tensor:
    rows = [model(torch.tensor([text], device=model.device), last_only=True) for text in texts]
    return torch.cat(rows)[:, 0].float()


def prefill(model: GPT, cache: Cache, ids: Tensor) -> Tensor:
    positions = torch.arange(ids.size(1), device=ids.device)[None]
    return model(ids, positions, cache.open(positions, restart=True), last_only=True)[:, 0].float()


def step(model: GPT, cache: Cache, ids: Tensor, positions: Tensor) -> Tensor:
    return model(ids, positions, cache.open(positions))[:, 0].float()


@functools.cache
def compiled_step(device: str) -> Callable[..., Tensor]:
    # torch's own place for compiled code is a temporary folder.
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "compiled"))
    import torch._dynamo

    torch._dynamo.config.recompile_limit = max(64, torch._dynamo.config.recompile_limit)
    options = {"cpp_wrapper": True} if device == "cpu" else {"triton.cudagraphs": True}
    return torch.compile(step, fullgraph=True, options=dict(options))


class Predictor:
    """Owns the cache. Between calls each text grows by one token, unless it is `restarted`."""

    def __init__(self, model: GPT, rows: int, length: int, compile: bool) -> None:
        self.model, self.device = model, model.device
        self.cache = Cache(model.config, rows, length, model.embedding.weight)
        self.step = compiled_step(self.device.type) if compile else step
        if compile and self.device.type == "cuda":  # a CUDA graph may then write to them
            for tensor in self.cache.tensors:
                torch._dynamo.mark_static_address(tensor)

    def __call__(self, texts: Texts, restarted: Collection[int]) -> Tensor:
        if len(restarted) < len(texts):
            ids = torch.tensor([text[-1:] for text in texts], device=self.device)
            positions = torch.tensor([[len(text) - 1] for text in texts], device=self.device)
            logits = self.step(self.model, self.cache, ids, positions)
        else:
            logits = torch.empty(len(texts), self.model.config.vocab, device=self.device)
        filled: dict[tuple[int, ...], int] = {}
        for row in restarted:
            twin = filled.setdefault(tuple(texts[row]), row)
            if twin == row:
                ids = torch.tensor([texts[row]], device=self.device)
                logits[row] = prefill(self.model, self.cache.row(row), ids)[0]
            else:  # samples of one prompt share its prefill
                for tensor in (logits, *self.cache.tensors):
                    tensor[row] = tensor[twin]
        return logits
