"""What the user asked for: flags over a preset, a file or an earlier run; or a run to resume."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from configs.messages import HeedError
from configs.options import Choices, flag, options
from configs.settings import VARIANT_SETTINGS, ModelConfig, Reading, Settings
from configs.stored import is_run, read_config, read_record, stored_choices
from data.sources import absolute
from data.tokenizer import Tokenizer, check_name, read_tokenizer

BUDGET = {"steps", "minutes"}
DEPENDANTS = {
    "model.attention": {f"model.{name}" for name in VARIANT_SETTINGS},
    "sources": {"subset", "split"},
    "tokenizer": {"vocab"},
}
# These suit one kind of device, and are planned again on another.
FITTED = {"precision", "compile", "micro_batch", "devices"}
# A resumed run may change these. Changed text is caught by its digest.
TEXT = {"sources", "val", *options(Reading)}
FREE = BUDGET | FITTED | TEXT | {"device", "nodes", "wandb", "save_every", "eval_every", "data_dir"}


@dataclass
class Request:
    choices: Choices
    tokenizer: Tokenizer | None = None  # inherited from another run
    record: dict[str, Any] | None = None  # the config.yaml of the run being resumed


def read_request(flags: Choices, config: str | None) -> Request:
    if flags.keys() >= BUDGET:
        raise HeedError("give --steps or --minutes, not both")
    base: Choices = {}
    tokenizer = None
    if config and is_run(Path(config)):
        if "corpus" not in (record := read_record(Path(config))):
            raise HeedError(f"--config {config} has no plan to reuse: it never started to train")
        base = reusable(stored_choices(record["settings"]))
        if all(
            flags.get(name, base.get(name)) == base.get(name) for name in ("tokenizer", "vocab")
        ):
            tokenizer = read_tokenizer(Path(config) / "vocabulary.json")
        if with_absolute_paths(flags).get("sources", base["sources"]) != base["sources"]:
            base = {name: value for name, value in base.items() if name not in TEXT}
    elif config:
        base = read_config(config)
    flags, base = with_absolute_paths(flags), with_absolute_paths(base)
    # A flag also displaces the settings that went with the value it replaces.
    displaced = set(BUDGET) if BUDGET & flags.keys() else set()
    for name, dependants in DEPENDANTS.items():
        if name in flags and flags[name] != ({"tokenizer": "bpe"} | base).get(name, flags[name]):
            displaced |= dependants
    choices = {name: value for name, value in base.items() if name not in displaced} | flags
    check_name(choices.get("tokenizer", "bpe"))
    if "vocab" in choices and choices.get("tokenizer", "bpe") != "bpe":
        raise HeedError("--vocab applies only to --tokenizer bpe")
    if "init" in choices and flags.keys() & {"tokenizer", "vocab"}:
        raise HeedError("--init brings its own tokenizer; drop --tokenizer and --vocab")
    if choices.get("nodes", 1) > 1 and not {"WORLD_SIZE", "SLURM_NTASKS"} & os.environ.keys():
        raise HeedError("--nodes needs a launcher: start this command under torchrun or srun")
    return Request(choices | launcher_layout(), tokenizer)


def with_absolute_paths(choices: Choices) -> Choices:
    paths = {
        name: absolute(choices[name]) for name in ("val", "init", "data_dir") if name in choices
    }
    if "sources" in choices:
        return choices | paths | {"sources": tuple(map(absolute, choices["sources"]))}
    return choices | paths


def launcher_layout() -> Choices:
    """torchrun or srun has already decided how many processes there are."""
    if "LOCAL_WORLD_SIZE" in os.environ:
        devices = int(os.environ["LOCAL_WORLD_SIZE"])
        return {"devices": devices, "nodes": int(os.environ["WORLD_SIZE"]) // devices}
    if (tasks := int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        nodes = int(os.environ["SLURM_STEP_NUM_NODES"])
        return {"devices": tasks // nodes, "nodes": nodes}
    return {}


def reusable(stored: Choices) -> Choices:
    """A run's plan, less what belongs to its machine, and sizes that merely follow from others."""
    dropped = (
        FITTED
        | {"device", "nodes", "wandb", "val_tokens"}
        | ({"steps"} if "minutes" in stored else set())
    )
    shape = Settings.of(stored).model
    for name in ("kv_heads", "key_dim", "value_dim", "feed_forward"):
        derivable = name != "key_dim" or shape.width == shape.heads * shape.key_dim
        unset: Choices = {name: 0}
        if derivable and dataclasses.replace(shape, **unset) == shape:
            dropped.add(f"model.{name}")
    return {name: value for name, value in stored.items() if name not in dropped}


def resumed(request: Request, run: Path) -> Request:
    """The stored plan stands, and a flag that would change what is learned is refused."""
    record = read_record(run)
    stored = stored_choices(record["settings"])
    if "corpus" not in record:  # stopped before it had a plan
        replaced = BUDGET if BUDGET & request.choices.keys() else set()
        kept = {name: value for name, value in stored.items() if name not in replaced}
        return Request(kept | request.choices, request.tokenizer)
    for name, value in request.choices.items():
        if name not in FREE and value != stored.get(name):
            raise HeedError(
                f"cannot resume {run} with {flag(name)} {value}: it was trained with "
                f"{stored.get(name, 'none')}; drop the flag, or start a new run with another --out"
            )
    return Request(request.choices, read_tokenizer(run / "vocabulary.json"), record)


def continued(request: Request, hardware: str, most_devices: float) -> Choices:
    """The choices of a resumed run, on this hardware."""
    assert request.record
    stored, given = stored_choices(request.record["settings"]), request.choices
    dropped = {"nodes", "device"}
    stored["devices"] = min(stored["devices"], most_devices)
    if hardware != request.record.get("hardware") or stored["nodes"] > 1:
        dropped |= FITTED
    if any(given[name] != stored.get(name) for name in BUDGET & given.keys()):
        dropped |= BUDGET
    vocab = {"model.vocab": request.record["settings"]["model"]["vocab"]}
    return {name: value for name, value in stored.items() if name not in dropped} | given | vocab


def inherited(choices: Choices, base: ModelConfig, context: int) -> Choices:
    """For --init: the shape comes with the weights. What has no weights may still be chosen."""
    shape = stored_choices({"model": dataclasses.asdict(base)})
    free = {f"model.{name}" for name in ("context", "dropout", "attention", *VARIANT_SETTINGS)}
    for name, value in choices.items():
        if name in shape.keys() - free and value != shape[name]:
            raise HeedError(f"{flag(name)} {value} does not fit --init, which has {shape[name]}")
    if choices.get("model.attention", base.attention) != base.attention:
        shape = {k: v for k, v in shape.items() if k.removeprefix("model.") not in VARIANT_SETTINGS}
    return (
        shape | {"model.context": min(base.context, context), "model.vocab": base.vocab} | choices
    )
