"""Files and data sets as a stream of text, in bounded memory."""

import codecs
import csv
import gzip
import io
import itertools
import json
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from common.messages import HeedError, first_line, listing
from configs.settings import Reading

PIECE = 2**20  # characters of plain text read at once
MAX_RECORD = 2**26  # characters in one row of a table
MAX_JSON = 2**28  # characters in a .json file, which has to be parsed whole
TITLE_ROWS = 20  # how far down a CSV's header may be
TABLES = {".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"}
KNOWN_SUFFIXES = TABLES | {".txt", ".md"}

Document = Iterable[str]  # one text, in pieces


def documents(source: Path | str, how: Reading) -> Iterator[Document]:
    if isinstance(source, Path) and suffix(source) not in TABLES:
        yield plain_text(source, how.encoding)
        return
    for number, value in enumerate(cells(source, how), 1):
        if not isinstance(value, str | None):
            raise HeedError(
                f"{source}, record {number}: expected text and found {type(value).__name__}; "
                "choose another field with --column"
            )
        if value and len(value) > MAX_RECORD:
            raise too_long(source)
        if value and not value.isspace():
            yield [value.replace("\r\n", "\n").replace("\r", "\n")]


def cells(source: Path | str, how: Reading) -> Iterator[Any]:
    if isinstance(source, str):
        return hub_cells(source, how)
    if suffix(source) == ".parquet":
        return parquet_cells(source, how)
    return csv_cells(source, how) if suffix(source) in (".csv", ".tsv") else json_cells(source, how)


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    with path.open("rb") as file:
        try:
            yield gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise HeedError(f"{path} is a damaged gzip file: {error}") from None


@contextmanager
def open_text(path: Path, encoding: str) -> Iterator[IO[str]]:
    with open_bytes(path) as raw:
        try:
            yield io.TextIOWrapper(raw, encoding)
        except UnicodeDecodeError as error:
            offset = raw.tell() - len(error.object) + error.start
            raise not_text(path, encoding, f"byte {offset}") from None
        except UnicodeError:  # UTF-16 with no byte order mark
            raise not_text(path, encoding, "byte 0") from None


def not_text(path: Path, encoding: str, where: str) -> HeedError:
    return HeedError(
        f"{path} is not {encoding} text (at {where}); if it is text, name its encoding with "
        "--encoding, such as cp1256, cp1252 or utf-16"
    )


def too_long(source: Path | str) -> HeedError:
    return HeedError(f"{source} has a record of over {MAX_RECORD:,} characters; split it up")


def cleaned(pieces: Iterable[str], path: Path, encoding: str) -> Iterator[str]:
    """Drop a byte order mark, and refuse NUL: it means a binary file, or UTF-16 read as bytes."""
    offset = 0
    for piece in pieces:
        if "\0" in piece:
            raise not_text(path, encoding, f"offset {offset + piece.index(chr(0))}, a NUL")
        yield piece if offset else piece.removeprefix("\ufeff")
        offset += len(piece)


def plain_text(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        yield from cleaned(iter(lambda: file.read(PIECE), ""), path, encoding)


def read_utf8(path: Path) -> str:
    """A small file of prompts, or of text to inspect."""
    if path.stat().st_size > MAX_RECORD:
        raise HeedError(f"{path} is over {MAX_RECORD:,} bytes; use a part of it")
    try:
        text = "".join(plain_text(path, "utf-8"))
    except HeedError:
        raise HeedError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    if not text.strip():
        raise HeedError(f"{path} is empty")
    return text


def lines(path: Path, encoding: str) -> Iterator[str]:
    with open_text(path, encoding) as file:
        for line in cleaned(iter(lambda: file.readline(MAX_RECORD + 1), ""), path, encoding):
            if len(line) > MAX_RECORD:
                raise too_long(path)
            yield line


def check_encoding(sources: Sequence[Path | str], encoding: str) -> None:
    """Most single-byte encodings accept any bytes, and would garble UTF-8 files in silence."""
    try:
        "".encode(encoding)
    except LookupError:
        raise HeedError(f"--encoding {encoding} is unknown; try cp1256, cp1252 or utf-16") from None
    if not codecs.lookup(encoding).name.startswith("utf-8"):
        files = [path for path in sources if isinstance(path, Path) and suffix(path) != ".parquet"]
        if wrong := [str(path) for path in files if is_utf8_beyond_ascii(path)]:
            raise HeedError(
                f"--encoding {encoding} would garble UTF-8 text in {listing(wrong)}; "
                "save all the files in one encoding"
            )


def is_utf8_beyond_ascii(path: Path) -> bool:
    try:
        return sum(not piece.isascii() for piece in plain_text(path, "utf-8")) > 0
    except HeedError:
        return False


def matching(names: Sequence[str], how: Reading) -> list[str]:
    wanted = next(iter(how.column), None) or "text"
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if name.strip().lower() == wanted.strip().lower()]


