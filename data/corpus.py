"""Token files, made once and reused while the text, split and tokenizer stay the same."""

import dataclasses
import hashlib
import json
import os
import tempfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from common.files import cache_folder, replacing, write
from common.messages import HeedError, progress_bar
from configs.settings import Reading, TextOptions
from data.demo import demo_file
from data.readers import check_encoding, suffix
from data.sources import TOKEN_FOLDER, Source, find
from data.text import Span, Text
from data.tokenizer import BytePairs, Tokenizer, read_tokenizer

VERSION = 1  # raise it when the same input would give other tokens


class Corpus:
    """A folder of token files. Each starts with end of text, which also separates documents."""

    def __init__(self, folder: Path) -> None:
        facts = json.loads((folder / "corpus.json").read_bytes())
        self.folder = folder
        self.text: str = facts["text"]  # a digest of the text and its split
        self.record = {"corpus": self.text, "tokens": folder.name}
        self.size: int = facts["size"]  # bytes of text in the sources
        self.val_bytes: int = facts["val_bytes"]
        self.counts = np.array(facts["counts"])  # of each token, in the training split
        self.tokenizer = read_tokenizer(folder / "vocabulary.json")
        dtype = token_type(self.tokenizer)
        self.train = np.memmap(folder / "train.bin", dtype, "r", shape=facts["train_tokens"])
        self.val = np.memmap(folder / "val.bin", dtype, "r", shape=facts["val_tokens"])

    def held_out(self, most: int) -> tuple[np.ndarray, int]:
        """Up to `most` held-out tokens after the opening one, and their bytes of text."""
        if most >= len(self.val) - 1:
            return self.val, self.val_bytes
        tokens = self.val[: most + 1]
        text = tokens[tokens != self.tokenizer.end].tolist()
        return tokens, sum(len(self.tokenizer.token_bytes(token)) for token in text)


def token_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 2**16 else "<u4"


def data_folder(settings: TextOptions) -> Path:
    return Path(settings.data_dir or cache_folder()).expanduser() / TOKEN_FOLDER


def is_prepared(folder: Path) -> bool:
    """corpus.json is written last, so an interrupted preparation has none."""
    try:
        Corpus(folder)
    except (OSError, ValueError, KeyError):
        return False
    return True


def find_splits(settings: TextOptions) -> tuple[list[Source], list[Source]]:
    root = data_folder(settings)
    for folder in (root.parent, root):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    val = find(settings.val) if settings.val else []
    train = find(settings.sources or [str(demo_file(root))], val)
    check_encoding(train + val, settings.encoding)
    if not any(isinstance(source, str) for source in train + val) and (
        settings.subset or settings.split != "train"
    ):
        raise HeedError("--subset and --split apply only to an hf:NAME data set")
    return train, val


def kept_corpus(record: dict[str, Any]) -> Corpus | None:
    folder = data_folder(TextOptions(data_dir=record["settings"]["data_dir"])) / record["tokens"]
    return Corpus(folder) if is_prepared(folder) else None


class Survey:
    def __init__(self, options: TextOptions) -> None:
        self.options, self.splits = options, find_splits(options)
        with tempfile.TemporaryFile() as scratch:
            text = Text(scratch)
            train, _, facts = read_splits(text, *self.splits, options)
            self.size, self.alphabet = facts["size"], text.alphabet(train)

    def tokenise(self, choice: Tokenizer | str | int) -> Corpus:
        chosen = BytePairs.named(choice) if isinstance(choice, str) else choice
        return prepare(self.options, self.splits, lambda *_: chosen)


@contextmanager
def survey(
    options: TextOptions,
    resumed: dict[str, Any] | None = None,
    parent: dict[str, Any] | None = None,
) -> Iterator[Survey]:
    yield Survey(options)


def prepare(
    settings: TextOptions,
    splits: tuple[list[Source], list[Source]],
    choose: Callable[[int, int], Tokenizer | int],
) -> Corpus:
    """`choose(size, alphabet)` gives a tokenizer, or the size of a vocabulary to train."""
    root = data_folder(settings)

    def place(facts: dict[str, Any]) -> tuple[Path, Tokenizer | int]:
        choice = choose(facts["size"], facts["alphabet"])
        if isinstance(choice, int):
            return root / f"{facts['text']}-{choice}", choice
        # A run's tokenizer may be the very one that was trained for an existing folder.
        trained, wanted = (
            sorted(root.glob(f"{facts['text']}-*/vocabulary.json")),
            choice.serialise(),
        )
        same = (path.parent for path in trained if path.read_bytes() == wanted)
        return next(same, root / f"{facts['text']}-{choice.digest[:16]}"), choice

    # The sources' bytes lead to their text's digest, so a prepared corpus is not decoded again.
    marks = [[fingerprint(source) for source in sources] for sources in splits]
    how = [getattr(settings, field.name) for field in dataclasses.fields(Reading)]
    memo = root / f"{digest(marks, how)}.json"
    # Other ranks, and other runs on the same sources, wait here for the first.
    with FileLock(memo.with_suffix(".lock")), tempfile.TemporaryFile(dir=root) as scratch:
        if memo.exists() and is_prepared(folder := place(json.loads(memo.read_bytes()))[0]):
            return Corpus(folder)
        text = Text(scratch)
        train, val, facts = read_splits(text, *splits, settings)
        facts["alphabet"] = text.alphabet(train)
        folder, choice = place(facts)
        folder.mkdir(0o700, exist_ok=True)
        with FileLock(folder / ".lock"):  # different files can hold the same text
            if not is_prepared(folder):
                fill(folder, text, train, val, choice, facts)
        if all(marks[0] + marks[1]):
            write(memo, json.dumps(facts).encode())
    return Corpus(folder)


