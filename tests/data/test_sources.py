import gzip
import json

import datasets
import pytest

from common.files import absolute
from common.messages import HeedError
from configs import Reading
from data.corpus import read_tokens
from data.tokenizer import BytePairs
from tests.support import ARABIC


def read(*names, **options):
    tokenizer = BytePairs.named("bytes")
    tokens, _ = read_tokens([str(name) for name in names], Reading(**options), tokenizer)
    return tokenizer.decode(tokens[1:]).split("<|endoftext|>")


def named(*names):
    """Files that hold their own names."""
    return {name: name for name in names}


def test_an_untidy_folder_gives_its_text_in_order_and_counts_the_rest(saved, capsys):
    text = ["a/keep.log", "a/z.py", "b.md", "c.md", "x[1].txt"]
    clutter = ["secret.txt", "build/out.txt", "b.log", "a/local.md", ".git/HEAD", "prod.env"]
    clutter += [
        "server.pem",
        "notes.md~",
        "lab.ipynb",
        "venv/x.py",
        "node_modules/y.js",
        "py/pyvenv.cfg",
    ]
    clutter += ["runs/r/sample.txt", "export/model.safetensors", "export/README.md"]
    files = named(*text, *clutter) | {
        ".gitignore": "secret.txt\n/build/\n*.log\n!\n",
        "a/.gitignore": "!keep.log\nlocal.md",
        "runs/r/config.yaml": "heed_format: 1",
        "page.html": "<!doctype html><title>Heed: attention</title>",
        "deploy": "-----BEGIN OPENSSH PRIVATE KEY-----",
        "export/config.json": "{}",
        "c.png": b"\0",
    }
    folder = saved(files)
    assert read(folder, folder / "b.md") == text
    report = capsys.readouterr().err
    assert report.startswith("files read: 5; skipped: 19 (.git, .gitignore, ")


def test_secrets_are_known_in_their_usual_guises(saved):
    key = "-----BEGIN RSA PRIVATE KEY-----\nMIIEow"
    files = named("secrets.toml", "credentials.ini", "a.tfvars", "a.tfstate.backup", "secrets.md")
    files |= named("passwords.md", "secrets/db.txt", "secrets-of-the-sea.txt")
    files |= {
        "keys.json": '{"api_keys": ["sk-1"]}',
        "a.key.gz": gzip.compress(b"key"),
        "b.yaml": f"key: |\n  {key}",
        "c.py": f"K = '{key}",
    }
    assert read(saved(files)) == ["secrets-of-the-sea.txt"]


def test_a_folder_of_utf16_files_is_text_whatever_they_are_called(saved):
    folder = saved({"a.tex": ARABIC.encode("utf-16"), "b": "notes".encode("utf-16"), "c": bytes(8)})
    assert read(folder, encoding="utf-16") == [ARABIC, "notes"]
    with pytest.raises(HeedError, match="encoding= hex is unknown"):
        read(folder, encoding="hex")


def test_a_saved_data_set_gives_only_its_rows(tmp_path):
    rows = datasets.Dataset.from_dict({"text": ["one", "two"]})
    datasets.DatasetDict({"train": rows}).save_to_disk(tmp_path / "set")
    assert read(tmp_path / "set") == ["one", "two"]


def test_what_the_user_names_is_read(saved):
    folder = saved(
        named("a.txt", "b.txt~", ".c.txt", "venv/d.txt", "x[1].txt") | {".gitignore": "a*"}
    )
    assert read(folder / "a.txt", folder / ".c.txt") == ["a.txt", ".c.txt"]
    assert read(folder / "[ab]*") == ["a.txt", "b.txt~"]
    assert read(folder / "venv") == ["venv/d.txt"]
    assert read(absolute(str(folder / "x[1].txt"))) == ["x[1].txt"]
    with pytest.raises(HeedError, match="no such file"):
        read(folder / "absent.txt")


def test_a_glob_does_not_reach_into_runs(saved):
    folder = saved(named("a.txt", "r/sample.txt") | {"r/config.yaml": "heed_format: 2"})
    assert read(folder / "**" / "*.txt") == ["a.txt"]


