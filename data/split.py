"""The held-out text: hold out passages by their hash, and score those that training lacks."""

import math
import random
import re
from collections.abc import Iterable
from itertools import compress, pairwise

import numpy as np

from data.text import BOUNDARY, CHUNK, Text, cut, no_empty_documents, parallel

PASSAGE = 1024  # bytes, on average
FEWEST_PASSAGES = 16  # a small text has shorter passages, to hold out about this many
SHORT_DOCUMENT = 4096 + len(BOUNDARY)  # bytes; up to here, a document is one passage
MOST_HELD = 2**21  # bytes
PRIME = 65521  # a hash's remainder by this says nothing about the hash's size
STRETCH = 32  # bytes, blanks aside: long enough that it seldom recurs by chance
LONG_LINE = 384  # bytes; a longer line counts as several, of 128 bytes and the rest of a word
PART = re.compile(rb".{128}\S{0,32}[\x80-\xbf]*+(?=.{64})")
MOST_SEEN = 1 / 4  # of a passage that is scored
# To bound time and memory, only a share of a large text's stretches is compared.
TRAINING_STRETCHES = 2**21
HELD_STRETCHES = 2**19
LEAST_SHARE = 1 / 16

# A polynomial hash. From its running sums, that of any span is a difference, shifted back.
HASHES = 2**64
BASE = 0x9E3779B97F4A7C15
POWERS = np.full(2 * CHUNK, BASE, np.uint64).cumprod()
INVERSES = np.full_like(POWERS, pow(BASE, -1, HASHES)).cumprod() * BASE


