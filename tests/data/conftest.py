import pytest

from configs import TextOptions
from data.corpus import prepare as prepare_corpus


@pytest.fixture
def saved(tmp_path):
    """Write {name: text or bytes} into a folder, and return the folder."""

    def call(files, folder="files"):
        for name, content in files.items():
            path = tmp_path / folder / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / folder

    return call


@pytest.fixture
def prepare(tmp_path, saved):
    """Prepare a text, or a folder of {name: text}. A number is the size of a vocabulary."""
    made = []

    def call(text, tokenizer="bytes", val=None, earlier=(), **options):
        made.append(f"text{len(made)}")
        if isinstance(text, dict):
            options["sources"] = (str(saved(text, made[-1])),)
        elif text is not None:
            options["sources"] = (str(saved({"a.txt": text}, made[-1]) / "a.txt"),)
        if val is not None:
            options["val"] = (str(saved({"val.txt": val}, "val") / "val.txt"),)
        options["data_dir"] = str(tmp_path / "data")
        if isinstance(tokenizer, str):
            options["tokenizer"] = tokenizer
        choice = (lambda *_: tokenizer) if isinstance(tokenizer, int | str) else tokenizer
        corpus, origin = prepare_corpus(TextOptions(**options), choice, earlier)
        corpus.origin = origin
        corpus.trained, corpus.scored = (
            b"".join(corpus.spelled(part[1:])).replace(b"\xff", b"\0").decode()
            for part in (corpus.train, corpus.val)
        )
        return corpus

    return call
