import bz2
import gzip
import json
import lzma

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

import data.readers
from common.messages import HeedError
from configs.settings import Reading
from data.records import documents
from tests.support import ARABIC

POEM = f"{ARABIC}\n\n\nsecond\u2029third\x85\n"
CELLS = ["null", "NA", "007", 'a "quote", a comma; and\na line', ARABIC]
QUOTED = ['"' + cell.replace('"', '""') + '"' for cell in CELLS]


@pytest.fixture
def read(tmp_path):
    def call(name, content=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return ["".join(document) for document in documents(tmp_path / name, Reading(**options))]

    return call


@pytest.mark.parametrize(
    "content",
    [
        POEM,
        "\ufeff" + POEM,
        POEM.replace("\n", "\r\n"),
        POEM.replace("\n", "\r"),
        *(library.compress(POEM.encode()) for library in (gzip, bz2, lzma)),
    ],
)
def test_text_is_the_same_however_it_was_saved(read, content):
    assert read("poem.txt", content) == read("poem.txt.xz", content) == [POEM]


@pytest.mark.parametrize("encoding", ["cp1256", "utf-16", "utf-16-le"])
def test_another_encoding_is_never_guessed(read, encoding):
    saved = ARABIC.encode(encoding)
    with pytest.raises(HeedError, match=r"book.txt .*(byte|offset) \d+.*--encoding"):
        read("book.txt", saved)
    assert read("book.txt", saved, encoding=encoding) == [ARABIC]


def test_the_offset_of_a_bad_byte_is_exact(read):
    with pytest.raises(HeedError, match="byte 3000000"):
        read("book.txt", "ب".encode() * 1_500_000 + b"\xff and more")


@pytest.mark.parametrize("separator", ",;\t")
@pytest.mark.parametrize("above", ["", "\ufeff", "Report 2024\n\n", "sep=;\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_csv_cells_are_kept_as_written(read, separator, above, newline):
    rows = [f"id{separator} Text", "", *(f"1{separator}{cell}" for cell in QUOTED), separator]
    assert read("table.csv", (above + "\n".join(rows)).replace("\n", newline)) == CELLS


def test_a_lone_column_and_a_huge_cell(read):
    assert read("one.csv", "text\na, b; c\n" + "x" * 2**20) == ["a, b; c", "x" * 2**20]


def test_json_in_its_usual_shapes(read):
    records = [
        {"TEXT": cell, "other": [n] if n > 2 else str(n)}
        for n, cell in enumerate([*CELLS, None, ""])
    ]
    lines = "\r\n\r\n".join(map(json.dumps, records))
    assert (
        read("a.jsonl", "\ufeff" + lines)
        == read("a.JSONL.gz", gzip.compress(lines.encode()))
        == CELLS
    )
    for content in (records, CELLS, {"version": 1, "data": records}, {"text": CELLS}, {"x": CELLS}):
        assert read("a.json", json.dumps(content)) == CELLS


def test_parquet_and_a_local_data_set(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"body": [*CELLS, None]}), tmp_path / "train.parquet")
    for source in (tmp_path / "train.parquet", f"hf:{tmp_path}"):
        assert ["".join(text) for text in documents(source, Reading(column=("body",)))] == CELLS
        with pytest.raises(HeedError, match="columns are body.*--column"):
            list(documents(source, Reading()))
    with pytest.raises(HeedError, match="--split"):
        list(documents(f"hf:{tmp_path}", Reading(split="absent")))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,body\n1,x", "columns are id, body.*--column"),
        ("a.csv", "id,type,body\n1,text,x\n2,image,y", "columns are id, type, body"),
        ("a.csv", "text,text\n1,2", "several columns"),
        ("a.csv", "text,id\nok,1\na, b,2", "line 3: 3 cells"),
        ("a.csv", 'text,id\n"open,1\nb,2', "quote"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2"),
        ("a.jsonl", '{"text": "a"}\n{"text": 7}', "record 2.*int"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "record 2.*body"),
        ("a.json", '{"text": "a"} {"text": "b"}', ".jsonl"),
        ("a.parquet", "not parquet", "Parquet"),
        ("a.txt.gz", gzip.compress(b"abc" * 99)[:-9], "damaged"),
        ("a.txt.xz", lzma.compress(b"abc" * 99)[:30] + b"x" * 60, "damaged"),
        (
            "a.csv",
            ",type,content\n0,text,Hello\n1,image,x",
            "no column called 'text'.*type, content",
        ),
        ("a.csv", ",content\n0,text\n1,x", "no column called 'text'"),
        ("a.csv", "type\ntext\nimage", "columns are type"),
        ("a.tsv", "id\tbody\n1\taudio, text, video\n2\tx, y", "columns are id, body"),
        ("a.csv", 'id,body\n1,"a; text; b"\n2,"c;d"', "columns are id, body"),
        ("a.csv", "user,messages\nali,31", "no column called 'text'"),
        ("a.jsonl", '{"messages": [{"role": "user", "parts": ["x"]}]}', "has role, parts"),
        pytest.param("a.json", "[" * 10**5, "not valid JSON", id="deep"),
        pytest.param("a.json", "1" * 5000, "not valid JSON", id="long number"),
        ("a.json", '{"columns": ["text"], "data": [1]}', "found int"),
        ("a.doc", "{\\rtf1 words}", "Word.*save it as text"),
        ("a.json", '{"name": "x", "keywords": ["a", "b"]}', "columns are name, keywords"),
        ("a.json", '{"id": {"0": 1}, "body": {"0": "x"}}', "columns are id, body"),
        ("a.txt", b"%PDF-1.7 \xe2\xe3", "PDF file; save it as text"),
        ("a.docx", b"PK\3\4\0", "Word.*save it as text"),
        ("a.png", b"\x89PNG\0\0", "not utf-8 text"),
    ],
)
def test_a_bad_file_is_named_with_the_cause(read, name, content, cause):
    with pytest.raises(HeedError, match=f"{name}.*{cause}"):
        read(name, content)