class Lines:
    """Line i is block[edges[i]:edges[i + 1]], with the empty lines and any boundary after it."""

    def __init__(self, block: bytes) -> None:
        self.raw = raw = np.frombuffer(block, np.uint8)
        self.boundary = raw == ord(BOUNDARY)
        breaks = self.boundary | (raw == ord("\n"))
        last_break = breaks & ~np.roll(breaks, -1)
        edges = edges_after(last_break | self.boundary)
        cuts = [0]
        for line in np.flatnonzero(np.diff(edges) > LONG_LINE):
            parts = PART.finditer(block, edges[line], edges[line + 1])
            cuts += map(re.Match.end, parts)
        self.edges = np.sort(np.append(edges[1:], cuts))
        self.sizes = np.diff(self.edges)

        # Blanks are left out, so that indenting and wrapping change no hash.
        # A letter only keeps, in its top bit, whether it starts a word.
        blank = self.boundary | (raw <= ord(" "))
        top_bits = np.append(True, blank[:-1]) * np.uint8(128)
        places = np.flatnonzero(~blank)
        letters = (raw | top_bits).take(places)
        self.sums = np.zeros(len(letters) + 1, np.uint64)
        np.cumsum(letters * POWERS[: len(letters)], out=self.sums[1:])
        self.bounds = places.searchsorted(self.edges)  # the edges, counted in letters
        self.hashes = self.hashes_between(self.bounds)

    def hashes_between(self, bounds: np.ndarray) -> np.ndarray:
        return np.diff(self.sums[bounds]) * INVERSES[bounds[:-1]]

    def stretches(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        """The hashes and starts of those with the lowest hashes: the same ones in any copy."""
        hashes = self.sums[STRETCH:] - self.sums[:-STRETCH]
        hashes *= INVERSES[: len(hashes)]
        starts = np.flatnonzero(hashes < int(share * HASHES))
        return hashes[starts], starts

    def passages(self, size: float, whole: int) -> np.ndarray:
        """The lines that begin one, and then the end. Documents of up to `whole` are not cut."""
        ends = self.edges[1:]
        documents = edges_after(self.boundary)
        number = documents.searchsorted(ends)  # of each line's document, from 1
        in_long = np.diff(documents)[number - 1] > whole
        # A line's chance to be picked is its size over a passage's.
        picked = self.hashes % PRIME * size < self.sizes * PRIME
        ends_document = documents[number] == ends
        return edges_after(picked & in_long | ends_document)


def edges_after(last: np.ndarray) -> np.ndarray:
    """The edges of the runs that end at these places, or at the very end."""
    return np.flatnonzero(np.r_[True, last[:-1], True])


def held_out(train: Text, val: Text, items: bool) -> list[bytes]:
    """The passages of --val, or else some that are taken out of the training text."""
    whole = CHUNK if items else SHORT_DOCUMENT
    if not val.size:
        return hold_out(train, min(whole, train.size // 2))
    passages = []
    for block in val.blocks():
        lines = Lines(block)
        edges = lines.edges[lines.passages(PASSAGE, whole)]
        passages += [block[start:end] for start, end in pairwise(edges)]
    return passages


def hold_out(text: Text, whole: int) -> list[bytes]:
    """Rule 1: take out the passages whose hash is under the share."""
    # Enough for a steady score, and never a large part.
    wanted = min(text.size // 10, int(50 * math.sqrt(text.size)), MOST_HELD)
    size = min(PASSAGE, wanted / FEWEST_PASSAGES)
    share = wanted / text.size
    most = min(text.size, CHUNK) / 2  # of a block; more is one passage, over and over
    passages: list[bytes] = []

    def divide(block: bytes) -> bytes:
        lines = Lines(block)
        cuts = lines.passages(size, whole)
        edges = lines.edges[cuts]
        chosen = lines.hashes_between(lines.bounds[cuts]) < share * HASHES
        taken = chosen.repeat(np.diff(edges))
        if np.count_nonzero(taken) > most:
            return block
        spans = compress(pairwise(edges.tolist()), chosen)
        passages.extend(block[start:end] for start, end in spans)
        # Every boundary stays, or the rest of a long document would run into the next.
        return lines.raw[~taken | lines.boundary].tobytes()

    text.replace(no_empty_documents(parallel(divide, text.blocks())))
    if sum(map(len, passages)) < wanted / 4:  # too few of them differ, so the end is held out
        tail = text.tail(wanted + whole)
        # From the start of a short document, or else from inside a long one.
        document = tail.rfind(BOUNDARY, 0, -wanted) + 1
        start = document or cut(tail[:-1], len(tail) - wanted)
        passages.append(tail[start:])
        text.truncate(text.size - len(passages[-1]))
    passages.sort()  # the threads found them in any order
    random.Random(0).shuffle(passages)  # so that the first part is a fair sample too
    return passages


def unseen(passages: list[bytes], held: Text, training: Iterable[bytes], size: int) -> bytes:
    """Rule 2: the passages that training, in texts of up to `size` bytes, holds little of.

    `held` is all of the passages, one after another.
    """
    share = min(1, max(TRAINING_STRETCHES / size, LEAST_SHARE), HELD_STRETCHES / held.size)

    def marks(block: bytes) -> np.ndarray:
        lines = Lines(block)
        hashes, _ = lines.stretches(share)
        return np.sort(np.append(lines.hashes, hashes))  # searching in order is far faster

    def look_up(block: bytes) -> np.ndarray:
        """The places in the table of those marks that it has."""
        hashes = marks(block)
        places = table[:-1].searchsorted(hashes)
        return places[table[places] == hashes]

    table = np.unique(np.concatenate([*map(marks, held.blocks())]))
    trained = np.zeros(len(table), bool)
    for places in parallel(look_up, training):
        trained[places] = True

    seen = []  # for each byte, whether training holds its line
    for lines in map(Lines, held.blocks()):
        hashes, starts = lines.stretches(share)
        owners = lines.bounds.searchsorted(starts, "right") - 1
        votes = trained[table.searchsorted(hashes)] - 1 / 2
        majority = np.bincount(owners, votes, len(lines.sizes)) > 0
        is_seen = majority | trained[table.searchsorted(lines.hashes)]
        seen.append(is_seen.repeat(lines.sizes))
    sizes = np.array([*map(len, passages)])
    starts = sizes.cumsum() - sizes
    seen_bytes = np.add.reduceat(np.concatenate(seen), starts, dtype=np.int32)
    return b"".join(compress(passages, seen_bytes <= MOST_SEEN * sizes))
