"""The one decode loop, behind `generate`, `stream`, `--verify` and `check`."""

import random
from collections.abc import Iterator

import torch

from common.messages import HeedError
from configs.settings import Sampling
from model.gpt import GPT
from sampling.continuation import Continuation
from sampling.filters import choose
from sampling.predictors import Predictor, recompute
from tuning.decoding import Step


@torch.inference_mode()
def decode(
    model: GPT, rows: list[Continuation], how: Sampling, compiled: Step | None = None
) -> Iterator[None]:
    """Extend the rows a token at a time, pausing after each."""
    context, vocab = model.config.context, rows[0].tokenizer.size
    texts = [row.prompt_ids[-context:] for row in rows]  # what the model sees, from position 0
    length = max(map(len, texts)) + how.tokens
    predictor = Predictor(model, len(rows), length, compiled) if how.cache else None
    sources = [random.Random(None if how.seed is None else row.name(how.seed)) for row in rows]
    restarted = list(range(len(rows)))

    for _ in range(how.tokens):
        logits = predictor(texts, restarted) if predictor else recompute(model, texts)
        if how.verify:
            for row, text, cached in zip(rows, texts, logits, strict=True):
                if not row.done:
                    row.comparison.add(cached, recompute(model, [text])[0])
        tokens = choose(logits[:, :vocab], how, [source.random() for source in sources])
        if max(tokens) >= vocab:
            raise HeedError("the model's logits are not finite; try --precision fp32")
        restarted = []
        for index, (row, token) in enumerate(zip(rows, tokens, strict=True)):
            if row.done:
                continue
            row.add(token)
            texts[index].append(token)
            if len(texts[index]) > context:  # full: keep its last half, and prefill again
                texts[index] = texts[index][-(context // 2) :]
                restarted.append(index)
        yield
        if all(row.done for row in rows):
            break
