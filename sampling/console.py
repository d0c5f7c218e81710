"""`heed sample` in a terminal: where the prompts come from, and how the texts are printed."""

import itertools
import json
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from checkpoints.run import Run
from common.messages import HeedError, notice, printable
from configs import Sampling
from data.text import BOUNDARY, read_utf8

# Arabic stays legible in JSON, but no character may steer a terminal or break the line.
ESCAPES = {code: f"\\u{code:04x}" for code in (*range(0x7F, 0xA0), 0x2028, 0x2029)}


def converse(
    continuations: Callable,
    run: Run | None,
    options: Sampling,
    interactive: bool,
    copied: bool,
    as_json: bool,
    **source: Any,
) -> None:
    training = training_text(run) if copied else None
    if not interactive:
        return show(continuations(read_prompts(**source), options), training, as_json)
    notice("type a prompt and press Enter; Ctrl-C stops a text, and at the prompt it quits")
    while True:
        print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        try:
            show(continuations([line.rstrip("\r\n")], options), training, as_json)
        except KeyboardInterrupt:
            print()


def read_prompts(prompt: str | None, file: str | None, prompts: str | None) -> list[str]:
    if file:
        return [read_utf8(Path(file))]
    if not prompts:
        return [prompt or ""]
    lines = [line for line in read_utf8(Path(prompts)).split("\n") if line.strip()]
    if not lines:
        raise HeedError(f"{prompts} holds no prompts")
    return lines


def show(texts: Iterator, training: bytes | None, as_json: bool) -> None:
    """Print each prompt with its continuation, as that is generated."""
    tokens = 0
    began = time.perf_counter()
    for number, text in enumerate(texts):
        lines = text.prompter.lines
        if number and not lines and not as_json:
            print("---")
        prompt = text.prompt.text
        whole = ""
        for piece in itertools.chain([prompt], text.read()):
            whole += piece
            if not as_json:
                print(printable(piece), end="", flush=True)
        added = whole.removeprefix(prompt)
        record: dict = {"prompt": prompt, "text": added, "ids": text.ids}
        note = ""
        if training == b"":  # it was asked for, and is gone
            record["copied"] = None
        if training:
            record["copied"] = passage = longest_copied(training, added)
            note = f"\n--- longest copied passage, {len(passage):,} characters: {passage!r}"
            if lines:
                record["new"] = BOUNDARY + whole.encode(errors="replace") + BOUNDARY not in training
                note = "\tnew" if record["new"] else "\tcopied"
        if text.options.verify:
            record |= vars(text.comparison)
        print(json.dumps(record, ensure_ascii=False).translate(ESCAPES) if as_json else note)
        tokens += len(text.ids)
    notice(f"{tokens:,} tokens at {tokens / (time.perf_counter() - began):,.0f} tokens/s")


def training_text(run: Run | None) -> bytes:
    """With a boundary on each side of every document."""
    if run and (corpus := run.corpus()):
        return b"".join([*corpus.spelled(corpus.train), BOUNDARY])
    notice("--copied needs the prepared training text, which is not on this machine")
    return b""


def longest_copied(training: bytes, sample: str) -> str:
    """A window slides along the sample, and grows whenever the training text holds it."""
    best = ""
    for end in range(1, len(sample) + 1):
        passage = sample[end - len(best) - 1 : end]
        if passage.encode() in training:
            best = passage
    return best