def test_ignore_files_count_only_inside_the_folder_and_never_empty_it(saved):
    files = named("data/a.txt", "data/b.md", "raw/c.txt", "raw/d.pem") | {".gitignore": "*.txt"}
    folder = saved(files | {"raw/.gitignore": "*"})
    assert read(folder / "data", folder / "raw") == ["data/a.txt", "data/b.md", "raw/c.txt"]


def test_an_ignore_file_may_list_what_to_keep(saved):
    files = named("a.txt", "a.md", "sub/b.txt", "sub/b.md", "out/c.txt", "raw/d.md", "raw/e.txt")
    folder = saved(files | {".gitignore": "*\n!*/\n!*.txt\nout/\nraw/**\n!raw/d.md"})
    assert read(folder) == ["a.txt", "raw/d.md", "sub/b.txt"]


@pytest.mark.parametrize("mark", ["config.yaml", "model.safetensors"])
def test_a_model_is_no_source(saved, mark):
    folder = saved(named("a.txt", "run/sample.txt") | {f"run/{mark}": "heed_format: 3"})
    with pytest.raises(HeedError, match="run is a model.*heed eval.*heed compare"):
        read(folder / "run", folder / "a.txt")
    assert read(folder / "run/sample.txt") == ["run/sample.txt"]


@pytest.mark.parametrize(
    "source",
    ["The text\nitself. " * 999, "Is it * [text]? " * 999, "a\0b", "~nobody-here/a", "", 7, b"a"],
    ids=["text", "text like a glob", "nul", "no such user", "empty", "number", "bytes"],
)
def test_what_is_no_path_gets_one_short_line(source):
    with pytest.raises(HeedError, match="no such file|a source is a path") as caught:
        read_tokens([source], Reading(), BytePairs.named("bytes"))
    assert len(str(caught.value)) < 300 and "\n" not in str(caught.value)


def test_nothing_to_score_is_refused(saved):
    for sources in ([], [saved({"a.txt": ARABIC})]):
        with pytest.raises(HeedError, match="no text to score"):
            read(*sources, max_bytes=1)


def test_a_named_file_is_known_by_any_path_to_it(saved, monkeypatch):
    folder = saved(named("a.txt") | {"budget.csv": "item,cost\nink,3"})
    monkeypatch.chdir(folder)
    with pytest.raises(HeedError, match="^[^;]*budget.csv: there must be one column"):
        read("budget.csv", folder)


def test_a_file_that_fails_is_skipped_whole_unless_it_was_named(saved, capsys):
    broken = json.dumps({"text": "half"}) + "\n" + json.dumps({"text": "more"}) + "\n{"
    files = {
        "0.jsonl": broken,
        "budget.csv": "item,cost\nink,3",
        "old.txt": ARABIC.encode("cp1256"),
    }
    folder = saved(
        files | named("notes.md", "z.md") | {"package.json": '{"name": "x", "keywords": ["a"]}'}
    )
    assert read(folder) == ["notes.md", "z.md"]
    report = capsys.readouterr().err
    assert "read: 2; skipped: 4" in report and "columns are item" in report
    with pytest.raises(HeedError, match="budget.csv: there must be one column"):
        read(folder, folder / "budget.csv")
    with pytest.raises(HeedError, match="budget.csv: there must be one column"):
        read(folder / "*.csv")


def test_utf8_files_are_not_garbled_by_another_encoding(saved):
    folder = saved({"new.txt": ARABIC, "old.txt": ARABIC.encode("cp1256"), "ascii.txt": "a"})
    with pytest.raises(HeedError, match=r"text in \S+new.txt;"):
        read(folder, encoding="cp1256")


def test_val_inside_the_folder_is_not_trained_on_and_the_report_outlasts_the_reading(
    saved, prepare, capsys
):
    folder = saved(named("a.txt") | {"b.csv": "x,y\n1,2"}, "val")
    for _ in range(2):
        assert prepare(None, val="held out", sources=(str(folder),)).trained == "a.txt"
        assert "skipped: 2 (b.csv, val.txt)" in capsys.readouterr().err
