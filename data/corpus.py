"""From sources to token files, which are made once and then reused."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from functools import cache
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from threading import get_ident
from types import SimpleNamespace

import numpy as np
from filelock import FileLock

from common.files import cache_folder, replacing, write
from common.messages import HeedError, notice
from configs.settings import Reading, TextOptions
from configs.stored import Record
from data.demo import demo_text
from data.sources import TOKEN_FOLDER, Sources
from data.split import Overlap, hold_out
from data.text import BOUNDARY, CHUNK, Text, documents, parallel
from data.tokenizer import BytePairs, Tokenizer, composed, read_tokenizer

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
        self.train = np.memmap(folder / "train.bin", dtype, "r", shape=self.counts.sum())
        self.val = np.memmap(folder / "val.bin", dtype, "r", shape=stored["val_tokens"])
        self.record = {name: record.get(name, ENTRIES[name]) for name in ENTRIES}
        self.record["tokens"] = folder.name

    def held_out(self, most: int) -> tuple[np.ndarray, int]:
        """Up to `most` held-out tokens after the opening one, and their bytes of text."""
        tokens = self.val[: most + 1]
        if len(tokens) == len(self.val):
            return tokens, self.val_bytes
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
    counts = np.zeros(tokenizer.size, int)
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
def survey(options: TextOptions, resumed: Record | None, parent: Record | None) -> Iterator:
    """Yields the text's `size` and `alphabet`, which choose a vocabulary, and then `tokenise`.

    The records are those of a run that is resumed, and of the run in --init.
    """
    root = token_folder(options.data_dir)
    root.mkdir(0o700, parents=True, exist_ok=True)
    resumed = resumed or {}
    earlier = resumed.get("earlier", [])
    other = root
    if parent and "corpus" in parent and "corpus" not in resumed:
        earlier = [parent["tokens"], *parent.get("earlier", [])]
        other = token_folder(parent["settings"].get("data_dir"))
    ancestors = [prepared(root / name) or prepared(other / name) for name in earlier]

    demo = root / "demo.txt"
    if not options.sources:
        notice("no SOURCE given: using the demo text, Python's language reference")
        write(demo, demo_text().encode())
    val = Sources(options.val, options)
    sources = Sources(options.sources or [str(demo)], options, val.found)
    hubs = sources.hubs + val.hubs
    if not hubs and (options.subset or options.split != "train"):
        raise HeedError("--subset and --split apply only to an hf:NAME data set")
    # A memo of the facts spares the next run from reading and splitting the same sources.
    key = sources.fingerprint(), val.fingerprint(), earlier, all(ancestors)
    memo = root / f"{digest([repr(key).encode()])}.json"

    def read() -> Record:
        notes = sources.read_into(train) + val.read_into(held)
        facts: Record = {"size": train.size - 1, "notes": notes, "earlier": earlier}
        facts["corpus"] = digest(train.blocks()) + digest(held.blocks())
        facts["doubt"] = split(train, held, ancestors, notes)
        facts["held_out"] = digest(held.blocks())
        characters = np.frombuffer("".join(train.sample()).encode("utf-32-le"), "<u4")
        facts["alphabet"] = int(sum(np.bincount(characters) >= COMMON))
        write(memo, json.dumps(facts).encode())
        return facts

    def tokenise(choice: Tokenizer | int | str) -> Corpus:
        """With this tokenizer, the one of this name, or one of this size trained on the text."""
        name = facts["corpus"] + facts["held_out"]
        folder = root / f"{name}-{getattr(choice, 'digest', choice)!s:.16}"
        if isinstance(choice, Tokenizer):  # a run's own may have been trained for another folder
            for path in root.glob(f"{name}-*/vocabulary.json"):
                if path.read_bytes() == choice.serialise():
                    folder = path.parent
        if prepared(folder):
            if hubs and not held.size:
                notice(f"using {hubs[0]} as it was first read; to read it again, delete {memo}")
            return Corpus(folder, run_record(name, facts, resumed))
        if not held.size:  # the memo has answered so far
            facts.update(read())
            return tokenise(choice)
        record = run_record(name, facts, resumed)
        if isinstance(choice, int):
            choice = BytePairs.trained(train.sample(), choice)
        elif isinstance(choice, str):
            choice = BytePairs.named(choice)
        folder.mkdir(0o700, exist_ok=True)
        write(folder / "vocabulary.json", choice.serialise())
        stored = {
            "size": facts["size"],
            "counts": write_tokens(folder / "train.bin", train, choice),
            "val_tokens": sum(write_tokens(folder / "val.bin", held, choice)),
            "val_bytes": text_bytes(held.blocks()),
        }
        write(folder / "corpus.json", json.dumps(stored).encode())
        return Corpus(folder, record)

    with (
        FileLock(f"{memo}.lock"),  # other ranks wait here for the first
        TemporaryFile(dir=root) as train_file,
        TemporaryFile(dir=root) as held_file,
    ):
        train = Text(train_file)
        held = Text(held_file)
        facts = json.loads(memo.read_bytes()) if memo.exists() else read()
        yield SimpleNamespace(**facts, tokenise=tokenise)


def run_record(name: str, facts: Record, resumed: Record) -> Record:
    """What a run stores about the text and split of this name. Tells the user, too."""
    if resumed.get("corpus") not in (None, facts["corpus"]):
        raise HeedError(
            "cannot resume: this is not the corpus that the run was trained on; "
            "to go on with new text, start a run with --init"
        )
    record = facts | {"unseen": not facts["doubt"]}
    if resumed.get("tokens", "").startswith(name):  # the same split again
        record["unseen"] = resumed["unseen"]
    elif "corpus" in resumed:  # it has trained on another split, which --init must know of too
        record["unseen"] = False
        record["earlier"] = [*facts["earlier"], resumed["tokens"]]
    for note in facts["notes"]:
        notice(note)
    if not record["unseen"]:
        doubt = facts["doubt"] or "the run may have trained on what is held out now"
        notice(f"{doubt}, so the score counts as one on training text")
    return record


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
            text = held.read(0).decode(errors="surrogateescape")  # keeps the boundaries
            held.replace([composed(text).encode(errors="surrogateescape")])
        unseen = Overlap(held, ancestor.spelled(ancestor.train), ancestor.size).unseen(held)
        seen = 1 - len(unseen) / held.size
        if seen > 1 - NEGLIGIBLE:
            return "the run in --init has trained on all of this text"
        if seen > NEGLIGIBLE:
            notes.append(f"not scoring {seen:.0%} of the held-out text, which --init trained on")
            held.replace([unseen])
    return None


def digest(blocks: Iterable[bytes]) -> str:
    hashed = hashlib.sha256(METHOD)
    for block in blocks:
        hashed.update(block)
    return hashed.hexdigest()[:12]
