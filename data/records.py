"""A source's documents: a text file, its lines, or the records of a table or a data set."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from common.messages import HeedError, first_line, listing
from configs.settings import Reading
from data.readers import MAX_RECORD, PIECE, bounded, open_bytes, read_text, suffix

MAX_JSON = 2**28  # characters in a .json file, which has to be parsed whole
TITLE_ROWS = 20  # how far down a CSV's header may be
JSON, CSV = (".json", ".jsonl", ".ndjson"), (".csv", ".tsv")
ARROW = (".parquet", ".arrow", ".feather")
SEPARATORS = ",;\t|"
LONE = "\0"  # the separator of a table with one column, whose commas are text
DEFAULT_COLUMNS = ("text", "messages", "conversations")

Source = Path | str  # a file, or "hf:NAME"


def documents(source: Source, options: Reading, legacy: bool = False) -> Iterator[Iterable[str]]:
    """Each document, in pieces. `legacy` reads quotes as runs of format 1 did."""
    if isinstance(source, str):
        rows = hub_rows(source, options)
    elif suffix(source) in JSON:
        rows = json_rows(source, options)
    elif suffix(source) in CSV:
        rows = csv_rows(source, options, legacy)
    elif suffix(source) in ARROW:
        rows = arrow_rows(source, options)
    elif options.lines:
        rows = ([line.rstrip()] for line in read_text(source, options.encoding, by_line=True))
    else:
        yield read_text(source, options.encoding)
        return
    for number, cells in enumerate(rows, 1):
        try:
            text = cell_text(cells[0]) if len(cells) == 1 else joined(cells)
        except HeedError as error:
            raise HeedError(f"{source}, record {number}: {error}") from None
        if text.strip():
            yield [bounded(text, source).replace("\r\n", "\n").replace("\r", "\n")]


def joined(cells: Iterable[Any]) -> str:
    """A number is text only beside other fields, as an answer is beside its question."""
    parts = (str(cell) if isinstance(cell, int | float) else cell_text(cell) for cell in cells)
    return "\n".join(filter(str.strip, parts))


def cell_text(cell: Any) -> str:
    if cell is None or isinstance(cell, str):
        return cell or ""
    if isinstance(cell, list) and all(map(is_turn, cell)):
        if cell and not any("content" in turn or "value" in turn for turn in cell):
            raise HeedError(f"a turn needs 'content' or 'value', and has {listing(list(cell[0]))}")
        turns = ((turn.get("role") or turn.get("from") or "", spoken(turn)) for turn in cell)
        return "\n".join(f"{speaker}: {words}" for speaker, words in turns if words)
    found = type(cell).__name__
    raise HeedError(f"expected text and found {found}; choose another field with --column")


def is_turn(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or {"from", "value"} <= value.keys())


def spoken(turn: dict[str, Any]) -> str:
    content = turn.get("content", turn.get("value"))
    parts = content if isinstance(content, list) else [content]  # some may be pictures
    return joined(part.get("text") if isinstance(part, dict) else part for part in parts)


def matching(names: Sequence[str], wanted: str) -> list[str]:
    exact = [name for name in names if name == wanted]
    return exact or [name for name in names if name.strip().lower() == wanted.strip().lower()]


def has_text(names: Sequence[str], options: Reading) -> bool:
    return any(matching(names, wanted) for wanted in options.column or DEFAULT_COLUMNS)


def columns(names: Sequence[str], options: Reading, where: object) -> list[str]:
    default = (wanted for wanted in DEFAULT_COLUMNS if matching(names, wanted))
    chosen = []
    for wanted in options.column or [next(default, "text")]:
        found = matching(names, wanted)
        if len(found) != 1:
            raise HeedError(
                f"{where} has {'several columns' if found else 'no column'} called {wanted!r}; "
                f"its columns are {listing([name[:40] for name in names if name], 20)}; "
                "choose one with --column"
            )
        chosen += found
    return chosen


def csv_header(path: Path, options: Reading) -> tuple[int, str, list[str]]:
    """The header's line number, separator and names. A title may stand above it."""
    top = list(islice(read_text(path, options.encoding, by_line=True), TITLE_ROWS))

    def split(line: str, mark: str) -> list[str]:
        return next(csv.reader([line], delimiter=mark, skipinitialspace=True), [])

    def width(line: str, mark: str) -> int:
        return len(split(line.rstrip().rstrip(mark), mark))

    def is_title(above: str, line: str) -> bool:
        """A title is narrower than its table. Otherwise `line` is a row that says "text"."""
        widths = [(width(above, mark), width(line, mark)) for mark in SEPARATORS]
        return any(a < b for a, b in widths) and not any(a >= b > 1 for a, b in widths)

    first = None
    for number, line in enumerate(top):
        mark = max(SEPARATORS, key=lambda m: (has_text(split(line, m), options), width(line, m)))
        names = split(line, mark)
        header = number, mark if len(names) > 1 else LONE, names
        first = first or (header if any(names) else None)
        if has_text(names, options) and all(is_title(above, line) for above in top[:number]):
            return header
    return first or (0, ",", [])