def fill(
    folder: Path,
    text: Text,
    train: list[Span],
    val: list[Span],
    choice: Tokenizer | int,
    facts: dict[str, Any],
) -> None:
    tokenizer = BytePairs.trained(text.sample(train), choice) if isinstance(choice, int) else choice
    write(folder / "vocabulary.json", tokenizer.serialise())
    counts, _ = write_tokens(folder / "train.bin", text, train, tokenizer)
    val_counts, val_bytes = write_tokens(folder / "val.bin", text, val, tokenizer)
    sizes = {"train_tokens": int(counts.sum()), "val_tokens": int(val_counts.sum())}
    sizes |= {"val_bytes": val_bytes, "counts": counts.tolist()}
    write(folder / "corpus.json", json.dumps(facts | sizes).encode())


def read_splits(
    text: Text, train: list[Source], val: list[Source], how: Reading
) -> tuple[list[Span], list[Span], dict[str, Any]]:
    whole, train_digest = text.append(train, how)
    if not val:
        return *text.hold_out(whole[1]), {"text": digest(train_digest), "size": whole[1]}
    held, val_digest = text.append(val, how)
    if held[0] == held[1]:
        raise HeedError("--val holds no text")
    if val_digest == train_digest:
        raise HeedError("--val holds the training text itself; give it other text, or leave it out")
    return [whole], [held], {"text": digest(train_digest, val_digest), "size": whole[1]}


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps([VERSION, *parts]).encode()).hexdigest()[:24]


def fingerprint(source: Source) -> str | None:
    """Changes whenever the source's content does. None if only reading it can tell."""
    if isinstance(source, Path):
        with source.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest() + suffix(source)
    if os.path.exists(source[3:]):
        return None
    from huggingface_hub import dataset_info

    try:
        return f"{source}@{dataset_info(source[3:], timeout=10).sha}"
    except Exception:  # reading it will say what is wrong
        return None


def tokenise(
    text: Text, spans: Sequence[Span], tokenizer: Tokenizer
) -> Iterator[tuple[np.ndarray, int]]:
    """Chunks of tokens, made on all cores, each with the bytes of text that it stands for."""

    def encode(chunk: list[str]) -> tuple[np.ndarray, int]:
        return tokenizer.encode_documents(chunk), sum(len(part.encode()) for part in chunk)

    yield np.array([tokenizer.end]), 0
    workers = os.cpu_count() or 1
    with ThreadPoolExecutor(workers) as pool:
        pending: deque[Future[tuple[np.ndarray, int]]] = deque()
        for chunk in text.chunks(spans):
            pending.append(pool.submit(encode, chunk))
            if len(pending) > 4 * workers:  # pool.map would read the whole corpus ahead
                yield pending.popleft().result()
        yield from (future.result() for future in pending)


def write_tokens(
    path: Path, text: Text, spans: Sequence[Span], tokenizer: Tokenizer
) -> tuple[np.ndarray, int]:
    """Returns how often each token occurs, and the bytes of text."""
    counts, total = np.zeros(tokenizer.size, np.int64), 0
    size = sum(end - start for start, end in spans)
    with replacing(path) as file, progress_bar("tokenising", size) as advance:
        for ids, length in tokenise(text, spans, tokenizer):
            file.write(ids.astype(token_type(tokenizer)).tobytes())
            counts += np.bincount(ids, minlength=tokenizer.size)
            total += length
            advance(length)
    return counts, total


def read_tokens(names: Sequence[str], how: Reading, tokenizer: Tokenizer) -> tuple[np.ndarray, int]:
    """The tokens of some sources, held in memory, and their bytes of text."""
    sources = find(names)
    check_encoding(sources, how.encoding)
    with tempfile.TemporaryFile() as scratch:
        text = Text(scratch)
        span, _ = text.append(sources, how)
        chunks, sizes = zip(*tokenise(text, [span], tokenizer), strict=True)
    if not sum(sizes):
        raise HeedError(f"there is no text in {', '.join(names)}")
    return np.concatenate(chunks), sum(sizes)
