"""Texts that are decoded together, each in its own row of the cache."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from common.messages import notice
from configs.settings import Sampling
from model.cache import Cache
from sampling.continuation import Continuation
from sampling.prompts import Prompt, Prompter

MOST_ROWS = 64
MOST_CACHED = 2**14  # tokens in a batch's cache


def batches(
    prompter: Prompter, prompts: Sequence, options: Sampling
) -> Iterator[tuple[list[Continuation], Cache]]:
    model = prompter.model
    encoded = [x if isinstance(x, Prompt) else prompter.encode(x, options.special) for x in prompts]
    longest = max((len(prompt.ids) + bool(prompt.tail) for prompt in encoded), default=0)
    if longest > prompter.context:
        notice(f"a prompt of {longest:,} tokens is cut to its last {prompter.context:,}")
    if prompter.lines and not options.ignore_end:
        options = replace(options, stop=(*options.stop, "\n"))
    length = min(prompter.context, longest + options.tokens + 1)
    rows = min(MOST_ROWS, MOST_CACHED // length or 1)
    waiting = (
        Continuation(prompt, sample, prompter, options)
        for prompt in encoded
        for sample in range(options.samples)
    )
    while texts := list(itertools.islice(waiting, rows)):
        yield texts, Cache(model.config, len(texts), length, model.embedding.weight)
