"""From sources to token files, which are made once and then reused."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import cache
from io import BytesIO
from itertools import chain
from pathlib import Path
from tempfile import TemporaryFile
from threading import get_ident
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from common.files import cache_folder, replacing, write
from common.messages import HeedError, notice
from configs import Reading, TextOptions
from data.sources import TOKEN_FOLDER, Sources, demo_text
from data.split import held_out, unseen
from data.text import BOUNDARY, CHUNK, Text, documents, parallel
from data.tokenizer import BytePairs, Tokenizer, check_name, read_tokenizer

METHOD = 3  # part of every folder's name: change it when the same files would give other tokens
SALT = b"2"  # of every digest; runs are compared by their digests, so it never changes
DEMO = "demo.txt"
SMALL_VOCABULARY = 2**16  # up to here, a token takes two bytes
COMMON = 10  # occurrences that earn a character a token of its own
# Shares of the held-out text that training repeats. A clean book has a little, such as headings.
# That is let pass, so that runs on one --val are scored on the same text.
NEGLIGIBLE = 0.01
MOST_UNSCORED = 2 / 3  # any more, and the rest is no fair sample
ON_TRAINING_TEXT = "so the score counts as one on training text"

Choice = Tokenizer | int | str  # a tokenizer, the size of one to train, or the name of one


class Corpus:
    """Each token file has an opening token, then documents with the separator between them."""

    def __init__(self, folder: Path, lines: bool = False) -> None:
        stored = json.loads((folder / "corpus.json").read_bytes())
        self.folder = folder
        self.size: int = stored["size"]  # bytes of text in the sources
        self.val_bytes: int = stored["val_bytes"]
        self.counts = np.array(stored["counts"])  # of each token, in the training split
        self.tokenizer = read_tokenizer(folder / "vocabulary.json")
        dtype = token_type(self.tokenizer)
        self.train = np.memmap(folder / "train.bin", dtype, "r", shape=self.counts.sum())
        self.val = np.memmap(folder / "val.bin", dtype, "r", shape=stored["val_tokens"])
        self.opening = self.tokenizer.opening if lines else None  # the token before each item
        self.item_tokens = len(self.train) / int(self.counts[self.opening]) if lines else math.inf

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


class Origin(NamedTuple):
    """Where a corpus came from."""

    corpus: str  # a digest of the text that was read, of the sources and of --val
    held_out: str  # a digest of the text that is scored
    files: str  # as `files_digest` gives it
    unseen: bool  # whether training is known not to hold the text that is scored


class Survey(NamedTuple):
    """What reading found out. It is kept, to spare the next command from reading the same files."""

    corpus: str
    held_out: str
    unseen: bool
    size: int  # in bytes
    alphabet: int  # how many characters are in common use
    notes: list[str]  # for the user
    revisions: list  # of the data sets


def prepare(
    options: TextOptions,
    tokenizer: Tokenizer | Callable[[int, int], int],
    earlier: Sequence[Corpus | None] = (),
) -> tuple[Corpus, Origin]:
    """Read, split and tokenise the text, unless that has been done before.

    In place of a tokenizer, a function gives the size of one to train, from the bytes of text
    and the size of its alphabet.
    `earlier` is what the weights have already been trained on, with None for tokens that are gone.
    """
    check_name(options.tokenizer)
    root = token_folder(options.data_dir)
    root.mkdir(0o700, parents=True, exist_ok=True)
    if not options.sources:
        notice("no SOURCE given: using the demo text, Python's language reference")
        write(root / DEMO, demo_text().encode())
    sources, val, files = find_sources(options)
    revisions = [*map(revision, sources.hubs + val.hubs)]
    if not revisions and (options.subset or options.split != "train"):
        raise HeedError("--subset and --split apply only to an hf:NAME data set")
    trains_vocabulary = callable(tokenizer) and options.tokenizer == "bpe"
    nfc = getattr(tokenizer, "nfc", trains_vocabulary)
    names = [corpus and corpus.folder.name for corpus in earlier]
    key = METHOD, files, len(sources.seen | val.seen), nfc, names
    memo = root / f"{digest([repr(key).encode()])}.json"

    def choose(survey: Survey) -> tuple[Choice, str]:
        """The tokenizer, and the name of the folder for its tokens."""
        text = f"{survey.corpus}{survey.held_out}-{METHOD}"
        if callable(tokenizer):
            choice: Choice = options.tokenizer
            if trains_vocabulary:
                choice = tokenizer(survey.size, survey.alphabet)
            return choice, f"{text}-{choice}"
        for path in root.glob(f"{text}-*/vocabulary.json"):  # it may have been trained for one
            if path.read_bytes() == tokenizer.serialise():
                return tokenizer, path.parent.name
        return tokenizer, f"{text}-{tokenizer.digest:.16}"

    # Other ranks wait at the lock.
    with FileLock(f"{memo}.lock"), Text(TemporaryFile(buffering=0, dir=root)) as train:
        held = Text(BytesIO())  # type: ignore[arg-type]
        survey = remembered(memo, revisions)
        if not survey or not kept(options.data_dir, choose(survey)[1]):
            notes = sources.read_into(train, nfc) + val.read_into(held, nfc)
            survey = split(train, held, earlier, options.lines, notes, revisions)
            write(memo, json.dumps(survey).encode())
        for note in survey.notes:
            notice(note)
        choice, name = choose(survey)
        if not kept(options.data_dir, name):
            write_corpus(root / name, choice, train, held, survey.size)

    corpus = Corpus(root / name, options.lines)
    if trains_vocabulary and corpus.tokenizer.size < (options.vocab or 0):
        notice(f"the text cannot fill --vocab; it shrinks to {corpus.tokenizer.size:,} tokens")
    return corpus, Origin(survey.corpus, survey.held_out, files, survey.unseen)


def find_sources(options: TextOptions) -> tuple[Sources, Sources, str]:
    """Those to train on, those of --val, and a digest of the files of both."""
    val = Sources(options.val, options)
    names = options.sources or [str(token_folder(options.data_dir) / DEMO)]
    sources = Sources(names, options, val.found)
    return sources, val, digest([sources.fingerprint(), val.fingerprint()])


def files_digest(options: TextOptions) -> str:
    """Changes with the files' names and contents, and with the way that they are read."""
    return find_sources(options)[-1]


