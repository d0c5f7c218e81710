"""The held-out text."""

import math
import random
import re
from collections.abc import Iterable
from itertools import chain, compress, pairwise

import numpy as np

from data.text import BOUNDARY, CHUNK, Text, cut, parallel

PASSAGE = 1024  # bytes, on average
FEWEST_PASSAGES = 16  # a small text has shorter passages, to hold out about this many
SHORT_DOCUMENT = 4096  # bytes; up to here, a document is one passage
PRIME = 65521  # a hash's remainder by this says nothing about the hash's size
STOCK = 8  # what training holds more often than this is a stock phrase, and no copy
# To bound time and memory, only a share of a large text's stretches is compared.
COMPARED = 2**21
LEAST_SHARE = 1 / 16
MOST_HELD = 2**19

STRETCH = 32  # bytes, blanks aside: long enough that it seldom recurs by chance
LONG_LINE = 384  # bytes; a longer line counts as several, of 128 bytes and the rest of a word
PART = re.compile(rb".{128}\S{0,32}[\x80-\xbf]*+(?=.{64})")

# A polynomial hash. From its running sums, that of any span is a difference, shifted back.
HASHES = 2**64
BASE = 0x9E3779B97F4A7C15
POWERS = np.full(2 * CHUNK, BASE, np.uint64).cumprod()
INVERSES = np.full(2 * CHUNK, pow(BASE, -1, HASHES), np.uint64).cumprod() * BASE


