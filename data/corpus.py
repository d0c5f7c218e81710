"""Token files, made once and reused while the text, split and tokenizer stay the same."""

import dataclasses
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from common.files import cache_folder, replacing, write
from common.messages import HeedError, notice, progress_bar
from configs.settings import Reading, TextOptions
from configs.stored import Record
from data.demo import demo_file
from data.readers import suffix
from data.records import Source
from data.sources import TOKEN_FOLDER, Sources
from data.split import Earlier, Split, given_split, legacy_split, own_split, unpacked
from data.text import BOUNDARY, CHUNK, Span, Text, length, parallel
from data.tokenizer import BytePairs, Tokenizer, read_tokenizer


class Corpus:
    """A folder of token files. Each has an opening token, and end of text between documents."""

    def __init__(self, folder: Path, split: dict[str, Any] | None = None) -> None:
        stored = json.loads((folder / "corpus.json").read_bytes())
        self.folder = folder
        self.size: int = stored["size"]  # bytes of text in the sources, with copies counted once
        self.val_bytes: int = stored["val_bytes"]
        self.counts = np.array(stored["counts"])  # of each token, in the training split
        self.tokenizer = read_tokenizer(folder / "vocabulary.json")
        dtype = token_type(self.tokenizer)
        self.train = np.memmap(folder / "train.bin", dtype, "r", shape=stored["train_tokens"])
        self.val = np.memmap(folder / "val.bin", dtype, "r", shape=stored["val_tokens"])
        self.distinct_tokens = round(len(self.train) * stored.get("distinct", 1))  # of `train`
        # For config.yaml. `corpus` is a digest of the text and its split; format 1 lacks the rest.
        newer = {"held_out": stored.get("held_out"), "split": split}
        self.record = {"corpus": stored["text"], "tokens": folder.name}
        self.record |= {name: value for name, value in newer.items() if value}

    def held_out(self, most: int) -> tuple[np.ndarray, int]:
        """Up to `most` held-out tokens after the opening one, and their bytes of text."""
        if most >= len(self.val) - 1:
            return self.val, self.val_bytes
        tokens = self.val[: most + 1]
        return tokens, len(b"".join(self.spelled(tokens)).replace(BOUNDARY, b""))

    def spelled(self, tokens: np.ndarray) -> Iterator[bytes]:
        """The text that the tokens were made from, in pieces."""
        for start in range(0, len(tokens), CHUNK):
            yield b"".join(self.spelling[tokens[start : start + CHUNK]])

    @cached_property
    def spelling(self) -> np.ndarray:
        table = np.array([*map(self.tokenizer.token_bytes, range(self.tokenizer.size))], object)
        table[list(self.tokenizer.separator)] = BOUNDARY
        return table


def prepared(folder: Path, split: dict[str, Any] | None = None) -> Corpus | None:
    """corpus.json is written last, so an interrupted preparation has none."""
    try:
        return Corpus(folder, split)
    except (OSError, ValueError, KeyError):
        return None


def kept_corpus(record: Record) -> Corpus | None:
    """A run's prepared tokens, if they are still there."""
    root = token_folder(record["settings"].get("data_dir"))
    return prepared(root / record["tokens"], record.get("split")) if "tokens" in record else None


def token_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 2**16 else "<u4"


def token_folder(data_dir: str | None) -> Path:
    return Path(data_dir or cache_folder()).expanduser() / TOKEN_FOLDER


@contextmanager
def survey(
    options: TextOptions, resumed: Record | None = None, parent: Record | None = None
) -> Iterator["Survey"]:
    """The text, measured and split. The records are of a run that is resumed, and of --init."""
    root = token_folder(options.data_dir)
    for folder in (root.parent, root):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    # A run that was killed before it had a corpus binds nothing; one that has, keeps its split.
    resumed = resumed if resumed and "corpus" in resumed else {}
    lineage = Lineage(parent, root) if parent and "corpus" in parent and not resumed else None
    with tempfile.TemporaryFile(dir=root) as scratch:
        text = Survey(Text(scratch, shuffle=options.lines), options, resumed, lineage)
        # Other ranks, and other runs on the same sources, wait here for the first.
        with FileLock(text.memo.with_suffix(".lock")):
            text.measure()
            yield text