def test_a_record_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(data.readers, "MAX_RECORD", 100)
    with pytest.raises(HeedError, match="over 100 characters"):
        read("a.jsonl", json.dumps("x" * 200))


@pytest.mark.parametrize(
    "cells",
    [
        ['"It began', "Plain", 'it ended."'],
        ['"Hello," she said.', "Plain"],
        ['"Hello"', 'a 5" nail', 'an empty "" string'],
    ],
)
@pytest.mark.parametrize("row", ["{0}\t{1}\tpos", "{0}\t{1}"])
def test_quotes_in_a_plain_tsv_are_text(read, cells, row):
    rows = [row.format(*pair) for pair in [("id", "text"), *enumerate(cells)]]
    assert read("a.tsv", "\n".join(rows)) == cells


@pytest.mark.parametrize("end", ["", "\tneg\t"])
def test_a_ragged_line_does_not_make_a_tsv_quoted(read, end):
    rows = f'id\ttext\tlabel\n1\t"It began\tpos\n2\tPlain\tneg\n3\tit ended."{end}'
    assert read("a.tsv", rows) == ['"It began', "Plain", 'it ended."']
    assert read("a.tsv", f'id\ttext\tlabel\n1\t"Hello," she said.{end}') == ['"Hello," she said.']


def test_a_title_may_hold_another_separator(read):
    assert read("a.csv", "Sales, by month, 2024\n;\nid;text\n1;a, b") == ["a, b"]


def test_plain_text_is_read_whatever_its_name(read):
    assert read("manual.doc", ARABIC) == read("phone.numbers", ARABIC) == [ARABIC]


def test_nan_is_an_empty_cell(read):
    rows = '{"text": NaN, "b": "x"}\n{"text": "y", "b": NaN}'
    assert read("a.jsonl", rows) == ["y"] and read("a.jsonl", column=("text", "b")) == ["x", "y"]


