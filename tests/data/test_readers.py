import bz2
import gzip
import io
import json
import lzma

import datasets
import pandas
import pyarrow
import pyarrow.parquet
import pytest

import data.text
from common.messages import HeedError
from configs import Reading
from data.sources import Sources
from data.text import Text, documents
from tests.support import ARABIC

POEM = f"{ARABIC}\n\n\nsecond\u2029third\x85\n"
CELLS = ["null", "NA", "007", 'a "quote", a comma; and\na line', ARABIC]
QUOTED = ['"' + cell.replace('"', '""') + '"' for cell in CELLS]


def read_source(source, **options):
    text = Text(io.BytesIO())
    Sources([str(source)], Reading(**options)).read_into(text, nfc=False)
    return documents(text.tail(text.size))[:-1]


@pytest.fixture
def read(tmp_path):
    def call(name, content=None, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_source(tmp_path / name, **options)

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
    ids=["plain", "bom", "crlf", "cr", "gzip", "bzip2", "xz"],
)
def test_text_is_the_same_however_it_was_saved(read, content):
    assert read("poem.txt", content) == read("poem.txt.xz", content) == [POEM]


@pytest.mark.parametrize("encoding", ["cp1256", "utf-16", "utf-16-le"])
def test_another_encoding_is_never_guessed(read, encoding):
    saved = ARABIC.encode(encoding)
    with pytest.raises(HeedError, match=r"book.txt: .*(byte|offset) \d+.*encoding="):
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
    lone = {"train": records[:-1], "more": records[-1]}
    wrapped = [{"version": 1, "data": records}, {"text": CELLS}, {"data": CELLS}, lone]
    for content in (records, CELLS, *wrapped):
        assert read("a.json", json.dumps(content)) == CELLS


def test_parquet_and_a_local_data_set(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"body": [*CELLS, None]}), tmp_path / "train.parquet")
    for source in (tmp_path / "train.parquet", f"hf:{tmp_path}"):
        assert read_source(source, column=("body",)) == CELLS
        with pytest.raises(HeedError, match="columns are body.*column="):
            read_source(source)
    with pytest.raises(HeedError, match="split="):
        read_source(f"hf:{tmp_path}", split="absent")


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "id,body\n1,x", "columns are id, body.*column="),
        ("a.csv", "id,type,body\n1,text,x\n2,image,y", "columns are id, type, body"),
        ("a.csv", "text,text\n1,2", "columns are text, text"),
        ("a.csv", "text,id\nok,1\na, b,2", "line 3: 3 cells"),
        ("a.csv", 'text,id\n"open,1\nb,2', "quote"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2"),
        ("a.jsonl", '{"text": "a"}\n{"text": [7]}', r"found \[7\].*column="),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "columns are body"),
        ("a.json", '{"text": "a"} {"text": "b"}', ".jsonl"),
        ("a.parquet", "not parquet", "damaged"),
        ("a.txt.gz", gzip.compress(b"abc" * 99)[:-9], "damaged"),
        ("a.txt.xz", lzma.compress(b"abc" * 99)[:30] + b"x" * 60, "damaged"),
        (
            "a.csv",
            ",type,content\n0,text,Hello\n1,image,x",
            "called text.*type, content",
        ),
        ("a.csv", ",content\n0,text\n1,x", "called text"),
        ("a.csv", "type\ntext\nimage", "columns are type"),
        ("a.tsv", "id\tbody\n1\taudio, text, video\n2\tx, y", "columns are id, body"),
        ("a.csv", 'id,body\n1,"a; text; b"\n2,"c;d"', "columns are id, body"),
        ("a.csv", "review\nfine\nplease call, text, or write", "columns are review"),
        ("a.csv", "review\nplease call, text, or write\na, b, c", "columns are review"),
        ("a.json", '{"train": [{"text": "a"}], "more": ["b"]}', "columns are train, more"),
        ("a.json", '{"train": [{"text": "a"}], "more": [["b"]]}', "columns are train, more"),
        ("a.csv", "user,messages\nali,31", "called text"),
        ("a.jsonl", '{"messages": [{"role": "user", "said": "x"}]}', "has .'role', 'said'"),
        pytest.param("a.json", "[" * 10**5, "not valid JSON", id="deep"),
        pytest.param("a.json", "1" * 5000, "not valid JSON", id="long number"),
        ("a.json", '{"api_keys": ["sk-1"]}', "columns are api_keys.*column="),
        ("a.json", '{"train": [{"text": "a"}], "test": [{"body": "b"}]}', "columns are body"),
        ("a.doc", "{\\rtf1 words}", "office.*save it as text"),
        ("a.json", '{"name": "x", "keywords": ["a", "b"]}', "columns are name, keywords"),
        ("a.json", '{"id": {"0": 1}, "body": {"0": "x"}}', "columns are id, body"),
        ("a.txt", b"%PDF-1.7 \xe2\xe3", "PDF.*save it as text"),
        ("a.docx", b"PK\3\4\0", "office.*save it as text"),
        ("a.png", b"\x89PNG\0\0", "not utf-8 text"),
    ],
    ids=lambda value: "bytes" if isinstance(value, bytes) else None,
)
def test_a_bad_file_is_named_with_the_cause(read, name, content, cause):
    with pytest.raises(HeedError, match=f"{name}.*{cause}"):
        read(name, content)


