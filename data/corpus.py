"""From sources to token files, which are made once and then reused."""

import hashlib
import json
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass
from functools import cache
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from threading import get_ident
from unicodedata import normalize

import numpy as np
from filelock import FileLock

from common.files import cache_folder, replacing, write
from common.messages import HeedError, notice
from configs.settings import Reading, TextOptions
from configs.stored import Record
from data.demo import demo_file
from data.sources import TOKEN_FOLDER, Sources
from data.split import Overlap, hold_out
from data.text import BOUNDARY, CHUNK, Text, documents, parallel
from data.tokenizer import BytePairs, Tokenizer, read_tokenizer

METHOD = b"2"  # part of every digest: change it when the same files would give other tokens
COMMON = 10  # occurrences that earn a character a token of its own
NEGLIGIBLE = 0.02  # a share of the held-out text that is too small to move a score, or to give one
ENTRIES: Record = {  # a corpus's entries in config.yaml, with their defaults
    "corpus": None,  # a digest of the text that was read
    "held_out": None,  # a digest of the held-out text
    "unseen": True,  # whether the weights are known not to have trained on that
    "earlier": [],  # the token folders of the runs behind --init
}


class Corpus:
    """Each token file has an opening token, then documents with the separator between them."""

    def __init__(self, folder: Path, record: Record = ENTRIES) -> None:
        stored = json.loads((folder / "corpus.json").read_bytes())
        self.folder = folder
        self.size: int = stored["size"]  # bytes of text in the sources
        self.val_bytes: int = stored["val_bytes"]
        self.counts = np.array(stored["counts"])  # of each token, in the training split
        self.tokenizer = read_tokenizer(folder / "vocabulary.json")
        dtype = token_type(self.tokenizer)
        self.train = np.memmap(folder / "train.bin", dtype, "r", shape=stored["train_tokens"])
        self.val = np.memmap(folder / "val.bin", dtype, "r", shape=stored["val_tokens"])
        self.record = {name: record.get(name, ENTRIES[name]) for name in ENTRIES}
        self.record["tokens"] = folder.name

    def held_out(self, most: int) -> tuple[np.ndarray, int]:
        """Up to `most` held-out tokens after the opening one, and their bytes of text."""
        if most >= len(self.val) - 1:
            return self.val, self.val_bytes
        tokens = self.val[: most + 1]
        return tokens, text_bytes(self.spelled(tokens))

    def spelled(self, tokens: np.ndarray) -> Iterator[bytes]:
        """The text that the tokens were made from, in blocks."""
        spelling = np.array([*map(self.tokenizer.token_bytes, range(self.tokenizer.size))], object)
        spelling[[*self.tokenizer.separator]] = BOUNDARY
        for start in range(0, len(tokens), CHUNK):
            piece = BytesIO(b"".join(spelling[tokens[start : start + CHUNK]]))
            while block := piece.read(CHUNK):
                yield block


def prepared(folder: Path, record: Record = ENTRIES) -> Corpus | None:
    """corpus.json is written last, so an interrupted preparation has none."""
    try:
        return Corpus(folder, record)
    except (OSError, ValueError, KeyError):
        return None


def kept_corpus(record: Record) -> Corpus | None:
    """A run's prepared tokens, if they are still there."""
    root = token_folder(record["settings"].get("data_dir"))
    return prepared(root / record.get("tokens", ""), record)


def token_folder(data_dir: str | None) -> Path:
    return Path(data_dir or cache_folder(), TOKEN_FOLDER).expanduser()


def token_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= 2**16 else "<u4"


def text_bytes(blocks: Iterable[bytes]) -> int:
    return sum(len(block) - block.count(BOUNDARY) for block in blocks)


