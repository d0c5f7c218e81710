"""Finding copies, edited ones too, by hashing every stretch of a few words (a shingle).

A shingle is kept or not by its hash, so two copies keep the same ones, however few those are.
`Sample` looks at a text against itself, and `Overlap` at its held-out part against the rest.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from common.messages import progress_bar
from data.text import BOUNDARY, CHUNK, CUTS, Span, Text, length, merged, parallel

# Only letters count: not case, blanks or light punctuation, and not the first byte of a UTF-8
# sequence, so that a letter is one byte in Arabic as in English. Lengths below are in letters.
IGNORED = bytes([*range(33), *b".,;:!?'\"", *range(0xC0, 0x100)])
LETTERS = bytes(0 if byte in IGNORED else byte for byte in range(256)).lower()
# Editions of an Arabic text also differ in vowel marks, tatweel, hamza and the dots of a final ya.
ARABIC = dict.fromkeys([*map(chr, range(0x64B, 0x656)), *"\u0670\u0640،؛؟"], " ")
ARABIC |= dict(zip("أإآٱؤئى", "ااااويي", strict=True))
PAIRS = np.tile(np.frombuffer(LETTERS, np.uint8), 256)  # the same, by a byte and the one before it
PAIRS[np.frombuffer("".join(ARABIC).encode(), ">u2")] = [
    LETTERS[x.encode()[-1]] for x in ARABIC.values()
]
LONG, SHORT = 32, 16  # shingles that seldom recur by chance, and ones that fit between edits
COPY = 48  # shared letters that make a copy
GAP, DRIFT = 128, 64  # how far one edit may stretch, and how far edits may shift the text
SAMPLE = 2**17  # shingles that stand for a corpus
MAX_DRAWN = 2**23  # bytes of --val whose lines are held in memory, to be looked for one by one

BASE = 0x9E3779B97F4A7C15  # of a polynomial hash, modulo 2**64
POWERS = np.cumprod(np.full(2 * CHUNK, BASE, np.uint64))
INVERSES = np.cumprod(np.full(2 * CHUNK, pow(BASE, -1, 2**64), np.uint64)) * np.uint64(BASE)

# A shingle lies at start:end, in a document of so many `letters` at left:right. Its `place` is
# counted in letters, and so is the same distance from its neighbours in a re-wrapped copy.
FIELDS = ("place", "start", "end", "left", "right", "letters")
SHINGLE = np.dtype([("hash", "u8"), *((name, "i8") for name in FIELDS), ("whole", "?")])

Filter = Callable[[np.ndarray], np.ndarray]  # hashes -> which of them to keep


def letter_codes(block: bytes) -> np.ndarray:
    """A number for each byte, and 0 for those that do not count."""
    if b"\xd8" not in block and b"\xd9" not in block:  # no Arabic
        return np.frombuffer(block.translate(LETTERS), np.uint8)
    raw = np.frombuffer(b" " + block, np.uint8).astype(np.uint16)
    return PAIRS.take(raw[:-1] << 8 | raw[1:])


def shingles(origin: int, block: bytes, width: int, share: float, keep: Filter) -> np.ndarray:
    """The `share` of a block's shingles with the lowest hashes, and each document as a whole."""
    codes = letter_codes(block)
    offsets = np.flatnonzero(codes != 0)  # of each letter, in the block
    # With running sums of a polynomial, the hash of any stretch is a difference, shifted back.
    sums = np.zeros(len(offsets) + 1, np.uint64)
    np.cumsum(codes.take(offsets) * POWERS[: len(offsets)], out=sums[1:])
    hashes = sums[width:] - sums[:-width]
    hashes *= INVERSES[: len(hashes)]
    first = np.flatnonzero(hashes <= limit(share))
    first = first[keep(hashes[first])]

    # Whole documents join them, or one that is shorter than a shingle would never be found.
    boundaries = np.flatnonzero(np.frombuffer(block, np.uint8) == BOUNDARY[0])
    edges = np.concatenate([[0], boundaries, [len(block)]])  # of the documents, in bytes
    bounds = np.searchsorted(offsets, edges)  # the same, in letters
    filled = np.flatnonzero(np.diff(bounds))
    last = np.concatenate([first + width, bounds[filled + 1]])
    first = np.concatenate([first, bounds[filled]])
    hashes = (sums[last] - sums[first]) * INVERSES[first]

    document = np.searchsorted(bounds, first, "right") - 1
    letters = np.diff(bounds)[document]
    places = first, offsets[first], offsets[last - 1] + 1, edges[document], edges[document + 1]
    fields = [hashes, *(origin + place for place in places), letters, last - first == letters]
    found = np.rec.fromarrays(fields, SHINGLE).view(SHINGLE, np.ndarray)
    return found[(last <= bounds[document + 1]) & keep(hashes)]  # none spans two documents


