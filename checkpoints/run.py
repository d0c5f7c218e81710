"""The run folder: all that a training run leaves behind. docs/runs.md describes the format."""

import hashlib
import itertools
import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from filelock import FileLock, Timeout
from safetensors import SafetensorError, safe_open
from torch import Tensor

from checkpoints.migrate import upgrade_optimizer
from checkpoints.record import Record, read_metrics, read_record, write_record
from common import is_leader
from common.files import PARTIAL, damage_named, is_run, replacing, write
from common.messages import HeedError
from configs import Settings
from data.corpus import Corpus, kept
from data.tokenizer import Tokenizer, read_tokenizer

LOCK = ".heed-lock"
FIRST_FILES = ("config.yaml", "vocabulary.json", "text.safetensors", "metrics.jsonl", LOCK)


@dataclass(frozen=True)
class State:
    """state.pt: what training goes on from. The defaults are those of a new run."""

    step: int = 0
    seconds: float = 0.0  # counted over every command
    trained: float = 0.0  # seconds, less start-up and compiling
    timed_out: float | None = None  # the --minutes that have run out
    weight_decay: float = 0.0  # the setting that the optimizer's decays follow from
    model: dict = field(default_factory=dict)
    optimizer: dict = field(default_factory=dict)
    scaler: dict = field(default_factory=dict)
    callbacks: dict = field(default_factory=dict)


@dataclass
class Run:
    folder: Path
    network: Any = None  # the user's subclass of GPT

    @property
    def record(self) -> Record:
        record = read_record(self.folder)
        if not record.planned:
            raise HeedError(f"{self.folder} has not started to train yet")
        return record

    def settings(self) -> Settings:
        record = self.record
        with damage_named(self.folder / "config.yaml", TypeError):
            return record.settings

    def metrics(self) -> list[dict]:
        return read_metrics(self.folder)

    def corpus(self) -> Corpus | None:
        record = self.record
        return kept(record.values.get("data_dir"), record.tokens)

    def counts(self) -> Tensor:
        """How often each token occurs in the training text."""
        return read_tensors(self.folder / "text.safetensors")["counts"]

    def tokenizer(self) -> Tokenizer:
        path = self.folder / "vocabulary.json"
        tokenizer = read_tokenizer(path)
        foreign = self.record.vocabulary not in ("", digest(path.read_bytes()))
        if foreign or tokenizer.size != len(self.counts()):
            raise HeedError(f"{path} is not this run's vocabulary; restore it from a copy")
        return tokenizer

    def begin(self, record: Record, corpus: Corpus, step: int) -> None:
        """Get ready to train from `step`. config.yaml goes last, and marks the run as planned."""
        if not is_leader():
            return
        vocabulary = corpus.tokenizer.serialise()
        counts = torch.from_numpy(corpus.counts)
        write(self.folder / "vocabulary.json", vocabulary)
        write(self.folder / "text.safetensors", safetensors.torch.save({"counts": counts}))
        # What was logged after `step` is about to happen again.
        earlier = [line for line in self.metrics() if line["step"] <= step] if step else []
        write(self.folder / "metrics.jsonl", b"".join(map(json_line, earlier)))
        write_record(self.folder, replace(record, vocabulary=digest(vocabulary)))

    def log(self, line: dict) -> None:
        with (self.folder / "metrics.jsonl").open("ab") as file:
            file.write(json_line(line))

    def checkpoints(self) -> dict[str, dict]:
        """What each weights file says of itself: its step, and bits per byte if it was scored."""
        paths = sorted(self.folder.glob("weights/*.safetensors"))
        return {path.stem: read_metadata(path) for path in paths}

    def weights_path(self, name: str) -> Path:
        return self.folder / "weights" / f"{name}.safetensors"

    def find(self, step: str) -> Path:
        """The weights file for `best`, `last` or a step number."""
        if step in ("best", "last"):
            for path in map(self.weights_path, (step, "last", "best")):
                if path.exists():
                    return path
        names = {metadata["step"]: name for name, metadata in self.checkpoints().items()}
        if not names:
            raise HeedError(f"{self.folder} has no weights yet; wait for its first save")
        if not step.isdecimal() or int(step) not in names:
            steps = ", ".join(map(str, sorted(names)))
            raise HeedError(f"{self.folder} has no step {step}; --step takes best, last, {steps}")
        return self.weights_path(names[int(step)])

    def save_weights(self, names: list[str], tensors: dict[str, Tensor], **metadata: Any) -> None:
        tensors = {name: x.detach().cpu().contiguous() for name, x in tensors.items()}
        (self.folder / "weights").mkdir(exist_ok=True)
        content = safetensors.torch.save(tensors, {"heed": json.dumps(metadata)})
        for name in names:
            write(self.weights_path(name), content)

    def keep_snapshot(self, step: int) -> None:
        write(self.weights_path(f"step-{step:06d}"), self.find("last").read_bytes())

    def save_state(self, state: State) -> None:
        with replacing(self.folder / "state.pt") as file:
            try:
                torch.save(vars(state), file)
            except RuntimeError as error:  # torch hides a full disk behind its own error
                raise error.__context__ or error from None

    def load_state(self) -> State:
        """That of a new run, if this one was stopped before its first save."""
        path = self.folder / "state.pt"
        if not path.exists():
            if any(metadata["step"] > 1 for metadata in self.checkpoints().values()):
                raise HeedError(
                    f"cannot resume {self.folder}: its state.pt is gone; to train its weights "
                    f"further, start a new run with --init {self.folder}"
                )
            return State()
        with damage_named(path, Exception):  # torch has no one error for a file that it refuses
            state = State(**torch.load(path, map_location="cpu", weights_only=True))
        record = self.record
        if record.adam_betas and not record.optimizer:
            upgrade_optimizer(state.optimizer, record.adam_betas, record.settings.lr)
        return state


