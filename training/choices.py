"""What the user wants: flags, over a preset, a file or a run. The plan fills in the rest."""

import os
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

from checkpoints.record import Record, as_record, read_yaml
from checkpoints.run import Run
from common import launcher
from common.devices import describe, pick_device
from common.files import absolute, damage_named, is_run
from common.messages import HeedError, notice
from common.options import Choices, checked, without
from configs.commands import Command
from configs.settings import PRESETS, Settings
from data.tokenizer import Tokenizer

BUDGET = {"steps", "minutes"}
VOCABULARY = {"tokenizer", "vocab"}
VARIANT = {"model.window", "model.global_tokens", "model.stride"}
MACHINE = {"device", "devices", "nodes", "precision", "compile", "micro_batch"}
# What the plan gave a run, and the run then keeps. Regularisation follows from these.
SHAPING = {"steps", "batch", "lr", "copying", "model.tied"}
SHAPING |= {"model.layers", "model.width", "model.heads", "model.context", "model.qk_norm"}
# A flag that changes one of these also drops what was chosen for its old value.
REPLACES = {
    "steps": {"minutes"},
    "minutes": {"steps"},
    "sources": {"subset", "split"},
    "tokenizer": {"vocab"},
    "aids": {"copying", "echo"},
    "echo": {"copying"},
    "model.attention": VARIANT,
}


@dataclass(frozen=True)
class Wanted:
    chosen: Choices  # by the user
    inherited: Choices = field(default_factory=dict)  # from an earlier plan
    shape: Choices = field(default_factory=dict)  # of the first weights, if they exist already
    config: str | None = None  # the run that --config names
    tokenizer: Tokenizer | None = None  # that run's

    @property
    def values(self) -> Choices:
        return self.inherited | self.chosen


def wanted_by(command: Command) -> Wanted:
    flags = with_absolute_paths(command.flags)
    if flags.keys() >= BUDGET:
        raise HeedError("give --steps or --minutes, not both")
    launched = launcher()
    if launched.name:  # it has already decided how many processes there are
        flags |= {"devices": launched.devices, "nodes": launched.nodes}
    config = os.path.expanduser(command.config or "")
    if config and is_run(Path(config)):
        wanted = like_run(Run(Path(config)), flags)
    else:
        wanted = Wanted(overridden(read_config(config) if config else {}, flags))
    chosen = wanted.chosen
    if "vocab" in chosen and chosen.get("tokenizer", "bpe") != "bpe":
        raise HeedError("--vocab applies only to --tokenizer bpe")
    if "init" in chosen and command.flags.keys() & VOCABULARY:
        raise HeedError("--init brings its own tokenizer; drop --tokenizer and --vocab")
    if chosen.get("nodes", 1) > 1 and not launched.name:
        raise HeedError("--nodes needs a launcher: start this command under torchrun or srun")
    return wanted


def read_config(name: str) -> Choices:
    """A YAML file, or a preset by name."""
    path = Path(name) if Path(name).is_file() else PRESETS / f"{name}.yaml"
    if not path.is_file():
        presets = ", ".join(sorted(preset.stem for preset in PRESETS.glob("*.yaml")))
        raise HeedError(f"--config {name} is no file, run or preset; the presets are {presets}")
    content = read_yaml(path)
    with damage_named(path):
        if "heed_format" in content:  # a run's config.yaml, maybe edited: all of it counts
            content = without(as_record(content).values, {"model.vocab"})
        return with_absolute_paths(checked(Settings, content))


def like_run(run: Run, flags: Choices) -> Wanted:
    """Its owner's choice to log to W&B is not passed on."""
    record = run.record
    if record.network or record.optimizer:
        notice(f"--config does not bring along the network= or optimizer= of {run.folder}")
    unwanted = {"wandb", "steps"} if "minutes" in record.chosen else {"wandb"}
    chosen = [name for name in record.chosen if name not in unwanted]
    wanted = reused(replace(record, chosen=chosen), flags)
    tokenizer = None if changed(record.values, flags) & VOCABULARY else run.tokenizer()
    return replace(wanted, config=os.path.abspath(run.folder), tokenizer=tokenizer)


def reused(record: Record, flags: Choices) -> Wanted:
    """Keep what was chosen or has shaped the weights. The rest will be planned again."""
    stored = record.values
    chosen = {name: stored[name] for name in record.chosen}
    chosen = without(chosen, {"nodes"} if on_its_machine(record, flags) else MACHINE)
    chosen = overridden(chosen, flags)
    inherited = {name: stored[name] for name in SHAPING}
    changes = changed(stored, flags)
    if changes & {"aids", "echo", "copying"}:
        inherited = without(inherited, {"copying", "model.tied"})
    if changes & {"model.width", "init"}:  # the planned weight decay goes with the planned rate
        del inherited["lr"]
    if "minutes" in chosen:
        del inherited["steps"]
    return Wanted(chosen, inherited)


def on_its_machine(record: Record, flags: Choices) -> bool:
    stored = record.values["device"]
    name = flags.get("device") or stored
    with suppress(HeedError):  # there is no such device here
        return name == stored == "cpu" or describe(pick_device(name)).name == record.hardware
    return False


def changed(base: Choices, flags: Choices) -> set[str]:
    return {name for name, value in flags.items() if value != base.get(name)}


def overridden(base: Choices, flags: Choices) -> Choices:
    for name in changed(base, flags):
        if flags[name] is not True:  # to turn a switch on takes nothing away
            base = without(base, REPLACES.get(name, set()))
    return base | flags


def with_absolute_paths(choices: Choices) -> Choices:
    single = {name: absolute(choices[name]) for name in choices.keys() & {"init", "data_dir"}}
    lists = choices.keys() & {"sources", "val"}
    return choices | single | {name: tuple(map(absolute, choices[name])) for name in lists}
