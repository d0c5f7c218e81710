"""What a run reports: its plan, its closing files and lines, and all of it to W&B if asked."""

import json
import os
import secrets
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from pathlib import Path

from lightning.pytorch.loggers import WandbLogger

from checkpoints.load import open_model
from checkpoints.run import read_metadata
from common import is_leader
from common.files import replacing, write
from common.messages import HeedError, command_line, first_line, notice, printable
from configs import Loading
from configs.plan import flops_per_token, run_seconds
from sample import Sampler
from training.job import Job

SAMPLE_TOKENS = 80
SAMPLE_ITEMS = 10  # with --lines
SAMPLE_PENALTY = 1.15  # a small model that can copy tends to loop


def announce(job: Job) -> None:
    record = job.record
    settings = job.settings
    schedule = job.schedule
    model = settings.model
    corpus = job.corpus
    if settings.val_tokens < record.held_out_tokens:
        notice(f"validation scores the first {settings.val_tokens:,} held-out tokens only")
    budget = f"{settings.minutes:g} min" if settings.minutes else f"{settings.steps:,} steps"
    seconds = run_seconds(settings, record.step_tokens, job.hardware)
    left = timedelta(seconds=round(seconds * (1 - schedule.progress)))
    rates = f"lr {settings.lr:.2g}, weight decay {settings.weight_decay:.2g}"
    if record.optimizer:
        rates = "your optimizer"
    notice(
        f"text:  {corpus.size:,} bytes; {len(corpus.train):,} tokens to train on and "
        f"{record.held_out_tokens:,} to score; vocabulary {model.vocab:,}\n"
        f"model: {model.layers} layers x {model.width}, {model.heads} heads, {model.attention} "
        f"attention, context {model.context:,}; {record.parameters:,} parameters\n"
        f"plan:  {budget}, batch {settings.batch}, {rates}, "
        f"dropout {model.dropout:g}, BPE dropout {settings.bpe_dropout:g}\n"
        f"aids:  {'; '.join(record.aids) or 'none'}\n"
        f"time:  about {left}, in {settings.precision}"
        f"{', compiled' if settings.compile else ''}, on {settings.ranks} x {record.hardware}"
    )
    if schedule.step:
        rate = "the end" if schedule.done else f"learning rate {settings.lr * schedule.rate():.2g}"
        notice(f"resuming at step {schedule.step}, {rate}")


def conclude(job: Job, wandb: list) -> None:
    run = job.run
    settings = job.settings
    steps = job.schedule.step
    if settings.minutes and steps >= settings.steps:
        notice("ended early: more epochs of this text would only overfit; --steps goes further")
    metrics = run.metrics()
    best = read_metadata(run.find("best"))
    speed = statistics.median(line["tokens_per_second"] for line in metrics if "loss" in line)
    summary = {
        "parameters": job.record.parameters,
        "devices": settings.ranks,
        "device": job.record.hardware,
        "steps": steps,
        "tokens": round(steps * job.record.step_tokens),
        "seconds": metrics[-1]["seconds"],
        "tokens_per_second": round(speed),
        "bits_per_byte": best["bits_per_byte"],
        "scored_on": job.record.scored_on,
        "best_step": best["step"],
    }
    if job.device.type == "cuda":
        peak = job.hardware.flops * settings.ranks
        summary["mfu"] = speed * flops_per_token(settings.model) / peak
    lm = Sampler(open_model(str(run.folder), network=run.network), Loading(device=str(job.device)))
    options: dict = {"ignore_end": True, "repetition_penalty": SAMPLE_PENALTY}
    if settings.lines:
        options = {"samples": SAMPLE_ITEMS}
    sample = "\n".join(lm.generate([""], tokens=SAMPLE_TOKENS, seed=settings.seed, **options))
    write(run.folder / "sample.txt", sample.encode())
    plot_loss(metrics, summary["scored_on"], run.folder / "loss.png")
    write(run.folder / "summary.json", json.dumps(summary, indent=1).encode())
    for logger in wandb:
        logger.log_text("sample", ["text"], [[sample]], step=steps)
    if not best["step"]:
        notice("no step beat the start, so `best` is the base model; try a lower --lr")


def plot_loss(metrics: list[dict], scored: str, path: Path) -> None:
    from matplotlib.figure import Figure  # slow to import

    figure = Figure()
    axes = figure.subplots()
    for key, name, style in (("loss", "batches", "-"), ("val_loss", scored, "o-")):
        curve = {line["step"]: line[key] for line in metrics if key in line}
        axes.plot(list(curve), list(curve.values()), style, label=name)
    axes.set(xlabel="step", ylabel="loss, nats per token")
    axes.legend(loc="upper right")
    with replacing(path) as file:
        figure.savefig(file, format="png")


def show_results(folder: Path) -> None:
    summary = json.loads((folder / "summary.json").read_bytes())
    print(
        f"\n{printable((folder / 'sample.txt').read_bytes().decode())}\n\n"
        f"{summary['bits_per_byte']:.3f} bits per byte on {summary['scored_on']}, at step "
        f"{summary['best_step']:,}; {summary['tokens_per_second']:,} tokens/s\n"
        f"next: {command_line('sample', folder, 'your prompt')}"
    )


@contextmanager
def tracking(job: Job) -> Iterator[list[WandbLogger]]:
    """With --wandb, one logger, whose run ends as failed if training does."""
    if not (job.settings.wandb and is_leader()):
        yield []
        return
    folder = job.run.folder
    path = folder / "wandb-id.txt"  # kept, so that a resumed run goes on in the same charts
    identity = path.read_text("utf-8") if path.exists() else secrets.token_hex(6)
    project = os.environ.get("WANDB_PROJECT", "heed")
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    try:
        import wandb  # never without the flag

        offline = wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
        if not offline and not wandb.login(prompt=False, verify=False):  # a prompt waits for ever
            raise HeedError("it needs a login: run `wandb login`, or set WANDB_MODE=offline")
        logger = WandbLogger(folder.name, folder, id=identity, project=project)
        logger.experiment.config.update(asdict(job.settings), allow_val_change=True)
    except Exception as error:  # it passes on the errors of many libraries
        reason = first_line(error)
        raise HeedError(f"cannot use W&B ({reason}); check WANDB_*, or drop --wandb") from None
    with logger.experiment:
        write(path, identity.encode())
        yield [logger]
