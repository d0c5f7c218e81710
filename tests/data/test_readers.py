import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

import data.readers
from common.files import absolute
from configs.settings import Reading
from data.readers import check_encoding, documents
from data.sources import find
from heed import HeedError
from tests.support import ARABIC

POEM = f"{ARABIC}\n\n\nsecond\u2029third\x85\n"
CELLS = ["null", "NA", "007", 'a "quote", a comma; and\na line', ARABIC]
QUOTED = ['"' + cell.replace('"', '""') + '"' for cell in CELLS]


@pytest.fixture
def read(tmp_path):
    def call(name, content, **how):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return ["".join(document) for document in documents(tmp_path / name, Reading(**how))]

    return call


@pytest.mark.parametrize(
    "saved",
    [
        POEM,
        "\ufeff" + POEM,
        POEM.replace("\n", "\r\n"),
        POEM.replace("\n", "\r"),
        gzip.compress(POEM.encode()),
    ],
)
def test_text_is_the_same_however_it_was_saved(read, saved):
    assert read("poem.txt", saved) == [POEM]


@pytest.mark.parametrize("encoding", ["cp1256", "utf-16", "utf-16-le"])
def test_another_encoding_is_never_guessed(read, encoding):
    saved = ARABIC.encode(encoding)
    with pytest.raises(HeedError, match=r"book.txt .*(byte|offset) \d+.*--encoding"):
        read("book.txt", saved)
    assert read("book.txt", saved, encoding=encoding) == [ARABIC]


def test_the_offset_of_a_bad_byte_is_exact(read):
    with pytest.raises(HeedError, match="byte 3000000"):
        read("book.txt", "ب".encode() * 1_500_000 + b"\xff and more")


def test_utf8_files_are_not_garbled_by_another_encoding(tmp_path):
    for name, content in {
        "new": ARABIC.encode(),
        "old": ARABIC.encode("cp1256"),
        "ascii": b"a",
    }.items():
        (tmp_path / f"{name}.txt").write_bytes(content)
    with pytest.raises(HeedError, match=r"text in \S+new.txt;"):
        check_encoding(find([str(tmp_path)]), "cp1256")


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
    for content in (records, CELLS, {"version": 1, "data": records}, {"text": CELLS}):
        assert read("a.json", json.dumps(content)) == CELLS


def test_parquet_and_a_local_data_set(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"body": [*CELLS, None]}), tmp_path / "train.parquet")
    for source in (tmp_path / "train.parquet", f"hf:{tmp_path}"):
        assert ["".join(text) for text in documents(source, Reading(column="body"))] == CELLS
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
        ("a.json", '{"text": "a"}\n{"text": "b"}', ".jsonl"),
        ("a.parquet", "not parquet", "Parquet"),
        ("a.txt.gz", gzip.compress(b"abc" * 99)[:-9], "gzip"),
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


def test_a_folder_gives_its_text_files_in_order_and_reports_the_rest(tmp_path, capsys):
    files = dict.fromkeys(
        ["b.txt", "a/z.py", "x[1].txt", ".env", ".git/HEAD", "val.txt", "runs/r/sample.txt"], b"a"
    )
    for name, content in (
        files | {"runs/r/config.yaml": b"heed_format: 1", "c.png": b"\0"}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(content)
    wanted = [tmp_path / name for name in ("a/z.py", "b.txt", "x[1].txt")]
    assert find([str(tmp_path), str(wanted[1])], [tmp_path / "a" / ".." / "val.txt"]) == wanted
    report = capsys.readouterr().err
    assert all(name in report for name in (".env", ".git", "c.png", "val.txt", "runs"))
    assert find([str(tmp_path / "**" / "*.txt")], [tmp_path / "val.txt"]) == wanted[1:]
    assert find([absolute(str(wanted[2]))]) == wanted[2:]
    with pytest.raises(HeedError, match="no such file"):
        find([str(tmp_path / "absent.txt")])
