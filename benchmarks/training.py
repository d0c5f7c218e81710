"""Bits per byte against the seconds of the whole command, beside nanoGPT's CPU recipe."""

import argparse
import json
import math
import pickle
import re
import shutil
import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.common import python, split, verdict

# The CPU command of nanoGPT's README.
RECIPE = (
    "train.py config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=20 "
    "--log_interval=1 --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 "
    "--max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
)
Curve = list[tuple[float, float]]  # seconds, bits per byte


def nanogpt(checkout: Path, train: Path, val: Path) -> Curve:
    """Its held-out loss at each evaluation; the last point has the whole command's time."""
    copy = shutil.copytree(checkout, train.parent / "peer", ignore=shutil.ignore_patterns(".git"))
    texts, folder = (
        [path.read_text("utf-8") for path in (train, val)],
        copy / "data/shakespeare_char",
    )
    index = {character: n for n, character in enumerate(sorted(set("".join(texts))))}
    for name, text in zip(("train", "val"), texts, strict=True):
        np.array([index[character] for character in text], np.uint16).tofile(folder / f"{name}.bin")
    (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(index)}))
    seconds, log = python(*RECIPE.split(), cwd=copy)
    to_bits = len(texts[1]) / val.stat().st_size / math.log(2)
    losses = re.findall(r"step (\d+): .* val loss ([\d.]+)", log)
    return [(seconds * int(step) / 2000, float(loss) * to_bits) for step, loss in losses[1:]]


def heed(train: Path, val: Path, *flags: object) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as run:
        seconds, _ = python("train.py", train, "--val", val, "--out", run, *flags)
        return seconds, json.loads(Path(run, "summary.json").read_bytes())["bits_per_byte"]


def plot(ours: Curve, theirs: Curve, goal: float | None, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*ours, strict=True), "o-", label="Heed: each point a whole command")
    if theirs:
        axes.plot(*zip(*theirs, strict=True), "s-", label="nanoGPT's CPU recipe, as it runs")
    if goal:
        axes.axhline(goal, color="0.4", linestyle=":", label=f"{goal:.3f} bits per byte")
    axes.set(xlabel="seconds", ylabel="held-out bits per byte", xlim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("nanogpt", type=Path, nargs="?", help="a checkout; without it T is 120 s")
    parser.add_argument("--goal", type=float, help="bits per byte to reach within 0.75 T")
    parser.add_argument("--plot", type=Path)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        train, val = split(given.corpus, Path(folder))
        theirs = nanogpt(given.nanogpt, train, val) if given.nanogpt else []
        whole, ours = theirs[-1][0] if theirs else 120, []
        if theirs:
            print(f"nanoGPT: T = {whole:.1f} s, {theirs[-1][1]:.3f} bits per byte")
        for share in [1 / 12.5, 1 / 8.5] + [1 / 4, 0.49, 0.72] * bool(given.goal):
            minutes, seeds = share * whole / 60, range(3 if share > 0.4 else 1)
            runs = [heed(train, val, "--minutes", minutes, "--seed", seed) for seed in seeds]
            seconds, bits = map(statistics.median, zip(*runs, strict=True))
            ours.append((seconds, bits))
            each = ", ".join(f"{run[1]:.3f}" for run in runs)
            print(
                f"Heed: {seconds:.1f} s (asked {60 * minutes:.1f}), {each} bits per byte",
                flush=True,
            )
    goals = {"nanoGPT's loss": (theirs[-1][1], 1 / 8)} if theirs else {}
    goals |= {f"{given.goal} bits per byte": (given.goal, 0.75)} if given.goal and theirs else {}
    for name, (goal, target) in goals.items():
        seconds = min((seconds for seconds, bits in ours if bits <= goal), default=math.inf)
        verdict(f"share of T to {name}", seconds / whole, target, at_most=True)
    if given.plot:
        plot(ours, theirs, given.goal, given.plot)


if __name__ == "__main__":
    main()
