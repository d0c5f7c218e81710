"""A source's documents: a text file, its lines, or the rows of a table or a data set."""

import csv
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import chain, islice, pairwise, zip_longest
from pathlib import Path
from typing import Any

from common.messages import HeedError, listing, notice
from common.options import without
from configs import Reading
from data.text import BOUNDARY, LINE, MAX_RECORD, PIECE, open_bytes, read_text, suffix
from data.tokenizer import composed

WORDS = ("content", "value", "parts", "text")  # where a turn of a conversation has its words
END_OF_TEXT = re.compile(rb"<\|endoftext\|>(?:\s*<\|endoftext\|>)*[ \t]*(?:\n+|\Z)")

Source = Path | str  # a file, or "hf:NAME"

DEFAULT_COLUMNS = ("text", "messages", "conversations")
TITLE_ROWS = 20  # how far down a CSV's header may be
SEPARATORS = ",;\t|"
LONE = "\0"  # the separator of a table with one column, whose commas are text
BATCH = 1024  # rows read at once
DOUBLED_QUOTE = re.compile(r'(^|\t)"[^"\t]*""')
OPEN_QUOTE = re.compile('"[^"]*')
SPACED_QUOTE = r'(?m)(^|[%s]) +"\w'
TWO_VALUES = re.compile(r'[]}"] *\n\s*[\[{"]')  # inside one, a comma or colon would stand between
JSON = json.JSONDecoder(parse_constant=lambda _: None)  # NaN is pandas' empty cell

Names = Sequence[str]


def pieces(source: Source, options: Reading, nfc: bool) -> Iterator[bytes]:
    """The source's text, with a boundary after each document."""

    def encoded(text: str) -> bytes:
        text = composed(text) if nfc else text
        return END_OF_TEXT.sub(BOUNDARY, text.encode(errors="replace"))  # JSON has lone surrogates

    if isinstance(source, str):
        texts = map(row_text, hub_rows(source, options))
    elif reader := READERS.get(suffix(source)):
        texts = map(row_text, reader(source, options))
    elif options.lines:
        texts = map(str.rstrip, read_text(source, options.encoding, LINE))
    else:
        yield from map(encoded, read_text(source, options.encoding, PIECE))
        yield BOUNDARY
        return
    for text in filter(str.strip, texts):
        yield encoded(text) + BOUNDARY


def row_text(cells: Iterable) -> str:
    text = joined(map(cell_text, cells))
    return text.replace("\r\n", "\n").replace("\r", "\n")


def cell_text(cell: Any) -> str:
    if is_conversation(cell):
        return joined(map(turn_text, cell))
    if isinstance(cell, list | dict | bytes):
        raise HeedError(
            f"expected text and found {cell!r:.60}; "
            "choose a field with --column, or save one record on each line"
        )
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


def matching(names: Iterable[str], wanted: Names) -> list[str]:
    """The names that spell the wanted columns, or else the default ones, in any letter case."""
    wanted = wanted or DEFAULT_COLUMNS
    return [name for one in wanted for name in names if name.strip().lower() == one.strip().lower()]


def columns(names: Iterable[str], wanted: Names) -> list[str]:
    chosen = []
    for one in wanted or matching(names, ())[:1] or ["text"]:
        found = [name for name in names if name == one] or matching(names, [one])
        if len(found) != 1:
            raise HeedError(
                f"there must be one column called {one}, and the columns are "
                f"{listing([name[:40] for name in names], 20)}; choose one with --column"
            )
        chosen += found
    return chosen


def is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(turn, dict) and turn.keys() & {"role", "from"} for turn in value
    )


