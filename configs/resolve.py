"""What the user chose: flags, over a preset, a file or a run. The plan fills in the rest."""

import os
from dataclasses import dataclass
from pathlib import Path

from common.files import absolute
from common.machine import launcher
from common.messages import HeedError, notice
from common.options import Choices, Pathlike, fields, flag
from configs.settings import Reading, model_config
from configs.stored import Record, is_run, read_config, read_record, stored_choices

VARIANT_SETTINGS = {"model.window", "model.global_tokens", "model.stride"}
# A flag that changes one of these also drops the settings that went with its old value.
DEPENDANTS = {
    "steps": {"minutes"},
    "minutes": {"steps"},
    "sources": {"subset", "split"},
    "tokenizer": {"vocab"},
    "aids": {"copying"},
    "copying": {"model.tied"},
    "model.attention": VARIANT_SETTINGS,
}
# These suit one kind of device, and are planned again on another.
FITTED = {"precision", "compile", "micro_batch", "device", "devices", "nodes"}
TEXT = {"sources", "val", *fields(Reading)}
# A resumed run may change these. Changed text is caught by its digest.
FREE = (
    FITTED
    | TEXT - {"lines"}
    | {"steps", "minutes", "wandb", "save_every", "eval_every", "data_dir"}
)


@dataclass
class Request:
    """A run before its text is known."""

    choices: Choices
    flags: Choices  # those of the choices that this command made
    vocabulary: Path | None = None  # the run whose tokenizer this one takes
    resumed: Record | None = None


def read_request(flags: Choices, config: Pathlike | None, out: Path | None = None) -> Request:
    """`out` is the run to resume, if any."""
    if "steps" in flags and "minutes" in flags:
        raise HeedError("give --steps or --minutes, not both")
    request = Request({}, with_absolute_paths(flags))
    if config and is_run(run := Path(config).expanduser()):
        request.choices = reusable(run, request.flags)
        if not changed(request.choices, flags) & {"tokenizer", "vocab"}:
            request.vocabulary = run
    elif config:
        request.choices = with_absolute_paths(read_config(os.path.expanduser(config)))
    choices = request.flags = request.choices = overridden(request.choices, request.flags)
    if "vocab" in choices and choices.get("tokenizer", "bpe") != "bpe":
        raise HeedError("--vocab applies only to --tokenizer bpe")
    if "init" in choices and flags.keys() & {"tokenizer", "vocab"}:
        raise HeedError("--init brings its own tokenizer; drop --tokenizer and --vocab")
    if launched := launcher():  # it has already decided how many processes there are
        choices |= {"devices": launched.devices, "nodes": launched.nodes}
    elif choices.get("nodes", 1) > 1:
        raise HeedError("--nodes needs a launcher: start this command under torchrun or srun")
    if out and is_run(out):
        resume(request, out)
    elif out and not flags and not config:
        raise HeedError(f"there is no run to resume in {out}; add --resume to the first command")
    return request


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
        notice(f"--config does not bring along the network= or optimizer= of {run}")
    stored = stored_choices(record)
    dropped = FITTED | {"wandb", "val_tokens"}
    if "minutes" in stored:
        dropped.add("steps")
    if "sources" in changed(stored, flags):
        dropped |= TEXT
    shape = model_config(stored)
    for name in ("model.kv_heads", "model.key_dim", "model.value_dim", "model.feed_forward"):
        if shape.width % shape.heads == 0 and model_config(without(stored, {name})) == shape:
            dropped.add(name)
    return without(stored, dropped)


def resume(request: Request, run: Path) -> None:
    """The stored plan stands, and a flag that would change what is learned is refused."""
    record = read_record(run)
    stored = stored_choices(record)
    if "corpus" in record:  # or it was stopped before it had a plan
        for name in sorted(changed(stored, request.flags) - FREE):
            raise HeedError(
                f"cannot resume {run} with {flag(name)} changed from {stored.get(name, 'none')} "
                f"to {request.flags[name]}; drop the flag, or start a new run with another --out"
            )
        request.vocabulary = run
        request.resumed = record
        stored["model.vocab"] = record["settings"]["model"]["vocab"]
    request.choices = overridden(stored, request.flags)
