"""From bytes to text, in bounded memory."""

import codecs
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from xopen import xopen

from common.messages import HeedError, first_line, listing

PIECE = 2**20  # characters of plain text read at once
MAX_RECORD = 2**26  # characters in a line, or in one row of a table
COMPRESSED = (".gz", ".bz2", ".xz", ".zst")
FORMATS = {
    "a PDF file; save it as text": ".pdf",
    "a Word or other office document; save it as text": ".doc .docx .odt .pages .ppt .pptx .rtf",
    "an e-book; save it as text": ".epub .mobi",
    "a spreadsheet; save it as CSV": ".xls .xlsx .ods .numbers",
    "a pickle; save it as text or JSON Lines": ".pkl .pickle",
    "an archive; unpack it and name the folder": ".zip .tar .tgz .7z .rar",
}


def suffix(path: Path) -> str:
    """The kind of file, under any compression."""
    path = Path(path.name.lower())
    return (Path(path.stem) if path.suffix in COMPRESSED else path).suffix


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
        cause = getattr(error, "strerror", None) or f"it is damaged ({first_line(error)})"
        raise HeedError(f"cannot read {path}: {cause}") from None


def not_text(path: Path, encoding: str, where: str) -> HeedError:
    return HeedError(
        f"{path} is not {encoding} text (at {where}); if it is text, name its encoding with "
        "--encoding, such as cp1256, cp1252 or utf-16"
    )


def bounded(record: str, source: object) -> str:
    if len(record) > MAX_RECORD:
        raise HeedError(f"{source} has a record of over {MAX_RECORD:,} characters; split it up")
    return record


def read_text(path: Path, encoding: str, by_line: bool = False) -> Iterator[str]:
    """Pieces or lines. A NUL is refused: it means a binary file, or UTF-16 read as bytes."""
    with open_bytes(path) as raw:
        kind = ".pdf" if raw.peek(5).startswith(b"%PDF-") else suffix(path)
        for description, suffixes in FORMATS.items():
            if kind in suffixes.split():
                raise HeedError(f"{path} is {description}")
        file, offset = io.TextIOWrapper(raw, encoding), 0
        try:
            while piece := file.readline(MAX_RECORD + 1) if by_line else file.read(PIECE):
                if "\0" in piece:
                    raise not_text(path, encoding, f"offset {offset + piece.index(chr(0))}, a NUL")
                yield bounded(piece if offset else piece.removeprefix("\ufeff"), path)
                offset += len(piece)
        except UnicodeDecodeError as error:
            offset = raw.tell() - len(error.object) + error.start
            raise not_text(path, encoding, f"byte {offset}") from None
        except UnicodeError:  # UTF-16 with no byte order mark
            raise not_text(path, encoding, "byte 0") from None


def read_utf8(path: Path) -> str:
    """A small file of prompts, or of text to inspect."""
    if path.stat().st_size > MAX_RECORD:
        raise HeedError(f"{path} is over {MAX_RECORD:,} bytes; use a part of it")
    try:
        text = "".join(read_text(path, "utf-8"))
    except HeedError:
        raise HeedError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():
        raise HeedError(f"{path} is empty")
    return text


def check_encoding(paths: Iterable[Path], encoding: str) -> None:
    """Most single-byte encodings accept any bytes, and would garble UTF-8 files in silence."""
    try:
        "".encode(encoding)
    except LookupError:
        raise HeedError(f"--encoding {encoding} is unknown; try cp1256, cp1252 or utf-16") from None
    if codecs.lookup(encoding).name.startswith("utf-8"):
        return
    if wrong := [str(path) for path in paths if is_utf8_beyond_ascii(path)]:
        raise HeedError(
            f"--encoding {encoding} would garble UTF-8 text in {listing(wrong)}; "
            "save all the files in one encoding"
        )


def is_utf8_beyond_ascii(path: Path) -> bool:
    try:
        return sum(not piece.isascii() for piece in read_text(path, "utf-8")) > 0
    except HeedError:
        return False
