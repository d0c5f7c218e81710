"""Three ways to begin: a new run, a fine-tune and a resume. Each makes a `Start`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

from checkpoints.load import open_model, open_run, weights
from checkpoints.record import Record, as_record, read_record, read_yaml, write_record
from checkpoints.run import Run, State, claim, digest
from common import is_leader, launcher
from common.devices import H100, Hardware, check_cards, describe, pick_device
from common.files import absolute, damage_named, is_run
from common.messages import HeedError, notice
from common.options import Choices, checked, fields, flag, flatten, without
from configs import BOOKKEEPING, PRESETS, Reading, Settings, TextOptions
from configs.commands import Command
from configs.plan import Text, plan, vocabulary
from data.batches import repetition
from data.corpus import Corpus, files_digest, kept, prepare
from data.tokenizer import Tokenizer
from model.config import ModelConfig
from training.job import Job, Start, fingerprint, fixed_model, own_parts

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
WORTH_AN_APPLE_GPU = 256  # width
WEIGHTLESS = VARIANT | {"model.context", "model.dropout", "model.attention"}
TEXT = {"sources", "val", *fields(Reading)} - {"lines"}  # a digest tells if it is the same text
FREE_ON_RESUME = MACHINE | TEXT | BUDGET | BOOKKEEPING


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


@contextmanager
def beginning(command: Command) -> Iterator[Job]:
    """The job that a command asks for, in a run folder that no other command can take."""
    if command.resume:
        command = completed(command)
    wanted = wanted_by(command)  # the flags, over --config
    with claim(command.out, command.resume, *wanted.chosen.get("sources", ())) as folder:
        run = Run(folder, command.network)
        if command.resume and is_run(folder) and read_record(folder).planned:
            start = resume(command, wanted.values, run)
        else:
            if is_leader():  # from now on, --resume needs no flags
                write_record(folder, Record(wanted.chosen, wanted.config))
            start = begin(command, wanted)
        yield Job(start, run, command)


def begin(command: Command, wanted: Wanted) -> Start:
    return fine_tune(command, wanted) if "init" in wanted.chosen else new_run(command, wanted)


def new_run(command: Command, wanted: Wanted) -> Start:
    device, hardware = choose_device(command, wanted)
    tokenizer = wanted.tokenizer or partial(vocabulary, wanted.values, hardware)
    corpus, origin = prepare(text_options(wanted), tokenizer)
    record = with_plan(Record(**origin._asdict()), wanted, hardware, corpus)
    return Start(record, corpus, device, hardware, State())


def fine_tune(command: Command, wanted: Wanted) -> Start:
    """The shape and the tokenizer come with the weights. What has no weights may be chosen."""
    base = open_model(wanted.chosen["init"], network=command.network)
    parent = base.run.record if base.run else Record()
    shape = shape_of(base.model.config)
    values = wanted.values
    differing = changed(shape, values) & shape.keys()
    for name in sorted(differing - WEIGHTLESS):
        raise HeedError(f"{flag(name)} {values[name]} does not fit --init, which has {shape[name]}")
    if "model.attention" in differing:
        shape = without(shape, VARIANT)
    wanted = replace(wanted, chosen={"lines": base.lines} | wanted.chosen, shape=shape)
    device, hardware = choose_device(command, wanted)

    options = text_options(wanted)
    earlier = [parent.tokens, *parent.earlier] if base.run else []
    parents_dir = parent.values.get("data_dir")
    seen = [kept(options.data_dir, name) or kept(parents_dir, name) for name in earlier]
    corpus, origin = prepare(options, base.tokenizer, seen)
    record = Record(
        **origin._asdict(),
        base=digest(base.model.embedding.weight.detach().numpy()),
        context=base.model.config.context,
        earlier=earlier,
        note=parent.note,
    )
    record = with_plan(record, wanted, hardware, corpus)
    return Start(record, corpus, device, hardware, State(model=weights(base.model)))


def resume(command: Command, flags: Choices, run: Run) -> Start:
    """The same network goes on with the same text. The budget and the machine may change."""
    before = run.record
    changes = changed(before.values, flags)
    for name in sorted(changes - FREE_ON_RESUME):
        raise HeedError(
            f"cannot resume {run.folder} with {flag(name)} changed from {before.values.get(name)} "
            f"to {flags[name]}; drop the flag, or start a new run with another --out"
        )
    for part, name in own_parts(command).items():
        if (own := getattr(before, part)) != name:
            raise HeedError(f"cannot resume: this run's {part} is {own}; pass the same {part}=")

    state = run.load_state()
    if state.step and run.checkpoints() and not same_network(run):
        raise HeedError(
            f"cannot resume {run.folder}: the network's code has changed since it was saved; "
            f"to train its weights in the new network, start a new run with --init {run.folder}"
        )
    if not state.step and (init := before.values.get("init")):
        state = State(model=weights(open_model(init, network=run.network).model))
    spent = {"steps": state.step - 1, "minutes": state.seconds / 60}
    for name in changes & BUDGET:
        if flags[name] <= spent[name]:
            raise HeedError(
                f"this run is at step {state.step} after {spent['minutes']:.1f} minutes, "
                f"and --{name} counts all of it; give more to extend it"
            )

    wanted = replace(reused(before, flags), shape=shape_of(run.settings().model))
    device, hardware = choose_device(command, wanted)
    corpus, record = same_text(run, text_options(wanted), renamed=bool(changes & TEXT))
    record = with_plan(record, wanted, hardware, corpus)
    for name in sorted(changed(before.values, record.values) - changes):
        notice(f"planned again: {flag(name)} {record.values[name]}, from {before.values[name]}")
    if state.weight_decay and not before.optimizer:
        for group in state.optimizer["param_groups"]:
            group["weight_decay"] *= record.settings.weight_decay / state.weight_decay
    return Start(record, corpus, device, hardware, state)


def same_network(run: Run) -> bool:
    """The saved logits may differ for another reason: a callback that set the network's state."""
    if open_run(run, "last").unchanged:
        return True
    return run.record.computes(fingerprint(fixed_model(run.settings(), run.network)))


