"""Text in a scratch file, so that a corpus of any size is worked on a block at a time."""

import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import IO

from common.machine import cores
from common.messages import progress_bar

BOUNDARY = b"\xff"  # ends a document; UTF-8 never uses this byte
CHUNK = 2**17  # bytes in a block: too few for a run of blanks to overflow tiktoken
REACH = 2**12  # bytes by which a block may grow, to end at a good place
SAMPLE = 2**23  # bytes that a vocabulary is trained on

# Where to cut, best first: after a document, a word, a line or a character.
# No token spans the first three, so a cut there changes no token.
CUTS = (BOUNDARY, rb"\S(?= )", rb"\n(?=\S)", rb"(?=[^\x80-\xbf])")


class Text:
    def __init__(self, file: IO[bytes]) -> None:
        self.file = file
        self.size = 0

    def append(self, piece: bytes) -> None:
        self.size += self.file.write(piece)

    def truncate(self, size: int) -> None:
        self.size = self.file.truncate(self.file.seek(size))

    def read(self, start: int, size: int = -1) -> bytes:
        self.file.seek(start)
        return self.file.read(size)

    def blocks(self) -> Iterator[bytes]:
        start = 0
        while block := self.read(start, CHUNK + REACH):
            block = block[: cut(block, CHUNK)]
            yield block
            start += len(block)

    def replace(self, parts: Iterable[bytes]) -> None:
        """In place, so the parts may be what is kept of the blocks while those are being read."""
        end = 0
        for part in parts:
            self.file.seek(end)
            end += self.file.write(part)
        self.truncate(end)

    def sample(self) -> Iterator[str]:
        """At most about SAMPLE bytes, evenly from all over the text."""
        for block in islice(self.blocks(), 0, None, self.size // SAMPLE + 1):
            yield from documents(block)


def cut(block: bytes, start: int) -> int:
    for pattern in CUTS:
        if match := re.compile(pattern).search(block, start):
            return match.end()
    return len(block)


def documents(block: bytes) -> list[str]:
    return [part.decode() for part in block.split(BOUNDARY)]


def parallel(function: Callable, blocks: Iterable[bytes], title: str = "splitting") -> Iterator:
    """`map` on all cores, for work that frees the interpreter. pool.map would read all ahead."""
    with ThreadPoolExecutor(cores()) as pool, progress_bar(title, None) as advance:
        pending = []
        for block in blocks:
            pending.append(pool.submit(function, block))
            advance(len(block))
            if len(pending) > 2 * cores():
                yield pending.pop(0).result()
        for future in pending:
            yield future.result()
