"""A block's lines and 32-byte stretches, all hashed at once with numpy."""

import re

import numpy as np

from data.text import BOUNDARY, CHUNK

STRETCH = 32  # bytes, blanks aside: long enough that it seldom recurs by chance
LONG_LINE = 384  # bytes; a longer line counts as several, of 128 bytes and the rest of a word
PART = re.compile(rb".{128}\S{0,32}[\x80-\xbf]*+(?=.{64})")

# A polynomial hash. From its running sums, that of any span is a difference, shifted back.
HASHES = 2**64
BASE = 0x9E3779B97F4A7C15
POWERS = np.full(2 * CHUNK, BASE, np.uint64).cumprod()
INVERSES = np.full(2 * CHUNK, pow(BASE, -1, HASHES), np.uint64).cumprod() * BASE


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
