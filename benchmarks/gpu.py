"""One report of a GPU: its tests, its figures beside the targets, and where its time goes.

Each part is a process with a time limit, so that one failure or hang costs only that part.
"""

import argparse
import contextlib
import importlib.metadata
import importlib.util
import json
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from lightning import Callback, Trainer

import heed
from benchmarks.attention import VARIANTS, layer_pass
from benchmarks.common import ROOT, python, race, split, verdict
from benchmarks.decoding import TOKENS, ours, with_transformers
from checkpoints.run import Run
from data.tokenizer import BytePairs
from sampling.verify import randomise

SHAPE: dict[str, Any] = {"layers": 12, "width": 768, "heads": 12, "context": 1024, "tied": True}
SECONDS = {
    "tests": 170,
    "training": 160,
    "quality": 45,
    "launches": 50,
    "decoding": 120,
    "windows": 35,
}


class Profile(Callback):
    """The top kernels of two steps, once all is compiled."""

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        if index == 22 * trainer.accumulate_grad_batches:
            self.profile = torch.profiler.profile()
            self.profile.start()
        if index == 24 * trainer.accumulate_grad_batches:
            self.profile.stop()
            print(top_kernels(self.profile))


def top_kernels(profile: torch.profiler.profile) -> str:
    kernels = [e for e in profile.key_averages() if e.device_type != torch.autograd.DeviceType.CPU]
    total = sum(kernel.self_device_time_total for kernel in kernels)
    return "\n".join(
        f"{kernel.self_device_time_total / total:6.1%} {kernel.count:6,} x {kernel.key[:100]}"
        for kernel in sorted(kernels, key=lambda kernel: -kernel.self_device_time_total)[:15]
    )


def summary(run: Path) -> dict[str, Any]:
    return json.loads((run / "summary.json").read_bytes())


def training(folder: Path, corpus: Path | None) -> None:
    """124M parameters, on byte tokens padded to GPT-2's number so that nothing is downloaded."""
    padded = BytePairs(BytePairs.named("bytes").ranks, end=50_256)
    settings: dict[str, Any] = {"tokenizer": "bytes", "steps": 60, "batch": 256, "compile": True}
    settings |= {"data_dir": folder, "eval_every": 60, "model": SHAPE, "callbacks": Profile()}
    with (
        patch.object(BytePairs, "named", return_value=padded),
        patch.object(Run, "save_state"),  # saves of this size would use up the time
        patch("training.callbacks.SNAPSHOTS", []),
    ):
        heed.train(out=folder / "run", **settings)
    result = summary(folder / "run")
    print(f"{result['parameters']:,} parameters, {result.get('mfu', 0):.1%} MFU")
    verdict("training tokens/s", result["tokens_per_second"], 500_000)


def quality(folder: Path, corpus: Path | None) -> None:
    if not corpus:
        return print("skipped: it needs tiny Shakespeare, as in `make gpu-check CORPUS=...`")
    train, val = split(corpus, folder)
    seconds, _ = python(
        "heed.py", "train", train, "--val", val, "--minutes", 0.24, "--out", folder / "run"
    )
    verdict("seconds, whole command", seconds, 15, at_most=True)
    verdict("bits per byte", summary(folder / "run")["bits_per_byte"], 2.12, at_most=True)


def launches(folder: Path, corpus: Path | None) -> None:
    """A book's model, with and without CUDA graphs."""
    for tuning in "01":
        with patch.dict("os.environ", HEED_TUNING=tuning):
            heed.train(out=folder / tuning, steps=200)
            with torch.profiler.profile() as profile:
                heed.train(out=folder / f"{tuning}-profiled", steps=100, eval_every=100)
        count = sum(event.count for event in profile.key_averages() if "Launch" in event.key)
        result = summary(folder / tuning)
        print(
            f"HEED_TUNING={tuning}: {result['tokens_per_second']:,} tokens/s, "
            f"{result['bits_per_byte']:.3f} bits per byte, {count / 100:,.0f} launches a step"
        )
    print(top_kernels(profile))


def decoding(folder: Path, corpus: Path | None) -> None:
    model = randomise(heed.GPT(heed.ModelConfig(**SHAPE, vocab=50_257, qk_norm=False)))
    runners = {"Heed": ours(model, "bf16", device="cuda", compile=True)}
    runners |= {f"Heed, uncompiled {k}": ours(model, k, device="cuda") for k in ("bf16", "int8")}
    if importlib.util.find_spec("transformers"):
        runners["transformers"] = with_transformers(model, torch.bfloat16, "cuda")
    seconds = race(dict(runners), rounds=2)
    print("\n".join(f"{name}: {TOKENS / value:,.0f} tokens/s" for name, value in seconds.items()))
    if "transformers" in seconds:
        verdict("decoding over transformers", seconds["transformers"] / seconds["Heed"], 5)


def windows(folder: Path, corpus: Path | None) -> None:
    seconds = race({name: layer_pass(name, 16_384, "cuda", 768) for name in VARIANTS})
    print("\n".join(f"{name}: {1e3 * value:.1f} ms" for name, value in seconds.items()))
    verdict("window over full at 16,384 tokens", seconds["full"] / seconds["window"], 4)


def attempt(command: list[str], seconds: float) -> tuple[str, str]:
    """How a command ended, and the end of what it printed."""
    with tempfile.TemporaryFile() as log:
        ending, began = "timed out", time.monotonic()
        with contextlib.suppress(subprocess.TimeoutExpired):
            result = subprocess.run(command, cwd=ROOT, stdout=log, stderr=log, timeout=seconds)
            ending = "failed" if result.returncode else "ran"
        log.seek(0)
        output = log.read()[-8000:].decode(errors="replace")
    return f"{ending}, {time.monotonic() - began:.0f} s", output


def report(commands: dict[str, list[str]], path: Path) -> bool:
    """Written part by part, so that a run which is cut off still leaves what it has."""
    packages = [f"{name} {importlib.metadata.version(name)}" for name in ("torch", "lightning")]
    versions = [f"Python {platform.python_version()}", *packages, f"CUDA {torch.version.cuda}"]
    text, passed = f"# {torch.cuda.get_device_name()}\n\n{', '.join(versions)}\n", True
    deadline = time.monotonic()
    for name, command in commands.items():
        deadline += SECONDS[name]  # what one part leaves over goes to the next
        ending, output = attempt(command, deadline - time.monotonic())
        section = f"\n## {name}: {ending}\n\n```\n{output.strip()}\n```\n"
        text, passed = text + section, passed and ending.startswith("ran")
        path.write_text(text, "utf-8")
        print(section, flush=True)
    return passed


def main() -> None:
    parts = {part.__name__: part for part in (training, quality, launches, decoding, windows)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, nargs="?", help="tiny Shakespeare")
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--part", choices=parts, help="run only this, and print it")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA device")
    if options.part:
        with tempfile.TemporaryDirectory() as folder:
            return parts[options.part](Path(folder), options.corpus)
    corpus = [str(options.corpus.resolve())] if options.corpus else []
    # A file that cannot be imported, for want of a package that only it needs, has no CUDA test.
    pytest = ["pytest", "-qm", "cuda", "--tb=short", "--continue-on-collection-errors"]
    commands = {"tests": [sys.executable, "-um", *pytest]}
    commands |= {
        name: [sys.executable, "-um", "benchmarks.gpu", *corpus, "--part", name] for name in parts
    }
    sys.exit(0 if report(commands, options.report) else 1)


if __name__ == "__main__":
    main()
