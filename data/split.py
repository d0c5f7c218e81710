"""Which text is held out: passages that the weights have never seen, in any copy.

The passages lie around seeds: the shingles with the lowest hashes. So the text alone decides them,
and a corpus that has grown picks, of its old text, only passages that it held out before.
"""

import base64
import math
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from common.messages import HeedError
from data.copies import Overlap, Sample, drawn_lines, snap
from data.text import BOUNDARY, Span, Text, length, merged, without

MAX_PASSAGE, MAX_PASSAGES = 8192, 2**14
MIN_SIZE = 2**14  # bytes that even one line, repeated, is planned as
FLATTERS = "the score says little about new text"
REPEATS = f"the text repeats itself, so training holds the held-out part: {FLATTERS}"
ALL_SEEN = f"the run in --init has trained on all of this text: {FLATTERS}"
MAYBE_SEEN = (
    "the prepared tokens of the run in --init are gone, so it may have trained on "
    "the text that is now held out; if so, give --val some other text"
)


@dataclass
class Split:
    train: list[Span]
    val: list[Span]
    size: int  # bytes of the sources, with copies counted once
    # For the run's config.yaml. Seeds up to `threshold`, with `passage` bytes around them, were
    # trained on neither by this run nor by those it started from, whose tokens are `earlier`.
    record: dict[str, Any] = field(default_factory=lambda: {"threshold": 0.0, "passage": 0})
    notes: list[str] = field(default_factory=list)


@dataclass
class Earlier:
    """What the weights of --init were trained on."""

    text: Span  # as much of it as is at hand
    complete: bool
    held: int  # bytes that the last of those runs held out of its sources
    record: dict[str, Any]  # of that run's split; empty for format 1