def column(names: Sequence[str], how: Reading, where: object) -> str:
    found = matching(names, how)
    if len(found) != 1:
        raise HeedError(
            f"{where} has {'several columns' if found else 'no column'} called "
            f"{next(iter(how.column), None) or 'text'!r}; its columns are {listing([n[:40] for n in names], 20)}; "
            "choose one with --column"
        )
    return found[0]


def csv_header(path: Path, how: Reading) -> tuple[int, str, list[str]]:
    """The header's line number, separator and names. A title may stand above it."""
    top = list(itertools.islice(lines(path, how.encoding), TITLE_ROWS))

    def split(line: str, mark: str) -> list[str]:
        return next(csv.reader([line], delimiter=mark), [])

    first = None
    for number, line in enumerate(top):
        mark = max(
            ",;\t|", key=lambda m: (bool(matching(split(line, m), how)), len(split(line, m)))
        )
        names = split(line, mark)
        # A lone column has no separator, so its commas are text.
        header = number, mark if len(names) > 1 else "\0", names
        first = first or (header if any(names) else None)
        # A title is narrower than the table. Otherwise this is a row that happens to say "text".
        above = max((sum(map(bool, split(title, mark))) for title in top[:number]), default=0)
        if matching(names, how) and above < max(2, len(names)):
            return header
    return first or (0, ",", [])


def csv_cells(path: Path, how: Reading) -> Iterator[str]:
    csv.field_size_limit(MAX_RECORD)
    above, separator, names = csv_header(path, how)
    if not names:
        return
    index = names.index(column(names, how, path))
    body = itertools.islice(lines(path, how.encoding), above + 1, None)
    reader = csv.reader(body, delimiter=separator, strict=True)
    try:
        for row in reader:
            if "".join(row).strip() and row != names:
                if len(row) <= index or any(row[len(names) :]):
                    raise csv.Error(f"{len(row)} cells under {len(names)} columns")
                yield row[index]
    except csv.Error as error:
        raise HeedError(
            f"{path}, line {above + 1 + reader.line_num}: {error}; a cell that holds a separator, "
            'a quote or a line break must be in "quotes", with its own quotes doubled'
        ) from None


def json_cells(path: Path, how: Reading) -> Iterator[Any]:
    for number, record in enumerate(json_records(path, how), 1):
        if isinstance(record, dict):
            record = record[column(list(record), how, f"{path}, record {number},")]
        yield record


def json_records(path: Path, how: Reading) -> Iterator[Any]:
    if suffix(path) != ".json":
        for number, line in enumerate(lines(path, how.encoding), 1):
            if line.strip():
                yield parse_json(line.rstrip(), path, number)
        return
    text = "".join(itertools.islice(plain_text(path, how.encoding), MAX_JSON // PIECE + 1))
    if len(text) > MAX_JSON:
        raise HeedError(
            f"{path} has over {MAX_JSON:,} characters; save it as .jsonl, which streams"
        )
    content = parse_json(text, path, 1) if text.strip() else []
    if isinstance(
        content, dict
    ):  # one record, {"text": [...]}, or records wrapped as {"data": [...]}
        lists = [name for name, value in content.items() if isinstance(value, list)]
        wrapped = len(lists) == 1 and not matching(list(content), how)
        content = content[lists[0] if wrapped else column(list(content), how, path)]
    yield from content if isinstance(content, list) else [content]


def parse_json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        raise HeedError(
            f"{path}, line {line + error.lineno - 1}: not valid JSON ({error.msg}); "
            "a .json file holds one value, and a .jsonl file one on each line"
        ) from None


def parquet_cells(path: Path, how: Reading) -> Iterator[Any]:
    import pyarrow.parquet

    try:
        with open_bytes(path) as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=PIECE)
            name = column(table.schema_arrow.names, how, path)
            for batch in table.iter_batches(1024, columns=[name]):
                yield from batch.column(0).to_pylist()
    except pyarrow.ArrowException as error:
        raise HeedError(f"{path} is not a readable Parquet file: {first_line(error)}") from None


def hub_cells(source: str, how: Reading) -> Iterator[Any]:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or local folders reach the network
    import datasets

    try:
        rows = datasets.load_dataset(source[3:], how.subset, split=how.split, streaming=True)
        for batch in rows.iter(1024):
            yield from batch[column(list(batch), how, source)]
    except HeedError:
        raise
    except Exception as error:  # datasets has no common base for network and format errors
        raise HeedError(
            f"cannot read {source}: {first_line(error.__cause__ or error)}; "
            "check its name, --subset, --split and the network"
        ) from None
