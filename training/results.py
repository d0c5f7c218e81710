"""What a run says before it starts, what it tells W&B, and the files that it ends with."""

import dataclasses
import json
import os
import secrets
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lightning.pytorch.loggers import WandbLogger

from checkpoints.run import Run, read_metadata, skeleton
from common.files import replacing, write
from common.machine import Hardware, is_leader
from common.messages import HeedError, command_line, first_line, notice, printable
from configs.plan import DEFAULT_MINUTES, expected_seconds, flops_per_token
from configs.resolve import BUDGET, Request
from configs.settings import Settings
from configs.stored import is_run, read_record
from data.corpus import Corpus
from model.gpt import GPT
from training.aids import INDUCTION, Aids
from training.schedule import Schedule
from training.trainer import Parts


def announce(
    run: Run,
    schedule: Schedule,
    corpus: Corpus,
    hardware: Hardware,
    parts: Parts,
    request: Request,
    resume: bool,
) -> None:
    """Store the plan, and print it."""
    settings, model = schedule.settings, schedule.settings.model
    network = skeleton(model, parts.network)
    parameters = sum(weight.numel() for weight in network.parameters())
    entries: dict[str, Any] = {"hardware": hardware.name, "parameters": parameters} | parts.record()
    entries["pinned"] = [list(head) for head in given_heads(network, settings, request)]
    if request.flags.get("copying") and list(INDUCTION) not in entries["pinned"]:
        raise HeedError(
            "--copying needs the aids and a new model of two layers or more, with RoPE, a softmax, "
            "and neither QK-norm nor tied or grouped heads; --echo works on others"
        )
    entries["held_out_tokens"] = len(corpus.val) - 1
    entries["chosen"] = sorted({*request.flags, *(request.resumed or {}).get("chosen", [])})
    run.begin(settings, corpus, schedule.step, **entries)

    if settings.val_tokens < len(corpus.val) - 1:
        notice(f"validation scores the first {settings.val_tokens:,} held-out tokens only")
    budget = f"{settings.minutes:g} minutes" if settings.minutes else f"{settings.steps:,} steps"
    rates = f"lr {settings.lr:.2g}, weight decay {settings.weight_decay:.2g}"
    form = f"{settings.precision}, compiled" if settings.compile else settings.precision
    devices = f"{settings.ranks} x {hardware.name}" if settings.ranks > 1 else hardware.name
    seconds = expected_seconds(settings, hardware)
    capped = not BUDGET & request.choices.keys() and seconds > 45 * DEFAULT_MINUTES[hardware.kind]
    more = "; --minutes asks for more" if capped else ""
    rates = "your optimizer" if parts.optimizer else rates
    notice(
        f"text:  {corpus.size:,} bytes; {len(corpus.train):,} tokens to train on and "
        f"{len(corpus.val) - 1:,} held out; vocabulary {model.vocab:,}\n"
        f"model: {model.layers} layers x {model.width}, {model.heads} heads, {model.attention} "
        f"attention, context {model.context:,}; {parameters:,} parameters\n"
        f"plan:  {budget}, batch {settings.batch}, {rates}; {form} on {devices}\n"
        f"time:  about {duration(seconds * (1 - schedule.progress))}{more}"
    )
    if resume:
        rate = f"learning rate {settings.lr * schedule.rate():.2g}"
        notice(f"resuming at step {schedule.step}, {'the end' if schedule.done else rate}")


def given_heads(network: GPT, settings: Settings, request: Request) -> list[tuple[int, int]]:
    """A head that was given stays so in a fine-tune."""
    if request.resumed:
        return request.resumed.get("pinned", [])
    if settings.init and is_run(Path(settings.init)):
        return Run(Path(settings.init)).pinned_heads()
    return Aids(network, settings).given_heads()


def duration(seconds: float) -> str:
    units = {"days": 86_400, "hours": 3600, "minutes": 60, "seconds": 1}
    unit = next((name for name, size in units.items() if seconds >= 1.5 * size), "seconds")
    return f"{seconds / units[unit]:,.0f} {unit}"


def check_login() -> None:
    """Before any work, and without wandb's prompt, which waits for ever."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
        return
    if not wandb.login(prompt=False, verify=False):
        raise HeedError("--wandb needs a login: run `wandb login`, or set WANDB_MODE=offline")


@contextmanager
def tracking(run: Run, settings: Settings) -> Iterator[WandbLogger | None]:
    """With --wandb, a logger whose run ends as failed if training does."""
    if not (settings.wandb and is_leader()):
        yield None
        return
    import wandb

    identity = run.folder / "wandb-id.txt"  # kept, so that a resumed run goes on in the same charts
    if not identity.exists():
        write(identity, secrets.token_hex(6).encode())
    project = os.environ.get("WANDB_PROJECT", "heed")
    logger = WandbLogger(
        run.folder.name, run.folder, id=identity.read_text("utf-8"), project=project
    )
    try:
        logger.experiment.config.update(dataclasses.asdict(settings), allow_val_change=True)
    except wandb.Error as error:
        raise HeedError(f"cannot reach W&B ({first_line(error)}); try WANDB_MODE=offline") from None
    exit_code = 1
    try:
        yield logger
        exit_code = 0
    finally:
        logger.experiment.finish(exit_code=exit_code)


def conclude(run: Run, hardware: Hardware, sample: str, wandb: WandbLogger | None) -> None:
    settings, metrics, best = run.settings(), run.metrics(), read_metadata(run.find("best"))
    speed = statistics.median(line["tokens_per_second"] for line in metrics if "loss" in line)
    steps = metrics[-1]["step"]
    summary = {
        "parameters": read_record(run.folder)["parameters"],
        "devices": settings.ranks,
        "device": hardware.name,
        "steps": steps,
        "tokens": steps * settings.batch * settings.model.context,
        "seconds": metrics[-1]["seconds"],
        "tokens_per_second": round(speed),
        "bits_per_byte": best["bits_per_byte"],
        "best_step": best["step"],
    }
    if hardware.kind == "cuda" and hardware.peak:
        summary["mfu"] = speed * flops_per_token(settings.model) / (hardware.peak * settings.ranks)
    write(run.folder / "sample.txt", sample.encode())
    plot_loss(metrics, run.folder / "loss.png")
    write(run.folder / "summary.json", json.dumps(summary, indent=1).encode())
    if wandb:
        wandb.log_text("sample", ["text"], [[sample]], step=steps)


def plot_loss(metrics: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4.5))
    axes = figure.subplots()
    for key, name, style in (("loss", "training", "-"), ("val_loss", "held out", "o-")):
        curve = {line["step"]: line[key] for line in metrics if key in line}
        axes.plot(list(curve), list(curve.values()), style, label=name)
    axes.set(xlabel="step", ylabel="loss, nats per token")
    axes.legend(loc="upper right")
    with replacing(path) as file:
        figure.savefig(file, format="png")


def show_results(folder: Path) -> None:
    summary = json.loads((folder / "summary.json").read_bytes())
    mfu = f", {summary['mfu']:.0%} MFU" if "mfu" in summary else ""
    print(f"\n{printable((folder / 'sample.txt').read_bytes().decode())}\n")
    print(
        f"{summary['bits_per_byte']:.3f} bits per byte at step {summary['best_step']:,}; "
        f"{summary['tokens_per_second']:,} tokens/s{mfu}"
    )
    print(f"next: {command_line('sample', folder, 'your prompt')}")