def budget(size: int) -> int:
    """Bytes to hold out: enough for a steady score, and never a large part."""
    return min(size // 10, int(50 * math.sqrt(size)), 2**21)


def distinct(sample: Sample, total: int) -> int:
    size = sample.size()
    return total if size > 0.9 * total else size  # any text repeats a little


def given_split(text: Text, whole: Span, val: Span, earlier: Earlier | None) -> Split:
    """With --val: whatever the sources share with it is left out of training."""
    total = length([whole])
    copies = merged(Overlap(text, [val], whole).copies + drawn_lines(text, whole, val))
    train = without([whole], copies)
    if total and length(train) <= total // 100:
        raise HeedError("--val holds the training text itself; give it other text, or leave it out")
    size = distinct(Sample(text, whole), total) * length(train) // max(1, total)
    split = Split(trimmed(text, train), [val], max(size, min(length(train), MIN_SIZE)))
    if copies:
        split.notes.append(f"left {length(copies):,} bytes out of training: --val holds them too")
    if earlier and (seen := length(Overlap(text, [val], earlier.text).originals)):
        split.notes.append(f"the run in --init has trained on {seen:,} bytes of --val")
    return split


def own_split(text: Text, whole: Span, earlier: Earlier | None, pinned: list[Span]) -> Split:
    """Without --val. `pinned` are the passages that a resumed run held out of this very text."""
    total, sample = length([whole]), Sample(text, whole)
    size = distinct(sample, total)
    wanted = max(budget(size), min(total // 10, 256))
    split = Split([], [], max(size, min(total, MIN_SIZE)))
    held, record = passages(text, sample, wanted)
    if length(held) < min(wanted / 2, 128):  # the text has few letters, or few different ones
        held, record = [(text.cut(total - wanted, total, reach=4), total)], split.record
    if pinned:
        held = pinned
    elif earlier:
        unseen, split.record = unseen_passages(text, sample, wanted, earlier)
        # Even a little text that is surely unseen makes a better score than any that is not.
        if length(unseen) >= min(wanted / 4, 128 if earlier.complete else math.inf):
            held = unseen
        else:
            split.notes.append(ALL_SEEN if earlier.complete else MAYBE_SEEN)
    else:
        split.record = record
    if pinned or earlier:  # the text alone would not lead a resume to them again
        split.record["passages"] = packed(held)

    overlap = Overlap(text, held, whole)
    train = without([whole], held + overlap.copies)
    if mostly_copies := length(train) < total / 2:  # too little would be left to train on
        train, split.record["threshold"] = without([whole], held), 0.0
    if total and (mostly_copies or overlap.stock > 0.9):
        split.notes.append(REPEATS)
    elif size < total:
        split.notes.append(f"with copies counted once, the {total:,} bytes are about {size:,}")
    split.train, split.val = trimmed(text, train), trimmed(text, held)
    return split


def unseen_passages(
    text: Text, sample: Sample, wanted: int, earlier: Earlier
) -> tuple[list[Span], dict[str, Any]]:
    """The earlier text tells exactly what is unseen; without it, the earlier threshold must do."""
    bounds = {name: earlier.record.get(name, 0) for name in ("threshold", "passage")}
    sample.drop_shared(earlier.text)
    if earlier.complete:  # most of what is new should be learnt
        held, record = passages(text, sample, min(wanted, earlier.held + sample.size() // 4))
    else:
        held, record = passages(text, sample, wanted, **bounds)
    held = without(held, Overlap(text, held, earlier.text).originals)
    return held, {name: min(bound, record[name]) for name, bound in bounds.items()}


def passages(
    text: Text, sample: Sample, wanted: int, threshold: float = 1, passage: int = MAX_PASSAGE
) -> tuple[list[Span], dict[str, Any]]:
    """About `wanted` bytes around the best seeds, and the record of that choice."""
    # Long passages keep the text running; many of them keep the score steady.
    passage = max(1, min(passage, int(16 * math.sqrt(wanted)), wanted))
    # A short document is taken whole, so its few shingles must give it a passage's chance.
    ranks = sample.found["hash"] / 2**64 * np.minimum(sample.per_document() / passage, 1)
    chosen, size, reached = set[Span](), 0, 0.0
    for seed in np.argsort(ranks, kind="stable"):
        start, end = span = around(text, int(sample.found["start"][seed]), passage)
        if ranks[seed] > threshold or len(chosen) == MAX_PASSAGES:
            break
        if span not in chosen:
            if size + (end - start) / 2 > wanted:
                break
            chosen.add(span)
            size += end - start
        reached = float(ranks[seed])
    return merged(chosen), {"threshold": reached, "passage": passage}


def around(text: Text, at: int, passage: int) -> Span:
    """The document at this offset if it is short, or else the lines on both sides of it."""
    before = text.read(max(0, at - passage), at).rpartition(BOUNDARY)[2]
    after = text.read(at, at + passage).partition(BOUNDARY)[0]

    def reach(side: bytes) -> int:
        # A run of short lines is a list, and if sorted, it would take all that begin alike.
        near = b"\n".join(side[: passage // 2].split(b"\n")[: max(2, passage // 64)])
        line = near.rfind(b"\n")
        return line if len(side) > len(near) and line >= len(near) / 2 else len(near)

    if len(before) + len(after) < passage:
        return snap(text, at - len(before) - 1), at + len(after)
    return snap(text, at - reach(before[::-1]) - 1), snap(text, at + reach(after))


def trimmed(text: Text, spans: list[Span]) -> list[Span]:
    """A document's span starts with its boundary, for which a token file has its opening token."""
    opening = [
        (start, start + 1) for start, _ in spans[:1] if text.read(start, start + 1) == BOUNDARY
    ]
    return without(spans, opening)


def packed(spans: list[Span]) -> str:
    """Thousands of spans as one short string, for config.yaml."""
    steps = np.diff(np.ravel(spans), prepend=0).astype("<i8")
    return base64.b64encode(zlib.compress(steps.tobytes())).decode()


def unpacked(passages: str | None) -> list[Span]:
    if not passages:
        return []
    edges = np.frombuffer(zlib.decompress(base64.b64decode(passages)), "<i8").cumsum().tolist()
    return list(zip(edges[0::2], edges[1::2], strict=True))


def legacy_split(text: Text, size: int) -> Split:
    """That of format 1: a block at the end of each of a few equal stretches."""
    held = budget(size)
    blocks = max(1, min(8, held // 1024))
    ends = (size * block // blocks for block in range(1, blocks + 1))
    reach = max(4, min(4096, held // blocks // 4))
    val = [
        (text.cut(end - held // blocks, size, reach), text.cut(end, size, reach)) for end in ends
    ]
    return Split(without([(0, size)], val), val, size)