class Lineage:
    """The runs that the weights of --init have been through, the last one first."""

    def __init__(self, parent: Record, root: Path) -> None:
        self.parent, self.split = parent, parent.get("split", {})
        self.names = [parent["tokens"], *self.split.get("earlier", [])]  # of their token folders
        other = token_folder(parent["settings"].get("data_dir"))
        self.kept = [
            x for name in self.names if (x := prepared(root / name) or prepared(other / name))
        ]

    def trained(self, text: Text, whole: Span) -> Earlier:
        """Append to `text` what they trained on, as far as that can still be known."""
        if not self.kept and not self.split and (size := self.former_size(text, whole)):
            former = legacy_split(text, size)
            copies = [text.append([block]) for _, block in text.blocks(former.train)]
            return Earlier((copies[0][0], copies[-1][1]), True, length(former.val), {})
        span = text.append(part for old in self.kept for part in old.spelled(old.train))
        complete = len(self.kept) == len(self.names)
        held = self.kept[0].val_bytes if complete and not self.parent["settings"]["val"] else 0
        return Earlier(span, complete, held, self.split)

    def former_size(self, text: Text, whole: Span) -> int | None:
        """Format 1 kept only its text's digest. That finds the text again at the start of this."""
        so_far = hashlib.sha256()
        for start, block in text.blocks([whole]):
            # It may have ended at any byte, but further on there is time only for line ends.
            for step in re.finditer(rb"(?s)." if start < 2**18 else rb"[^\n\xff]+|[\n\xff]", block):
                so_far.update(step[0])
                if digest(so_far.hexdigest()) == self.parent["corpus"]:
                    return start + step.end()
        return None


class Survey:
    """What the plan must know before there are tokens. A memo spares reading the text again."""

    size: int  # bytes, with copies counted once
    alphabet: int  # common characters
    known: dict[str, Any]  # what reading found out: the memo's content

    def __init__(
        self, text: Text, options: TextOptions, resumed: Record, lineage: Lineage | None
    ) -> None:
        self.text, self.root = text, token_folder(options.data_dir)
        self.resumed, self.lineage = resumed, lineage
        self.legacy = bool(resumed) and "split" not in resumed  # it began in format 1
        self.pinned = unpacked(resumed.get("split", {}).get("passages"))
        self.split: Split | None = None  # until the text has been read

        names = options.sources or [str(demo_file(self.root))]
        val = [Sources(options.val, options, legacy=self.legacy)] if options.val else []
        self.sources = [Sources(names, options, val[0].found if val else (), self.legacy), *val]
        self.hubs = [name for part in self.sources for name in part.found if isinstance(name, str)]
        if not self.hubs and (options.subset or options.split != "train"):
            raise HeedError("--subset and --split apply only to an hf:NAME data set")

        files = [[fingerprint(source, part) for source in part.found] for part in self.sources]
        reading = [getattr(options, field.name) for field in dataclasses.fields(Reading)]
        history = lineage and (lineage.names, lineage.split, len(lineage.kept))
        self.memo = self.root / f"{digest(files, reading, self.legacy, self.pinned, history)}.json"

    def measure(self) -> None:
        self.revisions = [revision(name) for name in self.hubs]
        self.known = json.loads(self.memo.read_bytes()) if self.memo.exists() else {}
        # With no answer from the Hub, the tokens at hand are the best there are.
        pairs = zip(self.revisions, self.known.get("revisions", []), strict=False)
        changed = any(now and now != then for now, then in pairs)
        if not self.known or changed or any(os.path.exists(name[3:]) for name in self.hubs):
            self.read()
        for sources, errors in zip(self.sources, self.known["errors"], strict=True):
            sources.errors = dict(errors)
            sources.report()
        if self.resumed and self.known["text"] != self.resumed["corpus"]:
            raise HeedError(
                "cannot resume: this is not the corpus that the run was trained on; "
                "to go on with new text, start a run with --init"
            )
        for note in self.known["notes"]:
            notice(note)
        self.size, self.alphabet = self.known["size"], self.known["alphabet"]

    def read(self) -> Split:
        text = self.text
        whole, *val = spans = [text.append_sources(sources) for sources in self.sources]
        if val and not length(val):
            raise HeedError("--val holds no text")
        earlier = self.lineage.trained(text, whole) if self.lineage else None
        name = digest(*(text.digest([span]) for span in spans))
        if self.legacy:
            split = Split([whole], val, whole[1]) if val else legacy_split(text, whole[1])
        elif val:
            split = given_split(text, whole, val[0], earlier)
        else:
            split = own_split(text, whole, earlier, self.pinned)
        if not self.legacy:  # format 1 named a corpus by its text alone
            name = digest(name, split.train, split.val, text.shuffle)
        self.split = split
        self.known = {
            "text": name,
            "held_out": text.digest(split.val)[:24],
            "size": split.size,
            "distinct": min(1, split.size / max(1, length(split.train if val else [whole]))),
            "alphabet": text.alphabet(split.train),
            "split": split.record | ({"earlier": self.lineage.names} if self.lineage else {}),
            "notes": split.notes,
            "errors": [list(sources.errors.items()) for sources in self.sources],
            "revisions": self.revisions,
        }
        write(self.memo, json.dumps(self.known).encode())
        return split

    def tokenise(self, choice: Tokenizer | int | str) -> Corpus:
        """With this tokenizer, the one of this name, or one of this size trained on the text."""
        if not prepared(folder := self.folder(choice)):
            split = self.split or self.read()
            folder = self.folder(choice)  # a data set may have changed since the memo
            folder.mkdir(0o700, exist_ok=True)
            with FileLock(folder / ".lock"):  # different files can hold the same text
                if not prepared(folder):
                    self.fill(folder, split, choice)
        return Corpus(folder, (self.resumed or self.known).get("split"))

    def folder(self, choice: Tokenizer | int | str) -> Path:
        text = self.known["text"]
        if not isinstance(choice, Tokenizer):
            return self.root / f"{text}-{choice}"
        # A run's tokenizer may be the very one that was made for an existing folder.
        made, wanted = sorted(self.root.glob(f"{text}-*/vocabulary.json")), choice.serialise()
        same = (path.parent for path in made if path.read_bytes() == wanted)
        return next(same, self.root / f"{text}-{choice.digest[:16]}")

    def fill(self, folder: Path, split: Split, tokenizer: Tokenizer | int | str) -> None:
        if isinstance(tokenizer, int):
            tokenizer = BytePairs.trained(self.text.sample(split.train), tokenizer)
        elif isinstance(tokenizer, str):
            tokenizer = BytePairs.named(tokenizer)
        write(folder / "vocabulary.json", tokenizer.serialise())
        counts, _ = write_tokens(folder / "train.bin", self.text, split.train, tokenizer)
        val_counts, val_bytes = write_tokens(folder / "val.bin", self.text, split.val, tokenizer)
        stored = {name: self.known[name] for name in ("text", "held_out", "size", "distinct")}
        stored |= {"train_tokens": int(counts.sum()), "val_tokens": int(val_counts.sum())}
        stored |= {"val_bytes": val_bytes, "counts": counts.tolist()}
        write(folder / "corpus.json", json.dumps(stored).encode())


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps([1, *parts]).encode()).hexdigest()[:24]  # runs store these


