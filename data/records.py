"""A source's documents: a text file, its lines, or the records of a table or a data set."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from common.messages import HeedError
from configs.settings import Reading
from data.readers import read_text, suffix
from data.tables import READERS, hub_rows, is_conversation
from data.text import BOUNDARY, documents
from data.tokenizer import composed

WORDS = ("content", "value", "parts", "text")  # where a turn of a conversation has its words
END_OF_TEXT = re.compile(rb"<\|endoftext\|>(?:\s*<\|endoftext\|>)*[ \t]*(?:\n+|\Z)")
CONTINUATION = bytes(range(0x80, 0xC0))  # of a UTF-8 character, after its first byte

Source = Path | str  # a file, or "hf:NAME"


def pieces(source: Source, options: Reading, room: int, nfc: bool) -> Iterator[bytes]:
    """About `room` bytes of the source's text at most, with a boundary after each document."""
    last = BOUNDARY
    for piece in raw_pieces(source, options):
        if nfc:
            piece = BOUNDARY.join(composed(part).encode() for part in documents(piece))
        if last.endswith(BOUNDARY):  # no document is empty
            piece = piece.lstrip(BOUNDARY)
        if len(piece) > room:
            whole = piece[: room + 1].rstrip(CONTINUATION)[:-1]  # ends with a whole character
            yield whole.rstrip(BOUNDARY) + BOUNDARY
            return
        yield piece
        room -= len(piece)
        last = piece or last


def raw_pieces(source: Source, options: Reading) -> Iterator[bytes]:
    if isinstance(source, str):
        texts = map(row_text, hub_rows(source, options))
    elif reader := READERS.get(suffix(source)):
        texts = map(row_text, reader(source, options))
    elif options.lines:
        texts = map(str.rstrip, read_text(source, options.encoding, by_line=True))
    else:
        yield from map(encoded, read_text(source, options.encoding))
        yield BOUNDARY
        return
    for text in filter(str.strip, texts):
        yield encoded(text).rstrip(BOUNDARY) + BOUNDARY


def encoded(text: str) -> bytes:
    return END_OF_TEXT.sub(BOUNDARY, text.encode(errors="replace"))  # JSON has lone surrogates


def row_text(cells: Iterable) -> str:
    text = joined(map(cell_text, cells))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def cell_text(cell: Any) -> str:
    if is_conversation(cell):
        return joined(map(turn_text, cell))
    if isinstance(cell, list | dict | bytes):
        raise HeedError(f"expected text and found {cell!r:.60}; choose a field with --column")
    return words(cell)


def turn_text(turn: dict) -> str:
    if turn.keys().isdisjoint([*WORDS, "tool_calls"]):
        raise HeedError(f"a turn needs one of the fields {WORDS}, and has {[*turn]}")
    text = words(turn)
    return text and f"{turn.get('role') or turn.get('from') or ''}: {text}"


def words(value: Any) -> str:
    """Of a cell, a turn, or a turn's parts, some of which may be pictures."""
    if isinstance(value, dict):
        return words([*map(value.get, WORDS)])
    if isinstance(value, list):
        return joined(map(words, value))
    return "" if value is None else str(value)


def joined(texts: Iterable[str]) -> str:
    return "\n".join(filter(str.strip, texts))