def csv_rows(path: Path, options: Reading) -> Iterator[list]:
    def lines(start: int = 0) -> Iterator[str]:
        return islice(read_text(path, options.encoding, LINE), start, None)

    csv.field_size_limit(MAX_RECORD)
    wanted = options.column or ["text"]  # a cell cannot hold a conversation
    top = [*islice(lines(), TITLE_ROWS), ""]
    above, separator = csv_header(top, wanted)
    if "".join(top[:above]).strip():
        notice(f"{path}: the header is on line {above + 1}, so what is above it is not read")
    is_tsv = separator == "\t" or separator == LONE and suffix(path) == ".tsv"
    quoted = not is_tsv or is_quoted(lines(above))
    # A leading space belongs to its cell, unless the header or a "quoted cell" has one.
    spaced = f"{separator} " in top[above] or re.search(SPACED_QUOTE % separator, "".join(top))
    reader = csv.reader(
        lines(above),
        delimiter=separator,
        quotechar='"' if quoted else None,
        skipinitialspace=bool(spaced),
        strict=True,
    )
    try:
        header = next(reader, wanted)
        chosen = [*map(header.index, columns(header, wanted))]
        for row in reader:
            if "".join(row).strip() and row != header:
                ragged = is_tsv and quoted and len(row) != len(header)  # stray quotes merged rows
                if ragged or len(row) <= max(chosen) or any(row[len(header) :]):
                    raise csv.Error(f"{len(row)} cells under {len(header)} columns")
                yield [row[index] for index in chosen]
    except csv.Error as error:
        raise HeedError(
            f"line {above + reader.line_num}: {error}; a cell that holds a separator, a quote or "
            'a line break must be in "quotes", with its own quotes doubled'
        ) from None


def csv_header(top: list[str], wanted: Names) -> tuple[int, str]:
    """The header's line and separator. It has the column, or is as wide as the line below it."""
    above = ""
    for number, (line, below) in enumerate(pairwise(top)):
        separator = max(SEPARATORS, key=line.count)
        names = cells(line, separator)
        found = matching(names, wanted)
        # Right under other text, "call, text, or write" is a row of one column.
        is_prose = f"{separator} " in line and above.rstrip()[-1:] not in SEPARATORS
        if (
            len(names) > 1
            and not is_prose
            and (found or len(names) == len(cells(below, separator)))
        ):
            return number, separator
        if found and not any(map(str.strip, top[:number])):
            return number, separator if separator in line else LONE
        above = line
    return 0, ","


def cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line.rstrip(separator + "\n")], delimiter=separator))


def is_quoted(lines: Iterator[str]) -> bool:
    """In most TSV files quotes are text. Programs that quote cells leave one of three traces."""
    header = next(lines, "")
    tabs = header.count("\t")
    for line in lines:
        if '"' in line:
            # In a table of one column, the tabs cannot show that a cell goes on in the next line.
            is_broken = line.count("\t") != tabs or not tabs and OPEN_QUOTE.fullmatch(line)
            if is_broken or DOUBLED_QUOTE.search(line):
                return True
    return '"' in header


def json_rows(path: Path, options: Reading) -> Iterator[list]:
    """A record on each line, or one value in all. `datasets` writes lines under the name .json."""
    read = partial(read_text, path, options.encoding)
    if suffix(path) == ".json" and not TWO_VALUES.search(next(read(PIECE), "")):
        values: Iterator = map(parsed, ["".join(read(MAX_RECORD))])
    else:
        values = (parsed(line, above) for above, line in enumerate(read(LINE)) if line.strip())
    first = [*islice(values, 2)]
    records = unpack(first[0], options.column) if len(first) == 1 else chain(first, values)
    chosen = lru_cache(columns)  # most records have the same fields
    for record in records:
        if isinstance(record, dict):
            yield [record[name] for name in chosen(tuple(record), options.column)]
        else:
            yield [record]


def parsed(text: str, above: int = 0) -> Any:
    try:
        return JSON.decode(text.rstrip())
    except (ValueError, RecursionError) as error:
        raise HeedError(
            f"line {above + getattr(error, 'lineno', 1)} is not valid JSON; "
            "a .json file holds one value, and a .jsonl file one on each line"
        ) from None