def limit(share: float) -> int:
    return min(int(share * 2**64), 2**64 - 1)


def every(hashes: np.ndarray) -> np.ndarray:
    return np.ones(len(hashes), bool)


def scan(
    text: Text, spans: list[Span], width: int, share: float, keep: Filter = every
) -> Iterator[np.ndarray]:
    """The shingles of the spans, a block at a time."""

    def work(block: tuple[int, bytes]) -> tuple[np.ndarray, int]:
        return shingles(*block, width, share, keep), len(block[1])

    yield np.zeros(0, SHINGLE)  # so that an empty text can be concatenated too
    with progress_bar("looking for copies", length(spans)) as advance:
        for found, size in parallel(work, text.blocks(spans)):
            advance(size)
            yield found


def among(table: np.ndarray) -> Filter:
    """Tests for the sorted hashes in `table`. A bitmap turns most others away in one step."""
    bitmap = np.zeros(2**22, bool)
    bitmap[table >> 24 & 2**22 - 1] = True

    def keep(hashes: np.ndarray) -> np.ndarray:
        found = bitmap.take((hashes >> 24 & 2**22 - 1).view(np.int64))
        found[found] = table.take(table.searchsorted(hashes[found]), mode="clip") == hashes[found]
        return found

    return keep


class Sample:
    """Long shingles from all over a text, as many for any size of text, and none from a copy."""

    def __init__(self, text: Text, span: Span) -> None:
        self.text, self.share = text, min(1, SAMPLE / max(1, length([span])))
        blocks = scan(text, [span], LONG, self.share, lambda hashes: hashes <= limit(self.share))
        found = np.concatenate(list(blocks))
        found = found[found["place"].argsort(kind="stable")]
        _, first, inverse = np.unique(found["hash"], return_index=True, return_inverse=True)
        is_copy = first[inverse] != np.arange(len(found))
        # What lies between two copied shingles that moved alike is an edit, and not new text.
        copied, place = np.flatnonzero(is_copy), found["place"]
        shift = (place - place[first[inverse]])[copied]
        linked = (np.diff(place[copied]) <= GAP) & (abs(np.diff(shift)) <= DRIFT)
        linked &= (
            np.diff(found["left"][copied]) == 0
        )  # but an item between two repeated ones is new
        depth = np.zeros(len(found), int)  # summed up, 1 inside such an edit
        depth[copied[:-1][linked]] += 1
        depth[copied[1:][linked]] -= 1
        self.found = found[~is_copy & (depth.cumsum() == 0)]

    def drop_shared(self, span: Span) -> None:
        """Forget the shingles that another text holds too."""
        table, seen = np.sort(self.found["hash"]), np.zeros(0, np.uint64)
        for found in scan(self.text, [span], LONG, self.share, among(table)):
            seen = np.union1d(seen, found["hash"]) if len(found) else seen
        self.found = self.found[~np.isin(self.found["hash"], seen)]

    def per_document(self) -> np.ndarray:
        """For each shingle, how many its document has."""
        return np.maximum(self.found["letters"] - LONG + 1, 0) + 1

    def size(self) -> int:
        """An estimate of the bytes of text, with copies counted once."""
        weights = (self.found["right"] - self.found["left"]) / self.per_document()
        return round(weights.sum() / self.share)