def test_a_record_past_the_limit_is_refused(read, monkeypatch):
    monkeypatch.setattr(data.text, "MAX_RECORD", 100)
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
def test_stray_quotes_in_a_ragged_tsv_never_merge_its_rows(read, end):
    rows = f'id\ttext\tlabel\n1\t"It began\tpos\n2\tPlain\tneg\n3\tit ended."{end}'
    with pytest.raises(HeedError, match="line 4.*quotes"):
        read("a.tsv", rows)


def test_a_tsv_with_another_separator_has_ordinary_quotes(read):
    assert read("a.tsv", 'id;text\n1;"a; b"') == ["a; b"]


def test_a_title_may_hold_another_separator(read):
    assert read("a.csv", "Sales, by month, 2024\n;\nid;text\n1;a, b") == ["a, b"]


def test_rows_above_the_header_are_reported(read, capsys):
    assert read("a.csv", "\nid,text\n1,a") == ["a"] and not capsys.readouterr().err
    assert read("a.csv", "Sales\nid,text\n1,a") == ["a"]
    assert "header is on line 2" in capsys.readouterr().err


def test_a_lone_column_is_read_whole(read):
    rows = ["fine", "please call, text, or write", "a, b, c"]
    assert read("a.csv", "\n".join(["review", *rows]), column=("review",)) == rows
    assert read("a.tsv", 'text\n"two\nlines"\none') == ["two\nlines", "one"]
    assert read("a.csv", 'text,\n"a, b",\nc,') == ["a, b", "c"]


def test_feather_is_read_by_its_footer(read, tmp_path):
    """Polars does not begin the file with the stream that pyarrow writes there."""
    pandas.DataFrame({"text": CELLS}).to_feather(tmp_path / "a.feather", chunksize=2)
    content = (tmp_path / "a.feather").read_bytes()
    assert read("b.feather", content[:8] + b"\x04\0\0\0" * 2 + content[16:]) == CELLS


def test_other_columns_of_a_data_set_are_not_decoded(tmp_path):
    features = datasets.Features(text=datasets.Value("string"), picture=datasets.Image())
    rows = {"text": ["a cat"], "picture": [{"bytes": b"no picture", "path": None}]}
    datasets.Dataset.from_dict(rows, features).to_parquet(tmp_path / "train.parquet")
    assert read_source(f"hf:{tmp_path}") == ["a cat"]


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


def test_every_list_of_records_in_a_file_is_read(read):
    test, train = [{"text": "one"}], [{"text": "two"}, {"text": "three"}]
    for content in (
        {"test": test, "train": train, "sizes": [1, 2]},
        {"data": test, "more": {"rows": train}},
        {"text": "one", "items": train},
    ):
        assert read("a.json", json.dumps(content)) == ["one", "two", "three"]


def test_a_turn_may_hold_its_words_in_parts(read):
    turns = [{"role": "user", "content": "Hello"}, {"role": "model", "parts": [{"text": "Hi"}]}]
    assert read("a.jsonl", json.dumps({"messages": turns})) == ["user: Hello\nmodel: Hi"]


def test_a_chat_export_is_a_conversation_or_with_column_its_messages(read):
    messages = [{"from": "A", "text": "Hi"}, {"from": "B", "text": "Hello"}]
    content = json.dumps({"name": "x", "messages": messages})
    assert read("a.json", content, column=("text",)) == ["Hi", "Hello"]
    assert read("a.json") == ["A: Hi\nB: Hello"]


@pytest.mark.parametrize("piece", [7, 2**20])
def test_the_end_of_text_marker_ends_a_document_only_at_the_end_of_a_line(read, piece, monkeypatch):
    monkeypatch.setattr(data.text, "PIECE", piece * 5)
    end = "<|endoftext|>"
    text = f"{end}\nOne.\n{end}\nTwo.{end}\n{end}\nA {end} is text.\nThree. {end}"
    assert read("a.txt", text) == ["One.\n", "Two.", f"A {end} is text.\nThree. "]
    assert read("a.txt", lines=True) == ["One.", "Two.", f"A {end} is text.", "Three. "]
    assert read("a.jsonl", json.dumps({"text": f"One.{end}"})) == ["One."]


def test_a_data_set_that_needs_a_subset_lists_them(saved):
    card = "---\nconfigs:\n- config_name: en\n  data_files: en.csv\n"
    card += "- config_name: ar\n  data_files: ar.csv\n---\n"
    folder = saved({"README.md": card, "en.csv": "text\nHello", "ar.csv": f"text\n{ARABIC}"})
    with pytest.raises(HeedError, match=r"\['en', 'ar'\]; .*subset="):
        read_source(f"hf:{folder}")
    assert read_source(f"hf:{folder}", subset="ar") == [ARABIC]


def test_a_gated_data_set_asks_for_a_login(monkeypatch):
    def gated(name, *_, **__):
        message = f"Dataset '{name}' is a gated dataset on the Hub."
        raise datasets.exceptions.DatasetNotFoundError(message) from OSError("401")

    monkeypatch.setattr(datasets, "load_dataset", gated)
    with pytest.raises(HeedError, match="hf:someone/set.*gated.*hf auth login"):
        read_source("hf:someone/set")
