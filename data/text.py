"""A corpus as one UTF-8 scratch file, which can be measured, split and sampled by offset."""

import hashlib
import math
import os
import re
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from common.messages import progress_bar
from configs.settings import Reading
from data.readers import documents
from data.sources import Source

BOUNDARY = b"\xff"  # between documents; UTF-8 never uses this byte
CHUNK = 2**17  # bytes tokenised at once: too few for a run of blanks to overflow tiktoken
HELD_OUT_BLOCKS = 8
VOCABULARY_SAMPLE = 2**23  # bytes

# Where to cut, best first. No token spans the first two, so a cut there changes no token.
CUTS = [
    re.compile(rb"(?=\xff)|(?<=\S)(?= )"),
    re.compile(rb"(?<=\n)(?=\S)"),
    re.compile(rb"(?=[^\x80-\xbf])"),
]

Span = tuple[int, int]


class Text:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file

    def append(self, sources: Sequence[Source], how: Reading) -> tuple[Span, str]:
        """Read the sources. Returns where their text lies, and its digest."""
        start, digest = self.file.seek(0, os.SEEK_END), hashlib.sha256()
        room = how.max_bytes or math.inf
        with progress_bar("reading", how.max_bytes) as advance:
            for piece in pieces(sources, how):
                full = len(piece) >= room
                if full:  # at a whole character
                    piece = piece[: int(room)].decode(errors="ignore").encode()
                self.file.write(piece)
                digest.update(piece)
                advance(len(piece))
                room -= len(piece)
                if full:
                    break
        return (start, self.file.tell()), digest.hexdigest()

    def read(self, start: int, end: int) -> bytes:
        self.file.seek(start)
        return self.file.read(end - start)

    def cut(self, at: int, end: int, reach: int = 4096) -> int:
        """The first good place to cut at or after `at`."""
        if at >= end:
            return end
        near = self.read(at - 1, min(end, at + reach))
        found = (match for pattern in CUTS if (match := pattern.search(near, 1)))
        return at - 1 + next((match.start() for match in found), len(near))

    def chunks(self, spans: Sequence[Span]) -> Iterator[list[str]]:
        """The spans in bounded chunks, each split at the boundaries of documents."""
        for start, end in spans:
            while start < end:
                stop = self.cut(start + CHUNK, end)
                yield [part.decode() for part in self.read(start, stop).split(BOUNDARY)]
                start = stop

    def hold_out(self, size: int) -> tuple[list[Span], list[Span]]:
        """Training and held-out spans: a block at the end of each of a few equal stretches."""
        held = min(size // 10, int(50 * math.sqrt(size)), 2**21)
        blocks = max(1, min(HELD_OUT_BLOCKS, held // 1024))
        edges = [0]
        for block in range(1, blocks + 1):
            end = size * block // blocks
            for at in (end - held // blocks, end):
                edges.append(self.cut(at, size, reach=max(4, min(4096, held // blocks // 4))))
        spans = list(zip(edges, edges[1:], strict=False))
        return spans[0::2], spans[1::2]

    def sample(self, spans: Sequence[Span]) -> Iterator[str]:
        """At most about VOCABULARY_SAMPLE bytes, evenly from all over the spans."""
        share = VOCABULARY_SAMPLE / max(1, sum(end - start for start, end in spans))
        if share < 1:
            piece = CHUNK // 8
            spans = [
                (self.cut(at, end) if at else 0, self.cut(at + piece, end))
                for start, end in spans
                for at in range(start, end, int(piece / share))
            ]
        for chunk in self.chunks(spans):
            yield from chunk

    def alphabet(self, spans: Sequence[Span]) -> int:
        """How many different characters are common enough to deserve a token."""
        codes = np.frombuffer("".join(self.sample(spans)).encode("utf-32-le"), "<u4")
        return int((np.bincount(codes) >= 10).sum())


def pieces(sources: Sequence[Source], how: Reading) -> Iterator[bytes]:
    started = False
    for source in sources:
        for document in documents(source, how):
            opening = started
            for piece in filter(None, document):
                if opening:
                    yield BOUNDARY
                yield piece.encode(errors="replace")  # JSON can spell a lone surrogate
                opening, started = False, True