@contextmanager
def claim(out: Path | None, resume: bool, source: str = "demo", *_: str) -> Iterator[Path]:
    """Take a folder to train in: never one that holds something else, never one in use."""
    if not is_leader():  # only rank 0 writes
        yield out or Path()
        return
    made = not (out and out.exists())
    folder = out or new_folder(source)
    fresh = not is_run(folder)
    others = [path for path in folder.glob("*") if not path.name.endswith((LOCK, PARTIAL))]
    if folder.is_file() or (fresh and others):
        raise HeedError(f"{folder} holds something other than a run; choose another --out")
    try:
        with FileLock(folder / LOCK, timeout=0):  # the system frees it if this process is killed
            if not resume and is_run(folder) and read_record(folder).planned:
                raise HeedError(f"{folder} holds a run; add --resume, or choose another --out")
            for partial in folder.rglob(f"*{PARTIAL}"):  # of a command that was killed
                partial.unlink()
            yield folder
    except Timeout:
        raise HeedError(f"another command is training {folder}; choose another --out") from None
    except Exception:
        if fresh and not (folder / "state.pt").exists():  # the corrected command finds it free
            shutil.rmtree(folder / "weights", ignore_errors=True)
            for name in FIRST_FILES:
                (folder / name).unlink(missing_ok=True)
            if made and not any(folder.iterdir()):
                folder.rmdir()
        raise


def new_folder(source: str) -> Path:
    """Reserve runs/NAME, or else runs/NAME-2, and so on."""
    name = "".join(filter(str.isalnum, Path(source.removeprefix("hf:")).stem)) or "run"
    folder = Path("runs", name)
    for number in itertools.count(2):
        with suppress(FileExistsError):
            folder.mkdir(parents=True)
            break
        folder = Path("runs", f"{name}-{number}")
    return folder


def digest(content: Any) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def json_line(content: object) -> bytes:
    return json.dumps(content).encode() + b"\n"


def read_tensors(path: Path) -> dict[str, Tensor]:
    with damage_named(path, SafetensorError):
        # A copy is aligned for fast kernels, and lets a trainer replace the file.
        return {name: x.clone() for name, x in safetensors.torch.load_file(path).items()}


def read_metadata(path: Path) -> dict:
    with damage_named(path, SafetensorError, KeyError, TypeError), safe_open(path, "pt") as file:
        return json.loads(file.metadata()["heed"])