def is_quoted(lines: Callable[[], Iterator[str]]) -> bool:
    """In most TSV files quotes are just text. But pandas and spreadsheets quote a cell that holds
    a tab or a line break, which leaves ragged lines, or a quote, which they double.
    """
    header, doubled, stray = next(lines()), False, False
    if '"' in header:
        return True
    tabs = header.count("\t")
    for line in (line.rstrip("\n") for line in lines() if '"' in line):
        if line.count("\t") != tabs:  # the quotes are a writer's if they straighten the table
            try:
                rows = csv.reader(lines(), delimiter="\t", strict=True)
                return all(len(row) == tabs + 1 for row in rows if row)
            except csv.Error:
                return False
        for cell in line.split("\t"):
            unclosed = cell.count('"') % 2 == 1 and tabs > 0  # in a lone column, it may close below
            stray |= unclosed or '"' in cell.strip('"').replace('""', "")
            doubled |= '""' in cell or not tabs
    return doubled and not stray


def is_spaced(lines: Iterator[str], separator: str) -> bool:
    """A leading space belongs to its cell, unless the header or a "quoted cell" has one."""
    before_quote = re.compile(f'(?:^|[{separator}]) +"[^"\n{separator}]')
    return f"{separator} " in next(lines) or any(map(before_quote.search, lines))


def csv_rows(path: Path, options: Reading, legacy: bool) -> Iterator[Sequence[Any]]:
    def lines() -> Iterator[str]:
        return islice(read_text(path, options.encoding, by_line=True), above, None)

    csv.field_size_limit(MAX_RECORD)
    # A cell cannot hold a conversation, so a column called "messages" is more likely a count.
    options = replace(options, column=options.column or ("text",))
    above, separator, names = csv_header(path, options)
    if not names:
        return
    chosen = [names.index(name) for name in columns(names, options, path)]
    dialect: dict[str, Any] = {"delimiter": separator, "strict": True}
    if not legacy and (separator == "\t" or (suffix(path), separator) == (".tsv", LONE)):
        dialect["quoting"] = csv.QUOTE_MINIMAL if is_quoted(lines) else csv.QUOTE_NONE
    elif not legacy:
        dialect["skipinitialspace"] = is_spaced(lines(), separator)
    reader = csv.reader(lines(), **dialect)
    try:
        header = next(reader)
        for row in reader:
            if "".join(row).strip() and row != header:
                if len(row) <= max(chosen) or any(row[len(names) :]):
                    raise csv.Error(f"{len(row)} cells under {len(names)} columns")
                yield [row[index] for index in chosen]
    except csv.Error as error:
        raise HeedError(
            f"{path}, line {above + reader.line_num}: {error}; a cell that holds a separator, "
            'a quote or a line break must be in "quotes", with its own quotes doubled'
        ) from None


def json_rows(path: Path, options: Reading) -> Iterator[Sequence[Any]]:
    values = json_values(path, options)
    first = list(islice(values, 2))
    records = unpack(first[0], options, path) if len(first) == 1 else chain(first, values)
    keys, names = None, []
    for number, record in enumerate(records, 1):
        if isinstance(record, dict):
            if record.keys() != keys:
                keys, names = record.keys(), columns([*record], options, f"{path}, record {number}")
            yield [record[name] for name in names]
        else:
            yield [record]


