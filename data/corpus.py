"""From sources to token files, which are made once and then reused."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import cache
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from threading import get_ident
from typing import NamedTuple

import numpy as np
from filelock import FileLock

from common.files import cache_folder, replacing, write
from common.messages import HeedError, notice
from configs.settings import Reading, TextOptions
from data.sources import TOKEN_FOLDER, Sources, demo_file
from data.split import Overlap, hold_out
from data.text import BOUNDARY, CHUNK, Text, documents, parallel
from data.tokenizer import BytePairs, Tokenizer, check_name, read_tokenizer

METHOD = 3  # part of every folder's name: change it when the same files would give other tokens
SALT = b"2"  # of every digest; runs are compared by their digests, so it never changes
COMMON = 10  # occurrences that earn a character a token of its own
NEGLIGIBLE = 0.02  # a share of the held-out text that is too small to move a score, or to give one

Vocabulary = Callable[[int, int], int]  # from bytes of text and size of alphabet, to tokens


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
        self.train = np.memmap(folder / "train.bin", dtype, "r", shape=stored["train_tokens"])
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
    revisions: list[str | None]  # of the data sets


def prepare(
    options: TextOptions, tokenizer: Tokenizer | Vocabulary, earlier: Sequence[Corpus | None] = ()
) -> tuple[Corpus, Origin]:
    """Read, split and tokenise the text, unless that has been done before.

    `earlier` is what the weights have already been trained on, with None for tokens that are gone.
    """
    check_name(options.tokenizer)
    if not options.sources:
        notice("no SOURCE given: using the demo text, Python's language reference")
    sources, val = find_sources(options)
    revisions = [*map(revision, sources.hubs + val.hubs)]
    if not revisions and (options.subset or options.split != "train"):
        raise HeedError("--subset and --split apply only to an hf:NAME data set")
    nfc = tokenizer.nfc if isinstance(tokenizer, Tokenizer) else options.tokenizer == "bpe"
    files = digest_of(sources.fingerprint(), val.fingerprint())
    names = [corpus and corpus.folder.name for corpus in earlier]
    root = token_folder(options.data_dir)
    root.mkdir(0o700, parents=True, exist_ok=True)
    memo = root / f"{digest_of(METHOD, files, len(sources.seen), len(val.seen), nfc, names)}.json"

    with (
        FileLock(f"{memo}.lock"),  # other ranks wait here for the first
        TemporaryFile(dir=root) as train_file,
        TemporaryFile(dir=root) as held_file,
    ):
        train = Text(train_file)
        held = Text(held_file)
        survey = remembered(memo, revisions)
        if not survey or not opened(folder_for(survey, options, tokenizer)):
            notes = sources.read_into(train, nfc) + val.read_into(held, nfc)
            survey = split_and_survey(train, held, earlier, notes, revisions)
            write(memo, json.dumps(survey).encode())
        for note in survey.notes:
            notice(note)
        folder = folder_for(survey, options, tokenizer)
        if not opened(folder):
            made = make_tokenizer(choose(survey, options, tokenizer), train)
            write_corpus(folder, made, train, held, survey.size)

    corpus = Corpus(folder, options.lines)
    is_trained = isinstance(choose(survey, options, tokenizer), int)
    if is_trained and corpus.tokenizer.size < (options.vocab or 0):
        notice(f"the text cannot fill --vocab; it shrinks to {corpus.tokenizer.size:,} tokens")
    return corpus, Origin(survey.corpus, survey.held_out, files, survey.unseen)


def find_sources(options: TextOptions) -> tuple[Sources, Sources]:
    """Those to train on, and those of --val."""
    val = Sources(options.val, options)
    names = options.sources or [demo_file(token_folder(options.data_dir))]
    return Sources(names, options, val.found), val


def files_digest(options: TextOptions) -> str:
    """Changes with the files' names and contents, and with the way that they are read."""
    sources, val = find_sources(options)
    return digest_of(sources.fingerprint(), val.fingerprint())


def remembered(memo: Path, revisions: list[str | None]) -> Survey | None:
    if not memo.exists():
        return None
    survey = Survey(*json.loads(memo.read_bytes()))
    # With no answer from the Hub, the tokens at hand are the best there are.
    changed_on_the_hub = {*revisions} - {None, *survey.revisions}
    return None if changed_on_the_hub else survey


def split_and_survey(
    train: Text, held: Text, earlier: Sequence[Corpus | None], notes: list[str], revisions: list
) -> Survey:
    size = train.size - 1
    corpus = digest(train.blocks()) + digest(held.blocks())
    if doubt := split(train, held, earlier, notes):
        notes.append(f"{doubt}, so the score counts as one on training text")
    characters = np.frombuffer("".join(train.sample()).encode("utf-32-le"), "<u4")
    alphabet = int(np.sum(np.bincount(characters) >= COMMON))
    return Survey(corpus, digest(held.blocks()), not doubt, size, alphabet, notes, revisions)


def choose(
    survey: Survey, options: TextOptions, tokenizer: Tokenizer | Vocabulary
) -> Tokenizer | int | str:
    """A tokenizer, the size of one to train, or the name of one."""
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    if options.tokenizer == "bpe":
        return tokenizer(survey.size, survey.alphabet)
    return options.tokenizer


def make_tokenizer(choice: Tokenizer | int | str, train: Text) -> Tokenizer:
    if isinstance(choice, int):
        return BytePairs.trained(train.sample(), choice)
    return BytePairs.named(choice) if isinstance(choice, str) else choice


def folder_for(survey: Survey, options: TextOptions, tokenizer: Tokenizer | Vocabulary) -> Path:
    root = token_folder(options.data_dir)
    text = digest_of(METHOD, survey.corpus) + survey.held_out
    choice = choose(survey, options, tokenizer)
    if not isinstance(choice, Tokenizer):
        return root / f"{text}-{choice}"
    for path in root.glob(f"{text}-*/vocabulary.json"):  # it may have been trained for one of these
        if path.read_bytes() == choice.serialise():
            return path.parent
    return root / f"{text}-{choice.digest:.16}"


def write_corpus(folder: Path, tokenizer: Tokenizer, train: Text, held: Text, size: int) -> None:
    folder.mkdir(0o700, exist_ok=True)
    write(folder / "vocabulary.json", tokenizer.serialise())
    counts = write_tokens(folder / "train.bin", train, tokenizer)
    stored = {
        "size": size,
        "counts": counts,
        "train_tokens": sum(counts),
        "val_tokens": sum(write_tokens(folder / "val.bin", held, tokenizer)),
        "val_bytes": text_bytes(held.blocks()),
    }
    write(folder / "corpus.json", json.dumps(stored).encode())


def opened(folder: Path, lines: bool = False) -> Corpus | None:
    """corpus.json is written last, so an interrupted preparation has none."""
    try:
        return Corpus(folder, lines)
    except (OSError, ValueError, KeyError):
        return None


def kept(data_dir: str | None, name: str, lines: bool = False) -> Corpus | None:
    """A prepared folder, if it is still there."""
    return opened(token_folder(data_dir) / name, lines)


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
    for note in Sources(names, options).read_into(text, tokenizer.nfc):
        notice(note)
    return np.concatenate([*encode(text, tokenizer)]), text_bytes(text.blocks())


def split(
    train: Text, held: Text, ancestors: Sequence[Corpus | None], notes: list[str]
) -> str | None:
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
    hashed = hashlib.sha256(SALT)
    for block in blocks:
        hashed.update(block)
    return hashed.hexdigest()[:12]


def digest_of(*values: object) -> str:
    return digest([repr(values).encode()])
