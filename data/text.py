"""A corpus as one UTF-8 scratch file, which can be measured, split and sampled by offset."""

import hashlib
import os
import random
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import IO, TypeVar

import numpy as np

from common.machine import cores
from common.messages import HeedError, progress_bar
from data.records import documents
from data.sources import Sources

BOUNDARY = b"\xff"  # between documents; UTF-8 never uses this byte
CHUNK = 2**17  # bytes worked on at once: too few for a run of blanks to overflow tiktoken
SHUFFLED = 2**20  # bytes of a list that are shuffled together
VOCABULARY_SAMPLE = 2**23  # bytes

# Where to cut, best first. No token spans the first two, so a cut there changes no token.
CUTS = (rb"(?=\xff)|(?<=\S)(?= )", rb"(?<=\n)(?=\S)", rb"(?=[^\x80-\xbf])")

Span = tuple[int, int]
Item = TypeVar("Item")
Result = TypeVar("Result")


class Text:
    def __init__(self, file: IO[bytes], shuffle: bool = False) -> None:
        """`shuffle` is for a list: in a sorted one, each item would give away the next."""
        self.file, self.shuffle = file, shuffle

    def append(self, pieces: Iterable[bytes]) -> Span:
        start = self.file.seek(0, os.SEEK_END)
        self.file.writelines(pieces)
        end = self.file.tell()
        self.file.write(BOUNDARY)
        return start, end

    def append_sources(self, sources: Sources) -> Span:
        span = self.append(self.pieces(sources))
        if len(sources.errors) == len(sources.found):
            raise HeedError(sources.errors[0])
        return span

    def pieces(self, sources: Sources) -> Iterator[bytes]:
        """A file that the user did not name, and that proves unreadable, is taken back whole."""
        start, size, most = self.file.tell(), 0, sources.options.max_bytes
        with progress_bar("reading", most) as advance:
            for index, source in enumerate(sources.found):
                before, texts = size, documents(source, sources.options, sources.legacy)
                try:
                    for piece in encoded(texts, started=size > 0):
                        if most and size + len(piece) >= most:  # end at a whole character
                            yield piece[: most - size].decode(errors="ignore").encode()
                            return
                        yield piece
                        size += len(piece)
                        advance(len(piece))
                except HeedError as error:
                    if sources.is_named(source):
                        raise
                    sources.errors[index], size = str(error), before
                    self.file.truncate(self.file.seek(start + size))

    def read(self, start: int, end: int) -> bytes:
        self.file.seek(start)
        return self.file.read(end - start)

    def cut(self, at: int, end: int, reach: int = 4096, cuts: Sequence[bytes] = CUTS) -> int:
        """The first good place to cut at or after `at`."""
        if not 0 < at < end:
            return max(0, min(at, end))
        near = self.read(at - 1, min(end, at + reach))
        found = (match for pattern in cuts if (match := re.compile(pattern).search(near, 1)))
        return at - 1 + next((match.start() for match in found), len(near))

    def blocks(self, spans: Iterable[Span]) -> Iterator[tuple[int, bytes]]:
        """The spans in bounded blocks that keep short documents whole, each with its offset."""
        for start, end in spans:
            while start < end:
                stop = self.cut(start + CHUNK, end, cuts=(BOUNDARY, *CUTS))
                yield start, self.read(start, stop)
                start = stop

    def chunks(self, spans: Iterable[Span]) -> Iterator[list[str]]:
        """The blocks as the tokenizer takes them: split into documents, and not too small."""
        chunk, size = bytearray(), SHUFFLED if self.shuffle else CHUNK
        for _, block in self.blocks(spans):
            if chunk and (len(chunk) >= size or not block.startswith(BOUNDARY)):
                yield self.parts(chunk)
                chunk.clear()
            chunk += block
        yield self.parts(chunk)

    def parts(self, chunk: bytearray) -> list[str]:
        parts = [part.decode() for part in chunk.split(BOUNDARY)]
        if self.shuffle:  # the first and the last may go on in another chunk
            inner = parts[1:-1]
            parts[1:-1] = random.Random(0).sample(inner, len(inner))
        return parts

    def digest(self, spans: Iterable[Span]) -> str:
        digest = hashlib.sha256()
        for _, block in self.blocks(spans):
            digest.update(block)
        return digest.hexdigest()

    def sample(self, spans: list[Span]) -> Iterator[str]:
        """At most about VOCABULARY_SAMPLE bytes, evenly from all over the spans."""
        if length(spans) > VOCABULARY_SAMPLE:
            end, piece = spans[-1][1], CHUNK // 8
            stride = piece * end // VOCABULARY_SAMPLE
            starts = range(0, end, stride)
            gaps = [(self.cut(at + piece, end), self.cut(at + stride, end)) for at in starts]
            spans = without(spans, gaps)
        for chunk in self.chunks(spans):
            yield from chunk

    def alphabet(self, spans: list[Span]) -> int:
        """How many different characters are common enough to deserve a token."""
        codes = np.frombuffer("".join(self.sample(spans)).encode("utf-32-le"), "<u4")
        return int((np.bincount(codes) >= 10).sum())


def encoded(texts: Iterable[Iterable[str]], started: bool) -> Iterator[bytes]:
    """The documents' bytes, with a boundary before each but the first of the corpus."""
    for document in texts:
        for index, piece in enumerate(filter(None, document)):
            if started and not index:
                yield BOUNDARY
            yield piece.encode(errors="replace")  # JSON can spell a lone surrogate
            started = True


def length(spans: Iterable[Span]) -> int:
    return sum(end - start for start, end in spans)


def merged(spans: Iterable[Span], gap: int = 0) -> list[Span]:
    """In order, and joined where at most `gap` bytes lie between two."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and start <= joined[-1][1] + gap:
            joined[-1] = joined[-1][0], max(end, joined[-1][1])
        elif start < end:
            joined.append((start, end))
    return joined


def without(spans: list[Span], removed: Iterable[Span]) -> list[Span]:
    """What lies neither in a gap between the spans nor in `removed`."""

    def gaps(spans: list[Span]) -> list[Span]:
        edges = [-1, *(edge for span in spans for edge in span), 2**62]
        return list(zip(edges[0::2], edges[1::2], strict=True))

    return [(start, end) for start, end in gaps(merged([*gaps(spans), *removed])) if start < end]


def parallel(function: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map` on all cores, for work that frees the interpreter. pool.map would read all ahead."""
    workers = cores()
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[Result]] = deque()
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > 4 * workers:
                yield pending.popleft().result()
        yield from (future.result() for future in pending)