def json_values(path: Path, options: Reading) -> Iterator[Any]:
    """A value on each line, or one in all. `datasets` writes lines under the name .json."""
    pieces = read_text(path, options.encoding)
    start = next(pieces, "")
    # Inside one value, a comma or a colon would stand between the two.
    if suffix(path) != ".json" or re.search(r'[]}"] *\n\s*[\[{"]', start):
        texts: Iterable[str] = read_text(path, options.encoding, by_line=True)
    else:
        texts = [start := "".join([start, *islice(pieces, MAX_JSON // PIECE)])]
    if len(start) > MAX_JSON:
        raise HeedError(f"{path} is over {MAX_JSON:,} characters; save it as .jsonl, which streams")
    decoder = json.JSONDecoder(parse_constant=lambda _: None)  # NaN is pandas' empty cell
    for above, text in enumerate(texts):
        try:
            if text.strip():
                yield decoder.decode(text.rstrip())
        except (ValueError, RecursionError) as error:
            line, reason = getattr(error, "lineno", 1), getattr(error, "msg", first_line(error))
            raise HeedError(
                f"{path}, line {above + line}: not valid JSON ({reason}); "
                "a .json file holds one value, and a .jsonl file one on each line"
            ) from None


def unpack(value: Any, options: Reading, path: Path) -> Iterable[Any]:
    """The records in a file's one value: a list, or a table in any of pandas' layouts."""
    if not isinstance(value, dict):
        return value if is_column(value, options) else [value]
    if has_text(list(value), options):  # one record, or whole columns
        table = {name: value[name] for name in columns(list(value), options, path)}
        if not all(is_column(part, options) for part in table.values()):
            return [value]
        cells = (part.values() if isinstance(part, dict) else part for part in table.values())
        return (dict(zip(table, row, strict=True)) for row in zip_longest(*cells))
    match value:
        case {"columns": [*names], "data": [*rows]} if all(isinstance(row, list) for row in rows):
            return (dict(zip(map(str, names), row, strict=False)) for row in rows)
    for name, part in value.items():  # wrapped, unlike the keywords in a package.json
        is_wrapper = name == "data" or len(value) == 1
        if isinstance(part, list) and part and (is_wrapper or all_have_text(part, options)):
            return part
    by_row = all(map(str.isdigit, value)) or all_have_text(value.values(), options)
    return value.values() if by_row else [value]


def is_column(value: Any, options: Reading) -> bool:
    """Several cells or records, as against one text or one conversation."""
    if isinstance(value, list):
        return not all(map(is_turn, value)) or all_have_text(value, options)
    return isinstance(value, dict)


def all_have_text(records: Iterable[Any], options: Reading) -> bool:
    return all(isinstance(record, dict) and has_text(list(record), options) for record in records)


def arrow_rows(path: Path, options: Reading) -> Iterator[Sequence[Any]]:
    import pyarrow.parquet  # slow to import

    with open_bytes(path) as file:
        try:
            if suffix(path) == ".parquet":
                table = pyarrow.parquet.ParquetFile(file, buffer_size=PIECE)
                names = columns(table.schema_arrow.names, options, path)
                batches = table.iter_batches(1024, columns=names)
            else:  # a stream, as `datasets` saves it, or Feather: a stream behind a signature
                if file.peek(6).startswith(b"ARROW1"):
                    file.read(8)
                batches = pyarrow.ipc.open_stream(file)
                names = columns(batches.schema.names, options, path)
            for batch in batches:
                yield from zip(*(batch[name].to_pylist() for name in names), strict=True)
        except pyarrow.ArrowException as error:
            kind = suffix(path)[1:].title()
            raise HeedError(f"{path} is not a readable {kind} file: {first_line(error)}") from None


def hub_rows(source: str, options: Reading) -> Iterator[Sequence[Any]]:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or local folders reach the network
    import datasets  # slow to import

    try:
        rows = datasets.load_dataset(
            source[3:], options.subset, split=options.split, streaming=True
        )
        for batch in rows.iter(1024):
            names = columns(list(batch), options, source)
            yield from zip(*(batch[name] for name in names), strict=True)
    except HeedError:
        raise
    except Exception as error:  # datasets has no common base for network and format errors
        raise HeedError(
            f"cannot read {source}: {first_line(error.__cause__ or error)}; "
            "check its name, --subset, --split and the network"
        ) from None
