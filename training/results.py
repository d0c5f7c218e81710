"""What a run says before it starts, and the files that it ends with."""

import json
import statistics
from datetime import timedelta
from pathlib import Path

from checkpoints.load import open_model
from checkpoints.run import read_metadata
from common.devices import describe
from common.files import replacing, write
from common.machine import Hardware
from common.messages import command_line, notice, printable
from configs.cost import flops_per_token, step_seconds
from configs.plan import START_SECONDS
from configs.settings import Loading
from configs.stored import scored_on
from sample import Sampler
from training.job import Job

SAMPLE_TOKENS = 80
SAMPLE_ITEMS = 10  # with --lines
SAMPLE_PENALTY = 1.15  # a small model that can copy tends to loop


def announce(job: Job, hardware: Hardware, resumed: bool) -> None:
    settings = job.settings
    model = settings.model
    corpus = job.corpus
    if settings.val_tokens < len(corpus.val) - 1:
        notice(f"validation scores the first {settings.val_tokens:,} held-out tokens only")
    budget = f"{settings.steps:,} steps"
    step = step_seconds(model, job.record["step_tokens"] / settings.ranks, hardware)
    seconds = START_SECONDS + settings.steps * step
    if settings.minutes:
        budget = f"{settings.minutes:g} min"
        seconds = min(seconds, 60 * settings.minutes)
    left = timedelta(seconds=round(seconds * (1 - job.schedule.progress)))
    rates = f"lr {settings.lr:.2g}, weight decay {settings.weight_decay:.2g}"
    notice(
        f"text:  {corpus.size:,} bytes; {len(corpus.train):,} tokens to train on and "
        f"{len(corpus.val) - 1:,} to score; vocabulary {model.vocab:,}\n"
        f"model: {model.layers} layers x {model.width}, {model.heads} heads, {model.attention} "
        f"attention, context {model.context:,}; {job.record['parameters']:,} parameters\n"
        f"plan:  {budget}, batch {settings.batch}, {'your optimizer' if job.optimizer else rates}, "
        f"dropout {model.dropout:g}, BPE dropout {settings.bpe_dropout:g}\n"
        f"aids:  {'; '.join(job.record['aids']) or 'none'}\n"
        f"time:  about {left}, in {settings.precision}"
        f"{', compiled' if settings.compile else ''}, on {settings.ranks} x {hardware.name}"
    )
    if resumed:
        rate = f"learning rate {settings.lr * job.schedule.rate():.2g}"
        notice(f"resuming at step {job.schedule.step}, {'the end' if job.schedule.done else rate}")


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
        "parameters": job.record["parameters"],
        "devices": settings.ranks,
        "device": job.record["hardware"],
        "steps": steps,
        "tokens": round(steps * job.record["step_tokens"]),
        "seconds": metrics[-1]["seconds"],
        "tokens_per_second": round(speed),
        "bits_per_byte": best["bits_per_byte"],
        "scored_on": scored_on(job.record),
        "best_step": best["step"],
    }
    if job.device.type == "cuda":
        peak = describe(job.device).flops * settings.ranks
        summary["mfu"] = speed * flops_per_token(settings.model) / peak
    lm = Sampler(open_model(str(run.folder), network=run.network), Loading(device=str(job.device)))
    if settings.lines:
        sample = "\n".join(
            lm.generate(samples=SAMPLE_ITEMS, tokens=SAMPLE_TOKENS, seed=settings.seed)
        )
    else:
        options: dict = {"ignore_end": True, "repetition_penalty": SAMPLE_PENALTY}
        sample = lm.generate(tokens=SAMPLE_TOKENS, seed=settings.seed, **options)
    write(run.folder / "sample.txt", sample.encode())
    plot_loss(metrics, summary["scored_on"], run.folder / "loss.png")
    write(run.folder / "summary.json", json.dumps(summary, indent=1).encode())
    for logger in wandb:
        logger.log_text("sample", ["text"], [[sample]], step=steps)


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
    mfu = f", {summary['mfu']:.0%} MFU" if "mfu" in summary else ""
    print(
        f"\n{printable((folder / 'sample.txt').read_bytes().decode())}\n\n"
        f"{summary['bits_per_byte']:.3f} bits per byte on {summary['scored_on']}, at step "
        f"{summary['best_step']:,}; {summary['tokens_per_second']:,} tokens/s{mfu}\n"
        f"next: {command_line('sample', folder, 'your prompt')}"
    )
