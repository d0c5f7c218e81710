"""One report of a GPU: the demo, the CUDA tests, training at 124M parameters, and decoding.

Each part is a process with a time limit, so that one failure or hang costs only that part.
"""

import argparse
import contextlib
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

import heed
from benchmarks.common import ROOT, race, verdict
from checkpoints.load import Checkpoint
from configs.settings import Loading
from data.tokenizer import BytePairs
from sampling.verify import randomise

SECONDS = {"demo": 100, "tests": 170, "training": 200, "decoding": 110}  # under ten minutes in all
FULL: dict[str, Any] = {"layers": 12, "width": 768, "heads": 12, "context": 1024, "tied": True}
TINY: dict[str, Any] = {"layers": 1, "width": 16, "heads": 2, "context": 16, "tied": True}
CUDA_TESTS = ["tests/test_gpu.py", "tests/tuning", "tests/model", "tests/sampling"]
TOKENS = 128


def gpt2_sized() -> BytePairs:
    """Byte tokens, padded to GPT-2's number so that nothing is downloaded."""
    return BytePairs(BytePairs.named("bytes").ranks, end=50_256)


def demo(run: Path, tiny: bool) -> None:
    small: dict[str, Any] = {"steps": 2, "model": TINY} if tiny else {}
    lm = heed.train(config="demo", out=run, **small)
    print(lm.generate("The return statement", tokens=40, verify=True), "\ncache verified")
    lm.attention("A cat may look").save(run / "attention.html")
    print({role: round(lm.heads()[role].max().item(), 2) for role in ("previous", "induction")})


def tests(run: Path, tiny: bool) -> None:
    """Only files that need no browser. On a CPU they skip, which shows that they can be run."""
    command = [sys.executable, "-m", "pytest", "-qm", "cuda", "--tb=short", *CUDA_TESTS]
    subprocess.run(command, cwd=ROOT, check=True)


def training(run: Path, tiny: bool) -> None:
    settings: dict[str, Any] = {"steps": 50, "batch": 256, "compile": True, "model": FULL}
    if tiny:
        settings = {"steps": 2, "batch": 2, "model": TINY, "val_tokens": 64}
    with (
        patch.object(BytePairs, "named", return_value=gpt2_sized()),
        patch("training.recorder.SNAPSHOTS", []),  # saves of this size would use up the time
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
        deadline += SECONDS[name]  # what one part leaves over goes to the next
        ending = "timed out"
        with tempfile.TemporaryFile() as log:
            with contextlib.suppress(subprocess.TimeoutExpired):
                seconds = deadline - time.monotonic()
                result = subprocess.run(command, cwd=ROOT, stdout=log, stderr=log, timeout=seconds)
                ending = "failed" if result.returncode else "ran"
            log.seek(0)
            output = log.read()[-8000:].decode(errors="replace").strip()
        section = f"\n## {name}: {ending}\n\n```\n{output}\n```\n"
        text += section
        passed &= ending == "ran"
        path.write_text(text, "utf-8")
        print(section, flush=True)
    return passed


PARTS = {part.__name__: part for part in (demo, tests, training, decoding)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--report", type=Path, default=Path("gpu-report.md"))
    parser.add_argument("--part", choices=PARTS, help="run only this, and print it")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA device")
    if options.part:
        with tempfile.TemporaryDirectory() as folder:
            return PARTS[options.part](Path(folder, "run"), tiny=False)
    commands = {name: [sys.executable, "-um", "benchmarks.gpu", "--part", name] for name in PARTS}
    sys.exit(0 if report(commands, options.report, torch.cuda.get_device_name()) else 1)


if __name__ == "__main__":
    main()