def remembered(memo: Path, revisions: list) -> Survey | None:
    if not memo.exists():
        return None
    survey = Survey(*json.loads(memo.read_bytes()))
    # With no answer from the Hub, the tokens at hand are the best there are.
    changed_on_the_hub = {*revisions} - {None, *survey.revisions}
    return None if changed_on_the_hub else survey


def split(
    train: Text, held: Text, earlier: Sequence, items: bool, notes: list[str], revisions: list
) -> Survey:
    """Leave in `train` what is trained on, and in `held`, which has --val, what is scored."""
    size = train.size - len(BOUNDARY)
    read = digest(train.blocks()) + digest(held.blocks())
    passages = held_out(train, held, items)
    held.replace(passages)
    if not held.size:
        raise HeedError(f"too little text: {size} bytes leave nothing to hold out")

    known = [*filter(None, earlier)]
    training = chain(train.blocks(), *(corpus.spelled(corpus.train) for corpus in known))
    largest = max([size, *(corpus.size for corpus in known)])
    scored = unseen(passages, held, training, largest)
    seen = 1 - len(scored) / held.size
    cause = f"{seen:.0%} of the held-out text is largely in the training text too"
    if known:
        cause += " (or in that of a run behind --init)"
    remedy = "remove what repeats, or give new text with --val"
    is_unseen = all(earlier) and seen <= MOST_UNSCORED
    if not all(earlier):
        notes.append(f"the prepared tokens of a run behind --init are gone, {ON_TRAINING_TEXT}")
    elif not is_unseen:
        notes.append(f"{cause}, {ON_TRAINING_TEXT}; {remedy}")
    elif seen > NEGLIGIBLE:
        notes.append(f"{cause}, so that part is not scored; to score it all, {remedy}")
        held.replace([scored])

    characters = np.frombuffer("".join(train.sample()).encode("utf-32-le"), "<u4")
    alphabet = int(np.sum(np.bincount(characters) >= COMMON))
    return Survey(read, digest(held.blocks()), is_unseen, size, alphabet, notes, revisions)


def write_corpus(folder: Path, tokenizer: Choice, train: Text, held: Text, size: int) -> None:
    if isinstance(tokenizer, int):
        tokenizer = BytePairs.trained(train.sample(), tokenizer)
    elif isinstance(tokenizer, str):
        tokenizer = BytePairs.named(tokenizer)
    folder.mkdir(0o700, exist_ok=True)
    write(folder / "vocabulary.json", tokenizer.serialise())
    stored = {
        "size": size,
        "counts": write_tokens(folder / "train.bin", train, tokenizer),
        "val_tokens": sum(write_tokens(folder / "val.bin", held, tokenizer)),
        "val_bytes": text_bytes(held.blocks()),
    }
    write(folder / "corpus.json", json.dumps(stored).encode())


def kept(data_dir: str | None, name: str, lines: bool = False) -> Corpus | None:
    """A prepared folder, if it is there and whole. corpus.json is written last."""
    try:
        return Corpus(token_folder(data_dir) / name, lines)
    except (OSError, ValueError, KeyError):
        return None


def token_folder(data_dir: str | None) -> Path:
    return Path(data_dir or cache_folder(), TOKEN_FOLDER).expanduser()


def token_type(tokenizer: Tokenizer) -> str:
    return "<u2" if tokenizer.size <= SMALL_VOCABULARY else "<u4"


def text_bytes(blocks: Iterable[bytes]) -> int:
    return sum(len(block) - block.count(BOUNDARY) for block in blocks)


def encode(text: Text, tokenizer: Tokenizer) -> Iterator[np.ndarray]:
    @cache
    def tokenizer_for(thread: int) -> Tokenizer:
        """Threads that share a tiktoken encoding can run at half speed. A small one is copied."""
        is_small = isinstance(tokenizer, BytePairs) and tokenizer.size <= SMALL_VOCABULARY
        return deepcopy(tokenizer) if is_small else tokenizer

    def work(block: bytes) -> np.ndarray:
        return tokenizer_for(get_ident()).encode_documents(documents(block))

    if text.tail(1) == BOUNDARY:  # no separator after the last document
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
    text = Text(BytesIO())  # type: ignore[arg-type]
    for note in Sources(names, options).read_into(text, tokenizer.nfc):
        notice(note)
    size = text_bytes(text.blocks())
    if not size:
        raise HeedError("there is no text to score; name a source, or raise any --max-bytes")
    return np.concatenate([*encode(text, tokenizer)]), size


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
    hashed = hashlib.sha256(SALT)
    for block in blocks:
        hashed.update(block)
    return hashed.hexdigest()[:12]
