"""Time to equal bits per byte against nanochat's model and optimizer, with its rates searched.

Each gets the better vocabulary for it: Heed its plan's, and nanochat the one searched for here.
Only the training loops are timed: not nanochat's compilation.
"""

import argparse
import importlib
import math
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch

import heed
from benchmarks.common import split, verdict
from checkpoints.run import Run
from common.options import checked
from configs import Settings
from configs.commands import Command
from data.batches import Rows, padded, spans
from data.corpus import Corpus
from training.start import prepare_only

# Its defaults are for 524,288 tokens a step, so the search starts from rates for small batches.
START = {"matrix": 0.02, "adam": 0.25, "decay": 0.28, "batch": 16, "vocab": 2048}
SEARCH: dict[str, list[float]] = {
    "vocab": [4096],
    "adam": [0.06, 1.0],
    "matrix": [0.01, 0.04],
    "decay": [0.07],
    "batch": [8],
}


def tensors(tokens: np.ndarray, rows: np.ndarray) -> tuple[torch.Tensor, torch.Tensor]:
    """nanochat marks a target that is not scored with -1."""
    inputs, targets = map(torch.from_numpy, padded(tokens, rows, 128))
    return inputs, targets.clamp(min=-1)


def theirs(text: dict[str, Any], tokens: int, rates: dict[str, Any]) -> tuple[float, float]:
    """Seconds and bits per byte, under the schedules of its base_train.py."""
    corpus = Corpus(prepare_only(Command(checked(Settings, text | {"vocab": rates["vocab"]}))))
    gpt = importlib.import_module("nanochat.gpt")
    torch.manual_seed(0)
    model = gpt.GPT(gpt.GPTConfig(128, corpus.tokenizer.size, 2, 2, 2, 96, "L"))
    model.init_weights()
    scale, batch = rates["adam"], rates["batch"]
    optimizer = model.setup_optimizer(
        0.008 * scale, 0.3 * scale, rates["matrix"], rates["decay"], 0.5 * scale
    )
    source, steps, times = Rows(corpus.train, 128, None, 0), tokens // (128 * batch), []
    for step in range(steps):
        began = time.perf_counter()
        model(*tensors(corpus.train, source.take(step * batch, batch))).backward()
        for group in optimizer.param_groups:
            group["lr"] = (
                group["initial_lr"]
                * np.interp(step, [0, 40, 0.35 * steps, steps], [0.025, 1, 1, 0.05]).item()
            )
            if group["kind"] == "muon":
                group["momentum"] = np.interp(step, [0, 400], [0.85, 0.97]).item()
                group["weight_decay"] = rates["decay"] * math.cos(math.pi / 2 * step / steps) ** 2
        optimizer.step()
        model.zero_grad()
        times.append(time.perf_counter() - began)
    with torch.no_grad():
        rows = spans(corpus.val, 128, None)
        batches = (tensors(corpus.val, rows[at : at + 16]) for at in range(0, len(rows), 16))
        nats = sum(model(*pair, loss_reduction="sum").item() for pair in batches)
    return steps * float(np.mean(times[3:])), nats / corpus.val_bytes / math.log(2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("nanochat", type=Path, help="a checkout")
    parser.add_argument("--tokens", type=int, default=600_000, help="in each of its runs")
    given = parser.parse_args()
    sys.path.append(str(given.nanochat))
    with tempfile.TemporaryDirectory() as folder:
        train, val = split(given.corpus, Path(folder))
        text = {"sources": [train], "val": val, "data_dir": Path(folder, "tokens")}
        best, (seconds, goal) = START, theirs(text, given.tokens, START)
        print(f"nanochat {best}: {seconds:.1f} s, {goal:.3f}", flush=True)
        for name, values in SEARCH.items():
            for rates in [best | {name: value} for value in values]:
                spent, bits = theirs(text, given.tokens, rates)
                print(f"nanochat {rates}: {spent:.1f} s, {bits:.3f}", flush=True)
                if bits < goal:
                    best, seconds, goal = rates, spent, bits
        curve, dtype = [], importlib.import_module("nanochat.common").COMPUTE_DTYPE
        precision = "bf16" if dtype == torch.bfloat16 else "fp32"  # NANOCHAT_DTYPE sets both
        for share in (0.8, 0.5, 0.33, 0.2):
            run, minutes = Run(Path(folder, str(share))), (share * seconds + 2.5) / 60
            heed.train(train, val=val, out=run.folder, minutes=minutes, precision=precision)
            curve.append((run.metrics()[-1]["bits_per_byte"], run.load_state().trained))
            print(f"Heed: {curve[-1][1]:.1f} s, {curve[-1][0]:.3f}", flush=True)
    reached, spent_on = zip(*sorted(curve), strict=True)
    verdict(
        f"speed-up to {goal:.3f}",
        seconds / float(np.interp(goal, reached, spent_on, left=math.inf)),
        2,
    )


if __name__ == "__main__":
    main()