def hold_out(text: Text, held: Text) -> None:
    """Rule 1: move the passages whose hash is under the share from `text` to `held`."""
    # Enough for a steady score, and never a large part.
    wanted = min(text.size // 10, int(50 * math.sqrt(text.size)), 2**21)
    passages: list[bytes] = []

    def divide(block: bytes) -> bytes:
        lines = Lines(block)
        cuts = passage_cuts(lines, wanted)
        chosen = lines.hashes(lines.bounds[cuts]) < wanted / text.size * HASHES
        spans = [*compress(pairwise(lines.edges[cuts].tolist()), chosen)]
        kept = without(block, spans)
        if len(kept) < len(block) / 2:  # one passage, over and over
            return block
        passages.extend(block[start:end] for start, end in spans)
        return kept

    text.replace(parallel(divide, text.blocks()))
    if sum(map(len, passages)) < wanted / 4:  # too few of them differ, so the end is held out
        tail = text.read(text.size - wanted)
        passages.append(tail[cut(tail[:-1], 0) :])
        text.truncate(text.size - len(passages[-1]))
    passages.sort()  # the threads found them in any order
    random.Random(0).shuffle(passages)  # so that the first part is a fair sample too
    held.append(b"".join(passages))


def passage_cuts(lines: "Lines", wanted: int) -> np.ndarray:
    """The numbers of the lines that begin a passage, and of the one after the last."""
    size = min(PASSAGE, wanted / FEWEST_PASSAGES)
    ends = lines.edges[1:]
    documents = edges_after(lines.boundary)
    number = documents.searchsorted(ends)  # of each line's document, from 1
    in_long = np.diff(documents)[number - 1] > min(SHORT_DOCUMENT, wanted)
    # A line's chance to be picked is its size over a passage's.
    picked = lines.hashes(lines.bounds) % PRIME * size < lines.sizes * PRIME
    return edges_after(picked & in_long | (documents[number] == ends))


class Overlap:
    """Rule 2: how often a training text of `size` bytes holds each held-out line and stretch."""

    def __init__(self, held: Text, training: Iterable[bytes], size: int) -> None:
        self.share = min(1, max(COMPARED / size, LEAST_SHARE), MOST_HELD / held.size)
        hashes = [Lines(block).marks(self.share)[0] for block in held.blocks()]
        self.table = np.unique(np.concatenate(hashes))
        self.counts = np.zeros(len(self.table) + 1, int)
        self.counts[-1] = STOCK  # for all that is not in the table
        self.suspects = []  # each block's marks that may yet prove rare, which are few
        for edges, slots, owners, weights in parallel(self.look_up, training):
            np.add.at(self.counts, slots, 1)
            rare = self.counts[slots] <= STOCK
            spans = edges[owners[rare, None] + [0, 1]]
            self.suspects.append((spans, slots[rare], owners[rare], weights[rare]))

    def look_up(self, block: bytes) -> tuple:
        """The block's edges and marks, with each hash turned into its place in the table, or -1."""
        lines = Lines(block)
        hashes, owners, weights = lines.marks(self.share)
        order = hashes.argsort()  # searching in order is several times faster
        slots = np.empty_like(order)
        slots[order] = self.table[:-1].searchsorted(hashes[order])
        slots[self.table[slots] != hashes] = -1
        return lines.edges, slots, owners, weights

    def copies(self, slots: np.ndarray, owners: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """For each mark, whether its line is a copy."""
        rare = (self.counts[slots] > 0) & (self.counts[slots] <= STOCK)
        return np.bincount(owners, weights * rare)[owners] > 1 / 2

    def drop_copies(self, training: Text) -> None:
        training.replace(
            without(block, np.unique(spans[self.copies(*marks)], axis=0))
            for block, (spans, *marks) in zip(training.blocks(), self.suspects, strict=True)
        )
        self.counts[self.counts <= STOCK] = 0  # only stock phrases are left

    def unseen(self, held: Text) -> bytes:
        """The rule turned round: the held-out text without the lines that training holds."""
        kept = []
        for block in held.blocks():
            edges, slots, owners, weights = self.look_up(block)
            sizes = np.diff(edges)
            is_stock = self.counts[slots] > STOCK
            stock = is_stock[: len(sizes)]
            seen = self.copies(slots, owners, weights)[: len(sizes)]
            # A short line or one stretch recurs by chance, but a long line or all of a line's
            # stretches only in text that repeats itself.
            seen |= stock & (sizes > STRETCH)
            seen |= np.isclose(np.bincount(owners, weights * is_stock) - stock, 1)
            # Other stock lines go with the line before them, or little else might be left.
            leaders = np.maximum.accumulate(np.arange(len(seen)) * (seen | ~stock))
            kept.append(without(block, compress(pairwise(edges), seen[leaders])))
        return b"".join(kept)


def without(block: bytes, spans: Iterable) -> bytes:
    edges = [0, *chain(*spans), None]
    return b"".join(block[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


class Lines:
    """Line i is block[edges[i]:edges[i + 1]], with the empty lines and any boundary after it."""

    def __init__(self, block: bytes) -> None:
        raw = np.frombuffer(block, np.uint8)
        self.boundary = raw == ord(BOUNDARY)
        breaks = self.boundary | (raw == ord("\n"))
        edges = edges_after(breaks & ~np.roll(breaks, -1) | self.boundary)
        cuts = [0]
        for line in np.flatnonzero(np.diff(edges) > LONG_LINE):
            cuts += map(re.Match.end, PART.finditer(block, *edges[line : line + 2]))
        self.edges = np.sort(np.append(edges[1:], cuts))
        self.sizes = np.diff(self.edges)

        # Blanks are left out, so that indenting and wrapping change no hash.
        # A letter only keeps, in its top bit, whether it starts a word.
        blank = self.boundary | (raw <= ord(" "))
        places = np.flatnonzero(~blank)
        letters = (raw | np.append(True, blank[:-1]) * np.uint8(128)).take(places)
        self.sums = np.zeros(len(letters) + 1, np.uint64)
        np.cumsum(letters * POWERS[: len(letters)], out=self.sums[1:])
        self.bounds = places.searchsorted(self.edges)  # the edges, counted in letters

    def hashes(self, bounds: np.ndarray) -> np.ndarray:
        """Of the text between each of these bounds and the next."""
        return np.diff(self.sums[bounds]) * INVERSES[bounds[:-1]]

    def marks(self, share: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The hash, line and weight of each line, and then of that share of the stretches.

        Those are the ones with the lowest hashes, and so the same ones in any copy.
        A line weighs 1, and so do all its stretches together.
        """
        stretches = self.sums[STRETCH:] - self.sums[:-STRETCH]
        stretches *= INVERSES[: len(stretches)]
        starts = np.flatnonzero(stretches < int(share * HASHES))
        counts = np.diff(starts.searchsorted(self.bounds))
        counts = np.append(np.ones_like(counts), counts)
        hashes = np.append(self.hashes(self.bounds), stretches[starts])
        owners = np.tile(np.arange(len(self.sizes)), 2).repeat(counts)
        return hashes, owners, 1 / counts.repeat(counts)


def edges_after(last: np.ndarray) -> np.ndarray:
    """The edges of the runs that end at these places, or at the very end."""
    return np.flatnonzero(np.r_[True, last[:-1], True])