def encode(text: Text, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    @cache
    def tokenizer_for(thread: int) -> Tokenizer:
        """Threads that share a tiktoken encoding can run at half speed. A small one is copied."""
        is_small = isinstance(tokenizer, BytePairs) and tokenizer.size <= 2**16
        return deepcopy(tokenizer) if is_small else tokenizer

    def work(block: bytes) -> np.ndarray:
        return tokenizer_for(get_ident()).encode_documents(documents(block))

    if text.size and text.read(text.size - 1) == BOUNDARY:  # no separator after the last document
        text.truncate(text.size - 1)
    yield np.array([tokenizer.opening])
    yield from parallel(work, text.blocks(), "tokenising")


def write_tokens(path: Path, text: Text, tokenizer: Tokenizer) -> list[int]:
    """Returns how often each token occurs."""
    counts = np.zeros(tokenizer.size, np.int64)
    with replacing(path) as file:
        for ids in encode(text, tokenizer):
            file.write(ids.astype(token_type(tokenizer)).data)
            counts += np.bincount(ids, minlength=tokenizer.size)
    return counts.tolist()


def read_tokens(
    names: Sequence[str], options: Reading, tokenizer: Tokenizer
) -> tuple[np.ndarray, int]:
    """All the tokens of some sources, held in memory; and their bytes of text."""
    text = Text(BytesIO())
    for note in Sources(names, options).read_into(text):
        notice(note)
    return np.concatenate([*encode(text, tokenizer)]), text_bytes(text.blocks())


@contextmanager
def survey(
    options: TextOptions, resumed: Record | None = None, parent: Record | None = None
) -> Iterator["Survey"]:
    """The text, measured and split. The records are of a run that is resumed, and of --init."""
    root = token_folder(options.data_dir)
    root.mkdir(0o700, parents=True, exist_ok=True)
    resumed = resumed or {}
    earlier = resumed.get("earlier", [])
    other = root
    if parent and "corpus" in parent and "corpus" not in resumed:
        earlier = [parent["tokens"], *parent.get("earlier", [])]
        other = token_folder(parent["settings"].get("data_dir"))
    ancestors = [prepared(root / name) or prepared(other / name) for name in earlier]

    val = Sources(options.val, options)
    sources = Sources(options.sources or [demo_file(root)], options, val.found)
    revisions = [*map(revision, sources.hubs + val.hubs)]
    if not revisions and (options.subset or options.split != "train"):
        raise HeedError("--subset and --split apply only to an hf:NAME data set")
    # A memo of what reading found out spares the next run from reading the same files again.
    key = sources.fingerprint(), val.fingerprint(), earlier, all(ancestors)
    memo = root / f"{digest([repr(key).encode()])}.json"

    with (
        FileLock(f"{memo}.lock"),  # other ranks wait here for the first
        TemporaryFile(dir=root) as train,
        TemporaryFile(dir=root) as held,
    ):
        text = Survey(root, sources, val, ancestors, Text(train), Text(held))
        facts = memo.exists() and json.loads(memo.read_bytes())
        # With no answer from the Hub, the tokens at hand are the best there are.
        if not facts or {*revisions} - {None, *facts["revisions"]}:
            facts = text.read() | {"revisions": revisions, "earlier": earlier}
            write(memo, json.dumps(facts).encode())
        text.adopt(facts, resumed)
        yield text


@dataclass
class Survey:
    """What the plan must know before there are tokens."""

    root: Path
    sources: Sources
    val: Sources
    ancestors: list[Corpus | None]  # None where the tokens are gone
    train: Text
    held: Text

    def read(self) -> Record:
        train = self.train
        held = self.held
        notes = self.sources.read_into(train) + self.val.read_into(held)
        facts: Record = {"size": train.size - 1, "notes": notes}
        facts["corpus"] = digest(train.blocks()) + digest(held.blocks())
        facts["doubt"] = split(train, held, self.ancestors, notes)
        facts["held_out"] = digest(held.blocks())
        characters = np.frombuffer("".join(train.sample()).encode("utf-32-le"), "<u4")
        facts["alphabet"] = int(np.sum(np.bincount(characters) >= COMMON))
        return facts

    def adopt(self, facts: Record, resumed: Record) -> None:
        self.size: int = facts["size"]  # in bytes
        self.alphabet: int = facts["alphabet"]  # how many characters are in common use
        self.name = facts["corpus"] + facts["held_out"]
        if resumed.get("corpus") not in (None, facts["corpus"]):
            raise HeedError(
                "cannot resume: this is not the corpus that the run was trained on; "
                "to go on with new text, start a run with --init"
            )
        self.record = facts | {"unseen": not facts["doubt"]}
        if resumed.get("tokens", "").startswith(self.name):  # the same split again
            self.record["unseen"] = resumed["unseen"]
        elif "corpus" in resumed:  # it has trained on another split, which --init must know of too
            self.record["unseen"] = False
            self.record["earlier"] = [*facts["earlier"], resumed["tokens"]]
        for note in facts["notes"]:
            notice(note)
        if not self.record["unseen"]:
            doubt = facts["doubt"] or "the run may have trained on what is held out now"
            notice(f"{doubt}, so the score counts as one on training text")

    def tokenise(self, choice: Tokenizer | int | str) -> Corpus:
        """With this tokenizer, the one of this name, or one of this size trained on the text."""
        folder = self.root / f"{self.name}-{getattr(choice, 'digest', choice)!s:.16}"
        if isinstance(choice, Tokenizer):  # a run's own may have been trained for another folder
            for path in self.root.glob(f"{self.name}-*/vocabulary.json"):
                if path.read_bytes() == choice.serialise():
                    folder = path.parent
        if corpus := prepared(folder, self.record):
            return corpus
        # So far the memo may have answered, and a data set can have changed since.
        if not self.held.size and self.read()["corpus"] != self.record["corpus"]:
            raise HeedError("the text changed while it was being prepared; run the command again")
        if isinstance(choice, int):
            choice = BytePairs.trained(self.train.sample(), choice)
        elif isinstance(choice, str):
            choice = BytePairs.named(choice)
        folder.mkdir(0o700, exist_ok=True)
        write(folder / "vocabulary.json", choice.serialise())
        counts = write_tokens(folder / "train.bin", self.train, choice)
        stored = {
            "size": self.size,
            "counts": counts,
            "train_tokens": sum(counts),
            "val_tokens": sum(write_tokens(folder / "val.bin", self.held, choice)),
            "val_bytes": text_bytes(self.held.blocks()),
        }
        write(folder / "corpus.json", json.dumps(stored).encode())
        return Corpus(folder, self.record)


def split(train: Text, held: Text, ancestors: list[Corpus | None], notes: list[str]) -> str | None:
    """Split the text in place. Returns why the held-out part is not known to be unseen, if so."""
    given = held.size
    if not given:
        hold_out(train, held)
    if not held.size:
        raise HeedError(f"too little text: {train.size - 1} bytes leave nothing to hold out")
    size = train.size
    overlap = Overlap(held, train.blocks(), size)
    overlap.drop_copies(train)
    if given and train.size < size / 2:
        raise HeedError("--val holds most of the training text itself; give it other text")
    if copies := size - train.size:
        notes.append(
            f"left {copies:,} bytes ({copies / size:.2%}) out of training: lines that are also "
            "in the held-out text"
        )
    if len(overlap.unseen(held)) < held.size / 2:
        return "the text repeats itself"
    for ancestor in ancestors:
        if not ancestor:
            return "the prepared tokens of a run behind --init are gone"
        encode = ancestor.tokenizer.encode
        if encode("e\u0301") == encode("\xe9"):  # its tokens spell composed letters, as ours will
            parts = documents(held.read(0))
            held.replace([BOUNDARY.join(normalize("NFC", part).encode() for part in parts)])
        unseen = Overlap(held, ancestor.spelled(ancestor.train), ancestor.size).unseen(held)
        seen = 1 - len(unseen) / held.size
        if seen > 1 - NEGLIGIBLE:
            return "the run in --init has trained on all of this text"
        if seen > NEGLIGIBLE:
            notes.append(f"not scoring {seen:.0%} of the held-out text, which --init trained on")
            held.replace([unseen])
    return None


def revision(source: str) -> str | None:
    """Of a data set, if the Hub answers. One in a local folder is read afresh every time."""
    from huggingface_hub import dataset_info  # slow to import

    if Path(source[3:]).exists():
        return str(time.time())
    try:
        return dataset_info(source[3:], timeout=10).sha
    except Exception:  # if it has to be read, reading will say what is wrong
        return None


def digest(blocks: Iterable[bytes]) -> str:
    hashed = hashlib.sha256(METHOD)
    for block in blocks:
        hashed.update(block)
    return hashed.hexdigest()[:12]
