"""What a run says before it starts, and the summary, sample and plot that it ends with."""

import json
import shlex
import statistics
from pathlib import Path
from typing import Any

import torch

from configs.command import command
from configs.messages import notice, printable
from configs.plan import Hardware, flops_per_token, parameters
from configs.settings import Loading, Settings
from data.corpus import Corpus
from data.files import replacing, write
from model.loaded import LanguageModel
from model.run import Run, read_facts
from model.training.tracking import Tracker


def announce(settings: Settings, corpus: Corpus, hardware: Hardware) -> None:
    model, devices = settings.model, settings.ranks
    if settings.val_tokens < len(corpus.val) - 1:
        notice(f"validation scores the first {settings.val_tokens:,} held-out tokens only")
    budget = f"{settings.minutes:g} minutes" if settings.minutes else f"{settings.steps:,} steps"
    notice(
        f"text:  {corpus.size:,} bytes; {len(corpus.train):,} tokens to train on and "
        f"{len(corpus.val) - 1:,} held out; vocabulary {model.vocab:,}\n"
        f"model: {model.layers} layers x {model.width}, {model.heads} heads, {model.attention} "
        f"attention, context {model.context:,}; {parameters(model):,} parameters\n"
        f"plan:  {budget}, batch {settings.batch}, lr {settings.lr:.2g}, weight decay "
        f"{settings.weight_decay:.2g}; {settings.precision}{', compiled' * bool(settings.compile)} "
        f"on {f'{devices} x ' * (devices > 1)}{hardware.name}"
    )


def conclude(run: Run, hardware: Hardware, device: torch.device, tracker: Tracker | None) -> None:
    settings, metrics, best = run.settings(), run.metrics(), read_facts(run.find("best"))
    steps, devices = metrics[-1]["step"], settings.ranks
    speed = statistics.median(line["tokens_per_second"] for line in metrics if "loss" in line)
    summary = {
        "parameters": parameters(settings.model),
        "devices": devices,
        "device": hardware.name,
        "steps": steps,
        "tokens": steps * settings.batch * settings.model.context,
        "seconds": metrics[-1]["seconds"],
        "tokens_per_second": round(speed),
        "bits_per_byte": best["bits_per_byte"],
        "best_step": best["step"],
    }
    if hardware.peak:
        summary["mfu"] = speed * flops_per_token(settings.model) / (hardware.peak * devices)
    lm = LanguageModel(run.load_weights("best")[0], run.tokenizer(), Loading(device=str(device)))
    text = lm.generate(tokens=80, seed=settings.seed, ignore_end=True)
    write(run.folder / "sample.txt", text.encode())
    plot_loss(metrics, run.folder / "loss.png")
    write(run.folder / "summary.json", json.dumps(summary, indent=1).encode())
    if tracker:
        tracker.log_sample(steps, text)


def plot_loss(metrics: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((7, 4.5))
    axes = figure.subplots()
    for key, name, style in (("loss", "training", "-"), ("val_loss", "held out", "o-")):
        lines = [line for line in metrics if key in line]
        axes.plot(
            [line["step"] for line in lines], [line[key] for line in lines], style, label=name
        )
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
    print(f'next: {command("sample")} {shlex.quote(str(folder))} "your prompt"')
