"""Is the model only repeating its training text? The longest passage that a sample shares."""

import sys
from collections.abc import Iterable, Sequence

import numpy as np

from common.messages import printable
from data.corpus import Corpus
from data.text import BOUNDARY
from sampling.text import Continuation

LONG = 50  # characters; a terminal shows a passage in reverse video from here up
AT_ONCE = 2**17  # bytes of samples searched for in one pass over the text
GAP = b"\xfe"  # between samples: no UTF-8 holds it


def print_copied(corpus: Corpus, rows: list[Continuation], lines: bool, as_json: bool) -> None:
    """Each sample with what it copied. A prompt is no part of that, unless it begins an item."""
    known = known_items(corpus, (row.prompt.text + row.text for row in rows)) if lines else set()
    for row, passage in zip(rows, longest_copied(corpus, [row.text for row in rows]), strict=True):
        new = row.prompt.text + row.text not in known
        prompt, text, copied = map(printable, (row.prompt.text, row.text, passage))
        if as_json:
            print(row.json(copied=passage, **{"new": new} if lines else {}))
        elif lines:
            print(f"{prompt}{text}\t{'new' if new else 'copied'}")
        else:
            if len(passage) >= LONG and sys.stdout.isatty():
                text = text.replace(copied, f"\x1b[7m{copied}\x1b[0m", 1)
            share = f"{len(passage):,} of {len(row.text):,} characters"
            print(f"{prompt}{text}\n--- longest copied passage, {share}: {passage!r}")


def longest_copied(corpus: Corpus, samples: Sequence[str]) -> list[str]:
    size = max(1, AT_ONCE // max([1, *(len(sample.encode()) for sample in samples)]))
    groups = (samples[start : start + size] for start in range(0, len(samples), size))
    return [found for group in groups for found in longest(corpus.spelled(corpus.train), group)]


def longest(pieces: Iterable[bytes], samples: Sequence[str]) -> list[str]:
    encoded = [sample.encode() for sample in samples]
    joined, overlap = GAP.join([*encoded, b""]), max(map(len, encoded))
    needles = np.frombuffer(joined, np.uint8)
    begins = (needles & 0xC0) != 0x80  # of a character
    lengths, text = np.zeros(len(needles), np.int64), b""
    for piece in pieces:
        text = text[max(0, len(text) - overlap) :] + piece
        lengths = np.maximum(lengths, matches(np.frombuffer(text + BOUNDARY, np.uint8), needles))
    starts, character = np.flatnonzero(begins), begins.cumsum()
    whole = character[starts + lengths[starts]] - character[starts]  # characters matched from each
    ends = np.cumsum([len(sample) + 1 for sample in samples])
    return [
        sample[counts.argmax() :][: counts.max()]
        for sample, counts in zip(samples, np.split(whole, ends[:-1]), strict=True)
    ]


def matches(text: np.ndarray, needles: np.ndarray) -> np.ndarray:
    """How many bytes from each place in `needles` also stand somewhere in `text`.

    All places in both advance a byte at a time, with a number for the string that they have read.
    A place drops out once the other side has no such string, and few last beyond a word.
    """
    lengths, step = np.zeros(len(needles), np.int64), 0
    starts, places = np.flatnonzero(needles != GAP[0]), np.arange(len(text))
    wanted, read = np.zeros_like(starts), np.zeros(len(text), np.int32)
    while len(starts):
        strings, wanted = np.unique(wanted * 256 + needles[starts + step], return_inverse=True)
        numbers = np.zeros(256 * (max(strings[-1] // 256, read.max()) + 1), np.int32)
        numbers[strings] = np.arange(1, len(strings) + 1)
        read = numbers[read * 256 + text[step:][places]]
        alive = np.flatnonzero(read)
        places, read = places[alive], read[alive] - 1
        found = np.bincount(read, minlength=len(strings))[wanted] > 0
        step += 1
        lengths[starts[found]] = step
        found &= needles[starts + step] != GAP[0]
        starts, wanted = starts[found], wanted[found]
    return lengths


def known_items(corpus: Corpus, items: Iterable[str]) -> set[str]:
    """Those of the items that are whole documents of the training text."""
    wanted, known, last = {item.encode(errors="replace") for item in items}, set(), b""
    overlap = max(map(len, wanted), default=0) + 1
    for piece in corpus.spelled(corpus.train):
        *documents, last = (last[-overlap:] + piece).split(BOUNDARY)
        known |= wanted.intersection(documents)
    return {item.decode() for item in known | wanted & {last} if item}