def same_text(run: Run, options: TextOptions, renamed: bool) -> tuple[Corpus, Record]:
    """A run's own tokens; or, if those are gone or the text has a new name, new ones."""
    record = run.record
    corpus = kept(options.data_dir, record.tokens, options.lines)
    if corpus and (record.needs_its_tokens or not renamed):
        if renamed or files_have_changed(record, options):
            notice("going on with the old text, whatever the files hold now; --init takes new text")
        return corpus, record
    seen = (kept(options.data_dir, name) for name in record.earlier)
    # Tokens that are gone do not matter here, if the same text is held out without them.
    corpus, origin = prepare(options, run.tokenizer(), [*filter(None, seen)])
    if origin.corpus != record.corpus and not record.needs_its_tokens:
        raise HeedError(
            "cannot resume: this is not the corpus that the run was trained on; "
            "to go on with new text, start a run with --init"
        )
    if (origin.corpus, origin.held_out) == (record.corpus, record.held_out):
        return corpus, replace(record, files=origin.files, needs_its_tokens=False)
    notice("the run's tokens are gone, and it may have trained on what is held out now")
    origin = origin._replace(unseen=False)
    earlier = [*record.earlier, record.tokens]  # a fine-tune must know of that split too
    return corpus, replace(record, **origin._asdict(), earlier=earlier, needs_its_tokens=False)


def files_have_changed(record: Record, options: TextOptions) -> bool:
    try:
        return record.files not in ("", files_digest(options))
    except (HeedError, OSError):  # they have been moved away, which a resume does not mind
        return False


def completed(command: Command) -> Command:
    """With --resume: a run that was stopped before it had a plan holds its first command."""
    if not command.out:
        raise HeedError("--resume needs --out, the run to go on with")
    if is_run(command.out):
        first = read_record(command.out)
        if first.planned:
            return command
        flags = overridden(first.values, command.flags)
        return replace(command, flags=flags, config=command.config or first.config)
    if "sources" not in command.flags and not command.config:
        raise HeedError(f"no run to resume in {command.out}; add --resume to the first command")
    return command


def choose_device(command: Command, wanted: Wanted) -> tuple[torch.device, Hardware]:
    """Also refuses what a plan can, before any text is read."""
    name = wanted.values.get("device", "auto")
    if command.prepare_only and name == "cuda":  # for a GPU that has yet to be rented
        return torch.device("cpu"), H100
    device = pick_device(name)
    check_cards(device, wanted.values.get("devices", 1))
    plan(wanted.values, describe(device), Text(), wanted.shape)
    if device.type == "mps":
        largest = plan(wanted.values, describe(device), Text(2**40), wanted.shape)
        device = pick_device(name, small=largest.model.width < WORTH_AN_APPLE_GPU)
    return device, describe(device)


def with_plan(record: Record, wanted: Wanted, hardware: Hardware, corpus: Corpus) -> Record:
    text = Text(
        bytes=corpus.size,
        vocab=corpus.tokenizer.size,
        tokens=len(corpus.train),
        held_out=len(corpus.val),
        repetition=repetition(corpus.train),
        item=corpus.item_tokens,
    )
    settings = plan(wanted.values, hardware, text, wanted.shape)
    precision = wanted.values.get("precision", "auto")
    if precision not in ("auto", settings.precision):
        notice(f"this {hardware.name} has no native {precision}; training in {settings.precision}")
    if wanted.values.get("compile") and not settings.compile:
        notice("found no compiler for this device, so training runs uncompiled")
    return replace(
        record,
        values=flatten(asdict(settings)),
        chosen=sorted(wanted.chosen),
        hardware=hardware.name,
        tokens=corpus.folder.name,
        held_out_tokens=len(corpus.val) - 1,
        step_tokens=settings.batch * min(text.item, settings.model.context),
    )


def shape_of(config: ModelConfig) -> Choices:
    return flatten({"model": asdict(config)})


def text_options(wanted: Wanted) -> TextOptions:
    values = wanted.values
    return TextOptions(**{name: values[name] for name in values.keys() & fields(TextOptions)})


def prepare_only(command: Command) -> Path:
    start = begin(command, wanted_by(command))
    corpus = start.corpus
    settings = start.record.settings
    notice(f"prepared {len(corpus.train):,} tokens, and {len(corpus.val) - 1:,} held out")
    if settings.tokenizer == "bpe" and not settings.vocab and not settings.init:
        vocab = 2 ** (settings.model.vocab - 1).bit_length()
        notice(f"to reuse these tokens on any device and budget, train with --vocab {vocab}")
    print(corpus.folder)
    return corpus.folder


# What the user wants: flags, over a preset, a file or a run.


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
