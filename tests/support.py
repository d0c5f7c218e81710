"""Small models, settings and helpers that several test files share."""

import random
import subprocess
import sys
from pathlib import Path

import torch

from checkpoints.load import Checkpoint
from checkpoints.run import Run, read_tensors
from common.options import flag
from configs import Loading, ModelConfig
from data.tokenizer import BytePairs
from language_model import LanguageModel
from model.gpt import GPT
from sampling.verify import randomise

ROOT = Path(__file__).parent.parent
ARABIC = "لم يعبر الحيوان الشارع لأنه كان متعبًا جدًا"
TINY = {"vocab": 400, "batch": 8, "steps": 12, "device": "cpu", "precision": "fp32"}
TINY |= {"copying": False, "bpe_dropout": 0.0, "model.dropout": 0.0}
TINY |= {"model.layers": 2, "model.width": 32, "model.heads": 4, "model.context": 64}
VARIANTS = {
    "full": {},
    "window": {"attention": "window", "window": 5, "global_tokens": 2},
    "sparse": {"attention": "sparse", "stride": 4},
    "linear": {"attention": "linear"},
}


def flags(settings):
    words = []
    for name, value in settings.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        else:
            words += [flag(name), str(value)]
    return words


def start(*arguments, **options):
    """`heed ...` as a process of its own."""
    command = [sys.executable, ROOT / "heed.py", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    return subprocess.Popen(command, **pipes | options)


def finish(process):
    try:
        out, err = process.communicate(timeout=240)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, err)


def random_config(seed, **fixed):
    """Every attention kind in turn, with the other settings drawn at random."""
    pick = random.Random(seed).choice
    variant = [
        {},
        {"attention": "window", "window": pick([1, 3, 16, 70]), "global_tokens": pick([0, 1, 5])},
        {"attention": "sparse", "stride": pick([1, 4, 7, 70])},
        {"attention": "linear"},
    ][seed % 4]
    shape = {"width": 24, "kv_heads": pick([1, 2, 4]), "qk_norm": pick([True, False])}
    shape |= {"key_dim": pick([4, 8]), "value_dim": pick([3, 8]), "tied": pick([True, False])}
    return ModelConfig(
        **shape | variant | {"positions": pick(["rope", "sinusoidal", "none"])} | fixed
    )


def random_lm(loading=None, **shape):
    """Random weights over byte tokens."""
    model = randomise(GPT(ModelConfig(**{"vocab": 257, "context": 32} | shape)))
    checkpoint = Checkpoint(model, BytePairs.named("bytes"))
    return LanguageModel(checkpoint, Loading(**{"device": "cpu"} | (loading or {})))


def same_weights(one, other):
    first, second = (read_tensors(Run(Path(run)).find("last")) for run in (one, other))
    return all(torch.equal(first[name], second[name]) for name in first)


def logged(run, key):
    return {line["step"]: line[key] for line in Run(Path(run)).metrics() if key in line}


def stop_at(monkeypatch, step, number):
    """Send this process a real signal during the given optimizer step."""
    import signal

    from train import TrainingModule

    original = TrainingModule.on_before_optimizer_step

    def hook(self, optimizer):
        original(self, optimizer)
        if self.job.schedule.step + 1 == step:
            signal.raise_signal(number)

    monkeypatch.setattr(TrainingModule, "on_before_optimizer_step", hook)
