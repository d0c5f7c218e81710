"""One report of a GPU: a book, the demo, the CUDA tests, training at 124M parameters, and decoding.

Each part is a process with a time limit, so that one failure or hang costs only that part.
"""

import argparse
import contextlib
import json
import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

import heed
from benchmarks.common import ROOT, python, race, split, verdict
from checkpoints.load import Checkpoint
from configs import Loading
from data.sources import demo_text
from data.tokenizer import BytePairs
from sampling.verify import randomise

# Under ten minutes in all. What one part leaves over goes to the next.
SECONDS = {"book": 60, "demo": 50, "training": 150, "decoding": 110, "tests": 210}
FULL: dict[str, Any] = {"layers": 12, "width": 768, "heads": 12, "context": 1024, "tied": True}
TINY: dict[str, Any] = {"layers": 1, "width": 16, "heads": 2, "context": 16, "tied": True}
CUDA_TESTS = ["tests/test_gpu.py", "tests/tuning", "tests/model", "tests/sampling"]
TOKENS = 128
WORKERS = 6


def gpt2_sized() -> BytePairs:
    """Byte tokens, padded to GPT-2's number so that nothing is downloaded."""
    return BytePairs(BytePairs.named("bytes").ranks, end=50_256)


def book(run: Path, tiny: bool, text: Path | None = None) -> None:
    """The whole command with no flags, and the last tenth held out, as nanoGPT does."""
    if not text:
        text = run.parent / "demo.txt"
        text.write_text(demo_text(), "utf-8")
    train, val = split(text, run.parent)
    flags = ["--steps", 2] if tiny else []
    seconds, _ = python("heed.py", "train", train, "--val", val, "--out", run, *flags)
    summary = json.loads((run / "summary.json").read_bytes())
    print(f"{text.name}: {summary['bits_per_byte']:.3f} bits per byte in {seconds:.1f} s")
    print(f"{summary['steps']:,} steps at {summary['tokens_per_second']:,} tokens/s")


def demo(run: Path, tiny: bool) -> None:
    small: dict[str, Any] = {"steps": 2, "model": TINY} if tiny else {}
    lm = heed.train(config="demo", out=run, **small)
    print(lm.generate("The return statement", tokens=40, verify=True), "\ncache verified")
    lm.attention("A cat may look").save(run / "attention.html")
    print({role: round(lm.heads()[role].max().item(), 2) for role in ("previous", "induction")})


def tests(run: Path, tiny: bool) -> None:
    """Only files that need no browser. On a CPU they skip, which shows that they can be run."""
    command = [sys.executable, "-m", "pytest", "-qm", "cuda", "--tb=short", *CUDA_TESTS]
    if find_spec("xdist") and not tiny:  # most of their time goes into compiling
        command.append(f"-n{min(WORKERS, os.cpu_count() or 1)}")
    subprocess.run(command, cwd=ROOT, check=True)


def training(run: Path, tiny: bool) -> None:
    settings: dict[str, Any] = {"steps": 50, "batch": 256, "compile": True, "model": FULL}
    if tiny:
        settings = {"steps": 2, "batch": 2, "model": TINY, "val_tokens": 64}
    # As on a large corpus. On so short a text, the plan would add these.
    settings |= {"copying": False, "bpe_dropout": 0, "model.dropout": 0}
    with (
        patch.object(BytePairs, "named", return_value=gpt2_sized()),
        patch("training.callbacks.SNAPSHOTS", []),  # saves of this size would use up the time
    ):
        heed.train(out=run, data_dir=run.parent, tokenizer="bytes", eval_every=50, **settings)
    summary = json.loads((run / "summary.json").read_bytes())
    print(f"{summary['parameters']:,} parameters, {summary.get('mfu', 0):.1%} MFU")
    verdict("training tokens/s (the floor is for an H100)", summary["tokens_per_second"], 500_000)


def decoding(run: Path, tiny: bool) -> None:
    for compile in (False,) if tiny else (False, True):
        model = randomise(heed.GPT(heed.ModelConfig(**TINY if tiny else FULL, vocab=50_257)))
        lm = heed.LanguageModel(Checkpoint(model, gpt2_sized()), Loading(compile=compile))

        def generate(lm: heed.LanguageModel = lm) -> None:
            lm.extend([1, 2, 3], tokens=TOKENS, temperature=0, ignore_end=True)

        seconds = race({"": generate}, rounds=2)[""]
        print(f"compile={compile}: {TOKENS / seconds:,.0f} tokens/s", flush=True)


def report(commands: dict[str, list[str]], path: Path, card: str) -> bool:
    """Written part by part, so that a run which is cut off still leaves what it has."""
    text = f"# {card}\n\nPython {platform.python_version()}, torch {torch.__version__}\n"
    passed, deadline = True, time.monotonic()
    for name, command in commands.items():
        deadline += SECONDS[name]
        with tempfile.TemporaryFile() as log:
            part = subprocess.Popen(command, cwd=ROOT, stdout=log, stderr=log, process_group=0)
            try:
                ending = "failed" if part.wait(deadline - time.monotonic()) else "ran"
            except subprocess.TimeoutExpired:
                ending = "timed out"
            finally:  # with its children, which would keep the card busy
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(part.pid, signal.SIGKILL)
                part.wait()
            log.seek(0)
            output = log.read()[-8000:].decode(errors="replace").strip()
        section = f"\n## {name}: {ending}\n\n```\n{output}\n```\n"
        text += section
        passed &= ending == "ran"
        path.write_text(text, "utf-8")
        print(section, flush=True)
    return passed


PARTS: dict[str, Any] = {part.__name__: part for part in (book, demo, training, decoding, tests)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--book", help="a text file (default: the demo text)")
    parser.add_argument("--part", choices=PARTS, help="run only this, and print it")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA device")
    if options.part:
        with tempfile.TemporaryDirectory() as folder:
            text = [Path(options.book)] if options.book and options.part == "book" else []
            return PARTS[options.part](Path(folder, "run"), False, *text)
    this = [sys.executable, "-um", "benchmarks.gpu", *sys.argv[1:]]
    commands = {name: [*this, "--part", name] for name in PARTS}
    sys.exit(0 if report(commands, options.report, torch.cuda.get_device_name()) else 1)


if __name__ == "__main__":
    main()
