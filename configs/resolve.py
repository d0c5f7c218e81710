"""What the user chose: flags, over a preset, a file or a run. The plan fills in the rest."""

import os
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.files import absolute, is_run
from common.machine import launcher
from common.messages import HeedError, notice_once
from common.options import Choices, Pathlike, fields, flag
from configs.settings import Reading, model_config
from configs.stored import Record, read_config, read_record, stored_choices

VARIANT_SETTINGS = {"model.window", "model.global_tokens", "model.stride"}
# A flag that changes one of these also drops the settings that went with its old value.
DEPENDANTS = {
    "steps": {"minutes"},
    "minutes": {"steps"},
    "sources": {"subset", "split"},
    "tokenizer": {"vocab"},
    "aids": {"copying"},
    "echo": {"copying", "model.tied"},
    "copying": {"model.tied"},
    "model.attention": VARIANT_SETTINGS,
}
# These suit one kind of device, and are planned again on another.
FITTED = {"precision", "compile", "micro_batch", "device", "devices", "nodes"}
TEXT = {"sources", "val", *fields(Reading)}
BUDGET = {"steps", "minutes"}
BOOKKEEPING = {"wandb", "save_every", "eval_every", "data_dir"}
# A resumed run may change these. Changed text is caught by its digest.
FREE = (FITTED | TEXT | BUDGET | BOOKKEEPING) - {"lines"}


@dataclass
class Request:
    """A training command, from the shell or from Python, before its text is known."""

    flags: Choices
    config: Pathlike | None = None
    out: Any = None
    resume: bool = False
    network: Any = None
    optimizer: Any = None
    callbacks: list = field(default_factory=list)
    loggers: list = field(default_factory=list)
    prepare_only: bool = False

    def __post_init__(self) -> None:
        self.began = time.monotonic()
        self.out = self.out and Path(self.out).expanduser()
        self.vocabulary: Path | None = None  # the run whose tokenizer this one takes
        self.resumed: Record = {}  # the config.yaml of a planned run that goes on
        self.given = self.read_given()  # by this command's flags and --config
        self.choices = self.given  # and by the run that it resumes
        if not self.resume:
            return
        if not self.out:
            raise HeedError("--resume needs --out, the run to go on with")
        if is_run(self.out):
            self.read_resumed(self.out)
        elif not self.flags and not self.config:
            raise HeedError(f"no run to resume in {self.out}; add --resume to the first command")

    def read_given(self) -> Choices:
        flags = with_absolute_paths(self.flags)
        if flags.keys() >= BUDGET:
            raise HeedError("give --steps or --minutes, not both")
        own_tokenizer = flags.keys() & {"tokenizer", "vocab"}
        base = {}
        if self.config and is_run(run := Path(self.config).expanduser()):
            base = reusable(run, flags)
            if not own_tokenizer & changed(base, flags):
                self.vocabulary = run
        elif self.config:
            base = with_absolute_paths(read_config(os.path.expanduser(self.config)))
        given = overridden(base, flags)
        if "vocab" in given and given.get("tokenizer", "bpe") != "bpe":
            raise HeedError("--vocab applies only to --tokenizer bpe")
        if "init" in given and own_tokenizer:
            raise HeedError("--init brings its own tokenizer; drop --tokenizer and --vocab")
        launched = launcher()
        if launched.name:  # it has already decided how many processes there are
            given |= {"devices": launched.devices, "nodes": launched.nodes}
        elif given.get("nodes", 1) > 1:
            raise HeedError("--nodes needs a launcher: start this command under torchrun or srun")
        return given

    def read_resumed(self, run: Path) -> None:
        """The stored plan stands, and a flag that would change what is learned is refused."""
        record = read_record(run)
        stored = stored_choices(record)
        if stored.get("device") != "cpu":  # this machine may lack that GPU
            stored["device"] = "auto"
        if "corpus" in record:  # or it was stopped before it had a plan
            for name in sorted(changed(stored, self.given) - FREE):
                raise HeedError(
                    f"cannot resume {run} with {flag(name)} changed from {stored.get(name)} "
                    f"to {self.given[name]}; drop the flag, or start a new run with another --out"
                )
            self.vocabulary = run
            self.resumed = record
            stored["model.vocab"] = record["settings"]["model"]["vocab"]
        self.choices = overridden(stored, self.given)


def changed(base: Choices, flags: Choices) -> set[str]:
    return {name for name, value in flags.items() if value != base.get(name)}


def overridden(base: Choices, flags: Choices) -> Choices:
    for name in changed(base, flags):
        base = without(base, DEPENDANTS.get(name, set()))
    return base | flags


def without(choices: Choices, names: set[str]) -> Choices:
    return {name: value for name, value in choices.items() if name not in names}


def with_absolute_paths(choices: Choices) -> Choices:
    single = {name: absolute(choices[name]) for name in choices.keys() & {"init", "data_dir"}}
    lists = choices.keys() & {"sources", "val"}
    return choices | single | {name: tuple(map(absolute, choices[name])) for name in lists}


def reusable(run: Path, flags: Choices) -> Choices:
    """A run's plan, less what belongs to its machine, and sizes that merely follow from others."""
    if "corpus" not in (record := read_record(run)):
        raise HeedError(f"--config {run} has no plan to reuse: it never started to train")
    if record.keys() & {"network", "optimizer"}:
        notice_once(f"--config does not bring along the network= or optimizer= of {run}")
    stored = stored_choices(record)
    dropped = FITTED | {"wandb", "val_tokens"}
    if "minutes" in stored:
        dropped.add("steps")
    if "sources" in changed(stored, flags):
        dropped |= TEXT
    shape = model_config(stored)
    for name in "model.kv_heads", "model.key_dim", "model.value_dim", "model.feed_forward":
        if shape.width % shape.heads == 0 and model_config(without(stored, {name})) == shape:
            dropped.add(name)
    return without(stored, dropped)