def test_a_space_before_a_quoted_cell_is_no_part_of_it(read):
    assert read("a.csv", 'id,text\n1, "hello there"\n2, "a, b"') == ["hello there", "a, b"]
    assert read("a.csv", 'text,id\n "hello there",1') == ["hello there"]
    assert read("a.csv", "id, text\n1, hello") == ["hello"]
    assert read("a.tsv", 'text\n"Hello," she said.\nPlain') == ['"Hello," she said.', "Plain"]


WRITERS = {
    "a.csv": lambda table, path: table.to_csv(path),
    "a.csv.bz2": lambda table, path: table.to_csv(path),
    "a.tsv": lambda table, path: table.to_csv(path, sep="\t"),
    "last.tsv": lambda table, path: table[["n", "text"]].to_csv(path, sep="\t", index=False),
    "lone.tsv": lambda table, path: table["text"].to_csv(path, sep="\t", index=False),
    "all.tsv": lambda table, path: table.to_csv(path, sep="\t", quoting=1),
    "a.json": lambda table, path: table.to_json(path),
    "a.jsonl": lambda table, path: table.to_json(path),
    "series.json": lambda table, path: table["text"].to_json(path),
    "a.parquet": lambda table, path: table.to_parquet(path),
    "a.parquet.gzip": lambda table, path: table.to_parquet(path, compression="gzip"),
    "a.feather": lambda table, path: table.to_feather(path),
    "set.json": lambda table, path: datasets.Dataset.from_pandas(table).to_json(path),
    "set.csv": lambda table, path: datasets.Dataset.from_pandas(table).to_csv(path),
    "data-00000-of-00001.arrow": lambda table, path: datasets.Dataset.from_pandas(
        table
    ).save_to_disk(path.parent),
} | {
    f"{orient}.json": lambda table, path, orient=orient: table.to_json(path, orient=orient)
    for orient in ("records", "index", "split", "table")
}


@pytest.mark.parametrize("name", WRITERS)
def test_whatever_pandas_and_datasets_write(read, tmp_path, name):
    for cells in ([*CELLS, " led by a space", "a\ttab"], ['"Hello," she said.', '"Hi"', "Plain"]):
        WRITERS[name](pandas.DataFrame({"text": cells, "n": 1}), tmp_path / name)
        assert read(name) == cells


def test_conversations_are_a_turn_a_line(read, tmp_path):
    turns = [("user", "Hello"), ("assistant", ARABIC)]
    messages = [{"role": role, "content": text} for role, text in turns]
    parts = [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in turns]
    records = [
        {"id": 1, "messages": messages},
        {"messages": [*parts, {"role": "assistant", "content": None}]},
        {"conversations": [{"from": role, "value": text} for role, text in turns]},
    ]
    wanted = [f"user: Hello\nassistant: {ARABIC}"]
    assert read("a.jsonl", "\n".join(map(json.dumps, records))) == wanted * 3
    assert read("a.json", json.dumps(records)) == wanted * 3
    assert read("a.json", json.dumps(records[0])) == read("a.json", json.dumps(messages)) == wanted
    table = pandas.DataFrame({"chat": [messages]})
    table.to_parquet(tmp_path / "b.parquet")
    assert read("b.parquet", column=("chat",)) == wanted
    assert read("b.json", table.to_json(), column=("chat",)) == wanted


@pytest.mark.parametrize("name", ["a.csv", "a.json", "records.json", "a.parquet"])
def test_several_columns_are_joined_in_the_order_given(read, tmp_path, name):
    table = pandas.DataFrame({"output": [4, 6], "input": ["", "3"], "task": ["2 + 2", "Double"]})
    WRITERS[name](table, tmp_path / name)
    assert read(name, column=("task", "input", "output")) == ["2 + 2\n4", "Double\n3\n6"]


def test_lines_are_documents(read):
    assert read("a.txt", "\ufeffemma\r\n\r\nava \nmia", lines=True) == ["emma", "ava", "mia"]
