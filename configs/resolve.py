"""From what the user chose to one Settings: flags over a preset, file or run, over the plan.

`read_request` gathers the choices, `fit_request` holds them against the machine, and once the text
has been counted, `resolve` has the plan fill in the rest.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from common.files import absolute
from common.machine import Hardware, launcher
from common.messages import HeedError, notice
from common.options import Choices, fields, flag, flatten
from configs.plan import Tokens, check_plan, fine_tuning_context, plan
from configs.settings import Reading, Settings, TextOptions, model_config
from configs.stored import FIXED, Record, is_run, read_config, read_record, stored_choices
from model.config import ModelConfig
from model.visibility import VARIANTS

BUDGET = {"steps", "minutes"}
VARIANT_SETTINGS = {f"model.{name}" for kind in VARIANTS.values() for name in kind.settings(1)}
# A flag that replaces one of these also displaces the settings that went with its old value.
DEPENDANTS = {
    "model.attention": VARIANT_SETTINGS,
    "sources": {"subset", "split"},
    "tokenizer": {"vocab"},
    "aids": {"echo", "copying"},
    "echo": {"copying"},
}
# These suit one kind of device, and are planned again on another.
FITTED = {"precision", "compile", "micro_batch", "devices"}
# A resumed run may change these. Changed text is caught by its digest.
TEXT = {"sources", "val", *fields(Reading)}
FREE = BUDGET | FITTED | TEXT | {"device", "nodes", "wandb", "save_every", "eval_every", "data_dir"}


@dataclass(frozen=True)
class Request:
    """A run before its text is known."""

    choices: Choices
    flags: Choices  # those of the choices that this command made
    vocabulary: Path | None = None  # the run whose tokenizer this one takes
    resumed: Record | None = None

    @property
    def text(self) -> TextOptions:
        return TextOptions(**{k: v for k, v in self.choices.items() if k in fields(TextOptions)})

    @property
    def names_text(self) -> bool:
        return bool(TEXT & self.flags.keys())

    @property
    def init(self) -> str | None:
        return self.choices.get("init")


def read_request(flags: Choices, config: str | None, out: Path | None, resume: bool) -> Request:
    if flags.keys() >= BUDGET:
        raise HeedError("give --steps or --minutes, not both")
    flags, base, vocabulary = with_absolute_paths(flags), {}, None
    if config and is_run(Path(config)):
        base = reusable(Path(config), flags)
        if all(flags.get(name) in (None, base.get(name)) for name in ("tokenizer", "vocab")):
            vocabulary = Path(config)
    elif config:
        base = with_absolute_paths(read_config(config))
    choices = overridden(base, flags)
    if "vocab" in choices and choices.get("tokenizer", "bpe") != "bpe":
        raise HeedError("--vocab applies only to --tokenizer bpe")
    if "init" in choices and flags.keys() & {"tokenizer", "vocab"}:
        raise HeedError("--init brings its own tokenizer; drop --tokenizer and --vocab")
    if launched := launcher():  # it has already decided how many processes there are
        choices |= {"devices": launched.devices, "nodes": launched.nodes}
    elif choices.get("nodes", 1) > 1:
        raise HeedError("--nodes needs a launcher: start this command under torchrun or srun")

    if resume and not out:
        raise HeedError("--resume needs --out, the run to go on with")
    if resume and out and is_run(out):
        return resumed(out, choices, vocabulary)
    if resume and not flags and not config:
        raise HeedError(f"there is no run to resume in {out}; add --resume to the first command")
    return Request(choices, choices, vocabulary)


def overridden(base: Choices, flags: Choices) -> Choices:
    changed = {name for name, value in flags.items() if value != base.get(name)}
    displaced = set(BUDGET) if BUDGET & changed else set()
    for name in changed & DEPENDANTS.keys():
        if flags[name] != ({"tokenizer": "bpe", "aids": True} | base).get(name, flags[name]):
            displaced |= DEPENDANTS[name]
    return without(base, displaced) | flags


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
    if own := [part for part in ("network", "optimizer") if part in record]:
        notice(f"{run} had its own {' and '.join(own)}, which --config does not bring along")
    stored = stored_choices(record)
    dropped = FITTED | {"device", "nodes", "wandb", "val_tokens"}
    if "copying" not in record.get("chosen", []):  # it may not fit the changed model
        dropped |= {"copying"}
    if "aids" not in record.get("chosen", []) and flags.keys() & {"echo", "copying"}:
        dropped |= {"aids"}
    if "minutes" in stored:
        dropped |= {"steps"}
    if flags.get("sources", stored["sources"]) != stored["sources"]:
        dropped |= TEXT
    shape = model_config(stored)
    for name in ("kv_heads", "key_dim", "value_dim", "feed_forward"):
        derivable = name != "key_dim" or shape.width == shape.heads * shape.key_dim
        if derivable and model_config(without(stored, {f"model.{name}"})) == shape:
            dropped |= {f"model.{name}"}
    return without(stored, dropped)


def resumed(run: Path, flags: Choices, vocabulary: Path | None) -> Request:
    """The stored plan stands, and a flag that would change what is learned is refused."""
    record = read_record(run)
    stored = stored_choices(record)
    if "corpus" not in record:  # stopped before it had a plan
        return Request(overridden(stored, flags), flags, vocabulary)
    for name, value in without(flags, FREE).items():
        if value != stored.get(name):
            raise HeedError(
                f"cannot resume {run} with {flag(name)} changed from {stored.get(name, 'none')} "
                f"to {value}; drop the flag, or start a new run with another --out"
            )
    fixed = {name: flatten(record["settings"])[name] for name in FIXED}
    if any(flags[name] != stored.get(name) for name in BUDGET & flags.keys()):
        stored = without(stored, BUDGET)
    return Request(stored | flags | fixed, flags, run, record)


def inheriting(request: Request, base: ModelConfig, hardware: Hardware) -> Request:
    """For --init: the shape comes with the weights. What has no weights may still be chosen."""
    shape = {name: value for name, value in flatten({"model": base}).items() if value is not None}
    free = VARIANT_SETTINGS | {"model.context", "model.dropout", "model.attention"}
    for name, value in without(request.choices, free).items():
        if value != shape.get(name, value):
            raise HeedError(f"{flag(name)} {value} does not fit --init, which has {shape[name]}")
    shape["model.context"] = min(base.context, fine_tuning_context(hardware))
    choices = overridden(shape, request.choices) | {"model.vocab": base.vocab}
    return dataclasses.replace(request, choices=choices)


def fit_request(request: Request, hardware: Hardware, most_devices: float) -> Request:
    """Clashing settings, and a model too large, are found here: before any text is read."""
    choices, record = dict(request.choices), request.resumed
    if record:
        moved = hardware.name != record["hardware"] or choices["nodes"] > 1
        choices["devices"] = min(choices["devices"], most_devices)
        choices = without(choices, {"nodes"} | (FITTED if moved else set())) | request.flags
    if choices.get("devices", 1) > most_devices and not launcher():
        raise HeedError(f"--devices must be at most {most_devices} on this {hardware.name}")
    if choices.get("compile") and not hardware.compiler:
        notice("found no compiler for this device, so training runs uncompiled")
        choices["compile"] = False
    check_plan(choices, hardware)
    return dataclasses.replace(request, choices=choices)


def resolve(request: Request, hardware: Hardware, tokens: Tokens) -> Settings:
    # An imported model may have more rows than its tokenizer has tokens.
    settings = plan({"model.vocab": tokens.vocab} | request.choices, hardware, tokens)
    if (wanted := request.choices.get("precision", "auto")) not in ("auto", settings.precision):
        notice(f"this {hardware.name} has no native {wanted}; training in {settings.precision}")
    return settings