class Overlap:
    """What the held-out spans of a text share with the rest of another span of it."""

    copies: list[Span]  # in `other`
    originals: list[Span]  # in `held`
    stock: float  # the share of `held` that is still found without the copies, as stock phrases

    def __init__(self, text: Text, held: list[Span], other: Span) -> None:
        # Fewer shingles of a long text bound the time, and of a long `held` the memory.
        in_time = max(2**21 / max(1, length([other])), 1 / 16)
        self.text, self.share = text, min(1, in_time, 2**19 / max(1, length(held)))
        table = np.concatenate(list(scan(text, held, SHORT, self.share)))
        hashes, first, repeats = np.unique(table["hash"], return_index=True, return_counts=True)
        table, edges = table[first], np.ravel(held)
        hits, is_stock = np.zeros(len(table), int), np.zeros(len(table), bool)
        copies, originals = [], []
        for found in scan(text, [other], SHORT, self.share, among(hashes)):
            found = found[edges.searchsorted(found["start"], "right") % 2 == 0]  # outside `held`
            if not len(found):
                continue
            index = hashes.searchsorted(found["hash"])
            np.add.at(hits, index, 1)
            heads, tails, is_copy = self.runs(found, table[index], hits[index])
            is_stock[index[~is_copy]] = True
            match = table[index[heads]], table[index[tails]]
            copies.append(extents(found[heads], found[tails], *match))
            originals.append(extents(*match, *match))
        self.copies, self.originals = self.spans(copies), self.spans(originals)
        self.stock = repeats[is_stock].sum() / repeats.sum() if len(table) else 1

    def runs(
        self, found: np.ndarray, match: np.ndarray, hits: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The first and last shingle of each copy, and for each shingle whether it is in one.

        A run is shingles of one document, near each other and about as far from their matches.
        It is a copy if it covers enough letters, or if two whole documents are the same.
        """
        shift = (found["place"] - match["place"]) // DRIFT
        order = np.lexsort((found["place"], shift, found["left"]))
        step = np.diff(found["place"][order], prepend=0)
        opens = step > GAP
        for key in (shift, found["left"]):
            opens |= np.diff(key[order], prepend=key[order[0]] - 1) != 0
        starts, run = np.flatnonzero(opens), opens.cumsum() - 1
        heads, tails = order[starts], order[np.append(starts[1:], len(order)) - 1]

        # Each shingle adds the letters since the one before, those that sampling skipped included.
        letters = np.where(opens, SHORT, np.minimum(step, SHORT + 1 / self.share - 1))
        # A phrase that turns up often for its length is as likely in any other text of this kind.
        rare = hits[order] <= 16 + (np.bincount(run, letters)[run] / LONG) ** 2
        shared = np.bincount(run, np.where(rare, letters, 0))
        # Fewer than COPY letters will do if they are most of both documents, or all of one.
        shorter, longer = np.sort([found["letters"][heads], match["letters"][heads]], axis=0)
        enough = np.minimum(np.minimum(COPY, 0.6 * longer), np.maximum(shorter, LONG))
        identical = np.bincount(run, (found["whole"] & match["whole"])[order]) > 0
        chosen, is_copy = identical | (shared >= enough), np.zeros(len(found), bool)
        is_copy[order] = chosen[run]
        return heads[chosen], tails[chosen], is_copy

    def spans(self, stretches: list[np.ndarray]) -> list[Span]:
        """Whole documents where little would be left of them, and otherwise whole words."""
        whole, parts = [], []
        for start, end, left, right in (row for rows in stretches for row in rows.tolist()):
            if (right - left) - (end - start) <= GAP:
                whole.append((left, right))
            else:
                parts.append((start, end))
        words = ((snap(self.text, a - 1), snap(self.text, b)) for a, b in merged(parts, GAP))
        return merged([*whole, *words])


def drawn_lines(text: Text, whole: Span, val: Span) -> list[Span]:
    """The lines that `val` drew from `whole`, as `shuf` does. Some are too short for shingles."""

    def lines(span: Span) -> Iterator[bytes]:
        blocks = (block.replace(BOUNDARY, b"\n") for _, block in text.blocks([span]))
        return chain.from_iterable(block.split(b"\n") for block in blocks)

    if length([val]) > MAX_DRAWN:
        return []
    wanted = set(filter(bytes.strip, lines(val)))
    counts = Counter(filter(wanted.__contains__, lines(whole)))
    if sum(map(len, counts)) <= sum(map(len, wanted)) / 2:  # any two texts share a few lines
        return []
    # A line goes with the break after it, but a whole document with the boundary before it.
    pattern = rb"(?:\xff(?=[^\n\xff]+(?:\xff|\Z)))?([^\n\xff]+)\n?"
    return [
        (start + line.start(), start + line.end())
        for start, block in text.blocks([whole])
        for line in re.finditer(pattern, block)
        if 0 < counts[line[1]] <= 4  # a common line, such as a speaker's name, is a stock phrase
    ]


def extents(head: np.ndarray, tail: np.ndarray, first: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Rows of start, end, left and right. A copy that nears an end of its passage goes on to it."""
    before, after = first["start"] - first["left"], last["right"] - last["end"]
    start = np.maximum(head["start"] - np.where(before <= GAP, before, 0), head["left"])
    end = np.minimum(tail["end"] + np.where(after <= GAP, after, 0), tail["right"])
    return np.stack([start, end, head["left"], head["right"]], axis=1)


def snap(text: Text, at: int) -> int:
    """The next start of a line, word or document, if one is near; or else of a character."""
    return text.cut(at, at + 24, cuts=(rb"(?<=\n)(?!\n)|(?=[ \xff])", CUTS[-1]))