def fingerprint(source: Source, sources: Sources) -> object:
    """Changes whenever a file's content does, or the way that it is read."""
    if isinstance(source, str):
        return source
    with source.open("rb") as file:
        content = hashlib.file_digest(file, "sha256").hexdigest()
    return content, suffix(source), sources.is_named(source)


def revision(source: str) -> str | None:
    """Of a data set on the Hub, if the Hub answers."""
    from huggingface_hub import dataset_info  # slow to import

    try:
        return None if os.path.exists(source[3:]) else dataset_info(source[3:], timeout=10).sha
    except Exception:  # if it has to be read, reading will say what is wrong
        return None


def encode(text: Text, spans: list[Span], tokenizer: Tokenizer) -> Iterator[tuple[np.ndarray, int]]:
    """Chunks of tokens, each with the bytes of text that it stands for."""

    def work(chunk: list[str]) -> tuple[np.ndarray, int]:
        return tokenizer.encode_documents(chunk), sum(len(part.encode()) for part in chunk)

    yield np.array([tokenizer.opening]), 0
    yield from parallel(work, text.chunks(spans))


def write_tokens(
    path: Path, text: Text, spans: list[Span], tokenizer: Tokenizer
) -> tuple[np.ndarray, int]:
    """Returns how often each token occurs, and the bytes of text."""
    counts, total = np.zeros(tokenizer.size, np.int64), 0
    with replacing(path) as file, progress_bar("tokenising", length(spans)) as advance:
        for ids, size in encode(text, spans, tokenizer):
            file.write(ids.astype(token_type(tokenizer)).tobytes())
            counts += np.bincount(ids, minlength=tokenizer.size)
            total += size
            advance(size)
    return counts, total


def read_tokens(
    names: Sequence[str], options: Reading, tokenizer: Tokenizer
) -> tuple[np.ndarray, int]:
    """All the tokens of some sources, copies too, held in memory; and their bytes of text."""
    sources = Sources(names, options)
    with tempfile.TemporaryFile() as scratch:
        text = Text(scratch, shuffle=options.lines)
        chunks, sizes = zip(*encode(text, [text.append_sources(sources)], tokenizer), strict=True)
    sources.report()
    if not sum(sizes):
        raise HeedError(f"there is no text in {', '.join(names)}")
    return np.concatenate(chunks), sum(sizes)
