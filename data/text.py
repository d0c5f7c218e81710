"""Text in bounded memory: read from files, and worked on a block at a time."""

import io
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from xopen import xopen

from common import cores
from common.messages import HeedError, first_line, listing, progress_bar

BOUNDARY = b"\xff"  # ends a document; UTF-8 never uses this byte
BOUNDARIES = re.compile(b"\xff\xff+")
CHUNK = 2**17  # bytes in a block: too few for a run of blanks to overflow tiktoken
REACH = 2**12  # bytes by which a block may grow, to end at a good place
SAMPLE = 2**23  # bytes that a vocabulary is trained on

# Where to cut a document, best first: after a word, a line or a character.
# No token spans the first two, so a cut there changes no token.
CUTS = (rb"\S(?= )", rb"\n(?=\S)", rb"(?=[^\x80-\xbf])")

PIECE = 2**20  # characters of plain text read at once
LINE = 0  # in place of PIECE: no more than a line
MAX_RECORD = 2**28  # characters in a line, a row or a file that has to be held whole
COMPRESSED = r"\.(gz|gzip|bz2|xz|zst)$"
PACKAGED = (b"%PDF-", b"{\\rtf", b"PK\3\4", b"\xd0\xcf\x11\xe0")  # how such files begin


class Text(io.BufferedRandom):
    """Documents with a boundary after each, in a scratch file or in memory."""

    @property
    def size(self) -> int:
        """Moves to the end, so a write appends. Only for the thread that reads and writes."""
        return self.seek(0, io.SEEK_END)

    def tail(self, size: int) -> bytes:
        self.seek(max(0, self.size - size))
        return self.read()

    def blocks(self) -> Iterator[bytes]:
        """A document that fits in a block is never cut."""
        start = self.seek(0)
        while block := self.read(CHUNK + REACH):
            end = block.rfind(BOUNDARY) + 1 or cut(block, CHUNK)
            yield block[:end]
            start = self.seek(start + end)

    def replace(self, parts: Iterable[bytes]) -> None:
        """In place, so the parts may be what is kept of the blocks while those are being read."""
        end = 0
        for part in parts:
            self.seek(end)
            end += self.write(part)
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


def no_empty_documents(pieces: Iterable[bytes]) -> Iterator[bytes]:
    last = BOUNDARY  # the byte before the piece
    for piece in pieces:
        joined = BOUNDARIES.sub(BOUNDARY, last + piece)
        yield joined[1:]
        last = joined[-1:]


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


def unpacked_name(path: Path) -> str:
    """In lower case, and without the ending of any compression."""
    return re.sub(COMPRESSED, "", path.name.lower())


def suffix(path: Path) -> str:
    return Path(unpacked_name(path)).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """Keep only the reading inside: each decompressor has errors of its own, so all are caught."""
    try:
        # With no name to go by, xopen tells the compression from the content.
        with path.open("rb") as named, open(named.fileno(), "rb", closefd=False) as file:
            yield xopen(file, "rb", threads=0)
    except HeedError:
        raise
    except Exception as error:
        raise HeedError(f"it cannot be read, or is damaged ({first_line(error)})") from None


def read_text(path: Path, encoding: str, size: int) -> Iterator[str]:
    """Pieces of `size` characters and, within reason, the rest of the line."""
    with open_bytes(path) as raw:
        if raw.peek(8).startswith(PACKAGED):
            raise HeedError("it is a PDF, an office file or an archive; save it as text or CSV")
        file = io.TextIOWrapper(raw, encoding)
        mark = "\ufeff"  # of the byte order, and only at the very start
        try:
            while piece := file.read(size) + file.readline(size or MAX_RECORD + 1):
                if "\0" in piece:  # a binary file, or UTF-16 read as bytes
                    raise not_text(encoding, f"a NUL before byte {raw.tell()}")
                if len(piece) > MAX_RECORD:
                    raise HeedError(f"it has a record of over {MAX_RECORD:,} characters; split it")
                yield piece.removeprefix(mark)
                mark = ""
        except UnicodeDecodeError as error:
            at = raw.tell() - len(error.object) + error.start
            raise not_text(encoding, f"at byte {at}") from None


def not_text(encoding: str, where: str) -> HeedError:
    return HeedError(
        f"it is not {encoding} text ({where}); if it is text, name its encoding with "
        "--encoding, such as cp1256, cp1252 or utf-16"
    )


def read_utf8(path: Path) -> str:
    """A small file of prompts, or of text to inspect."""
    try:
        text = "".join(read_text(path, "utf-8", MAX_RECORD))
    except HeedError as error:
        cause = str(error).partition(";")[0]  # its remedy names a flag of `train`
        raise HeedError(f"{path}: {cause}; give a small file of UTF-8 text") from None
    if not text.strip():
        raise HeedError(f"{path} is empty")
    return text


def check_encoding(paths: list[Path], encoding: str) -> None:
    """Most single-byte encodings accept any bytes, and would garble UTF-8 files in silence."""
    try:
        if "é".encode(encoding, "replace").endswith("é".encode()):  # it is UTF-8
            return
    except LookupError:
        raise HeedError(f"--encoding {encoding} is unknown; try cp1256, cp1252 or utf-16") from None
    if wrong := [str(path) for path in paths if is_utf8_beyond_ascii(path)]:
        raise HeedError(
            f"--encoding {encoding} would garble UTF-8 text in {listing(wrong)}; "
            "save all the files in one encoding"
        )


def is_utf8_beyond_ascii(path: Path) -> bool:
    try:  # to its end, where it may yet prove to be something else
        return False in {piece.isascii() for piece in read_text(path, "utf-8", PIECE)}
    except HeedError:
        return False