def unpack(value: Any, wanted: Names) -> Iterable:
    """The records in a file's one value."""
    match value:
        case list() if not is_conversation(value) or are_records(value, wanted):
            return value
        case {"columns": [*names], "data": [[*_], *_] as rows}:
            return (dict(zip(map(str, names), row, strict=False)) for row in rows)
        case dict() if matching(value, wanted):  # one record, or whole columns
            names = columns(value, wanted)
            table = [column_cells(value[name]) for name in names]
            rows = (dict(zip(names, row, strict=True)) for row in zip_longest(*table))
            rest = record_lists(without(value, {*names}), wanted)
            beside = (part for part in rest if are_records(part, wanted))
            return chain(rows if all(table) else [value], *beside)
        case dict() if "".join(value).isdigit() or are_records(value.values(), wanted):
            return value.values()
        case dict() if lists := [*record_lists(value, wanted)]:
            return chain(*lists)
    return [value]


def column_cells(value: Any) -> Iterable:
    """Nothing, if the value is a single cell."""
    if isinstance(value, dict):
        return value.values()
    return value if isinstance(value, list) and not is_conversation(value) else []


def are_records(values: Iterable, wanted: Names) -> bool:
    return all(isinstance(value, dict) and matching(value, wanted) for value in values)


def record_lists(wrapper: dict, wanted: Names) -> Iterator[list]:
    """All that may be text in it, so that none is passed over in silence."""
    for name, part in wrapper.items():
        if are_records([part], wanted):
            yield [part]
        elif isinstance(part, dict) and name != "schema":  # which pandas writes beside "data"
            yield from record_lists(part, wanted)
        elif isinstance(part, list):
            kinds = {*map(type, part)}
            if name == "data" or dict in kinds:
                yield part
            elif kinds & {str, list}:  # a column, which is read only if --column names it
                yield [wrapper]


def arrow_rows(path: Path, options: Reading) -> Iterator[tuple]:
    import pyarrow.parquet  # slow to import

    with open_bytes(path) as file:
        if suffix(path) == ".parquet":
            table = pyarrow.parquet.ParquetFile(file, buffer_size=PIECE)
            names = columns(table.schema_arrow.names, options.column)
            batches = table.iter_batches(BATCH, columns=names)
        elif file.peek(6).startswith(b"ARROW1"):  # Feather
            table = pyarrow.ipc.open_file(file)
            batches = map(table.get_batch, range(table.num_record_batches))
        else:  # as `datasets` saves it
            batches = pyarrow.ipc.open_stream(file)
        for batch in batches:
            names = columns(batch.schema.names, options.column)
            yield from zip(*(batch[name].to_pylist() for name in names), strict=True)


def hub_rows(source: str, options: Reading) -> Iterator[tuple]:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # or local folders reach the network
    import datasets  # slow to import

    try:
        rows = datasets.load_dataset(
            source[3:], options.subset, split=options.split, streaming=True
        )
        if rows.column_names:  # or pictures and sound would be decoded too
            rows = rows.select_columns(columns(rows.column_names, options.column))
        for batch in rows.iter(BATCH):
            yield from zip(*map(batch.get, columns(batch, options.column)), strict=True)
    except HeedError:
        raise
    except Exception as error:  # datasets has no common base for network and format errors
        # Its message lists the subsets or splits, if that is the trouble, and may end in Python.
        reason = " ".join(str(error).partition("Example of usage")[0].split())
        remedy = "check its name, --subset, --split and the network"
        if " gated " in reason:
            remedy = "accept its terms on the Hub, and log in with `hf auth login`"
        raise HeedError(f"{reason.rstrip('.')}; {remedy}") from None


READERS: dict[str, Callable] = {
    ".csv": csv_rows,
    ".tsv": csv_rows,
    ".json": json_rows,
    ".jsonl": json_rows,
    ".ndjson": json_rows,
    ".parquet": arrow_rows,
    ".arrow": arrow_rows,
    ".feather": arrow_rows,
}
