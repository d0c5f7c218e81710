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
COMPRESSED = (".gz", ".gzip", ".bz2", ".xz", ".zst")
MAGIC = {b"%PDF-": ".pdf", b"{\\rtf": ".rtf"}  # formats that could pass for text
FORMATS = {
    "a PDF file; save it as text": ".pdf",
    "a Word or other office document; save it as text": ".doc .docx .odt .pages .ppt .pptx .rtf",
    "an e-book; save it as text": ".epub .mobi",
    "a spreadsheet; save it as CSV": ".xls .xlsx .ods .numbers",
    "a pickle; save it as text or JSON Lines": ".pkl .pickle",
    "an archive; unpack it and name the folder": ".zip .tar .tgz .7z .rar",
}


def unpacked_name(path: Path) -> str:
    """In lower case, and without the ending of any compression."""
    return (path.stem if path.suffix.lower() in COMPRESSED else path.name).lower()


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
        cause = getattr(error, "strerror", None) or f"it is damaged ({first_line(error)})"
        raise HeedError(f"cannot read {path}: {cause}") from None


def bounded(record: str, source: object) -> str:
    if len(record) > MAX_RECORD:
        raise HeedError(f"{source} has a record of over {MAX_RECORD:,} characters; split it up")
    return record


def read_text(path: Path, encoding: str, by_line: bool = False) -> Iterator[str]:
    """Pieces or lines. A NUL is refused: it means a binary file, or UTF-16 read as bytes."""

    def not_text(kind: str, where: str = "byte 0") -> HeedError:
        # A name alone proves nothing, as manual.doc shows, so it only words the refusal.
        for description, suffixes in FORMATS.items():
            if kind in suffixes.split():
                return HeedError(f"{path} is {description}")
        return HeedError(
            f"{path} is not {encoding} text (at {where}); if it is text, name its encoding with "
            "--encoding, such as cp1256, cp1252 or utf-16"
        )

    with open_bytes(path) as raw:
        if kind := MAGIC.get(raw.peek(5)[:5]):
            raise not_text(kind)
        file, kind, offset = io.TextIOWrapper(raw, encoding), suffix(path), 0
        try:
            while piece := file.readline(MAX_RECORD + 1) if by_line else file.read(PIECE):
                if "\0" in piece:
                    raise not_text(kind, f"offset {offset + piece.index(chr(0))}, a NUL")
                yield bounded(piece if offset else piece.removeprefix("\ufeff"), path)
                offset += len(piece)
        except UnicodeDecodeError as error:
            raise not_text(kind, f"byte {raw.tell() - len(error.object) + error.start}") from None
        except UnicodeError:  # UTF-16 with no byte order mark
            raise not_text(kind) from None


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


def codec(encoding: str) -> str:
    """Python's own name for the encoding."""
    try:
        "".encode(encoding)  # refuses codecs that are not for text, such as hex
    except LookupError:
        raise HeedError(f"--encoding {encoding} is unknown; try cp1256, cp1252 or utf-16") from None
    return codecs.lookup(encoding).name


def check_encoding(paths: Iterable[Path], encoding: str) -> None:
    """Most single-byte encodings accept any bytes, and would garble UTF-8 files in silence."""
    if codec(encoding).startswith("utf-8"):
        return
    if wrong := [str(path) for path in paths if is_utf8_beyond_ascii(path)]:
        raise HeedError(
            f"--encoding {encoding} would garble UTF-8 text in {listing(wrong)}; "
            "save all the files in one encoding"
        )


def is_utf8_beyond_ascii(path: Path) -> bool:
    try:  # to its end, where it may yet prove to be something else
        return False in {piece.isascii() for piece in read_text(path, "utf-8")}
    except HeedError:
        return False
