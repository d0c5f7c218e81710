"""Bits per byte against the seconds of the whole command, beside a peer.

The peer is a checkout of nanoGPT, which runs its CPU recipe, or of an earlier Heed.
"""

import argparse
import importlib.util
import json
import math
import pickle
import re
import shutil
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

import heed
from benchmarks.common import ROOT, python, split, verdict

# The CPU command of nanoGPT's README.
RECIPE = (
    "train.py config/train_shakespeare_char.py --device=cpu --compile=False --eval_iters=20 "
    "--log_interval=1 --block_size=64 --batch_size=12 --n_layer=4 --n_head=4 --n_embd=128 "
    "--max_iters=2000 --lr_decay_iters=2000 --dropout=0.0"
)
Point = tuple[float, float]  # seconds, bits per byte
Curve = list[Point]


def nanogpt(checkout: Path, train: Path, val: Path, scratch: Path) -> Curve:
    """Its held-out loss at each evaluation; the last point has the whole command's time."""
    copy = shutil.copytree(checkout, scratch / "peer", ignore=shutil.ignore_patterns(".git"))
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


def command(checkout: Path, train: Path, val: Path, seconds: float, options: Any) -> Point:
    """The medians over the seeds, of whole commands."""
    results = []
    for seed in range(options.seeds):
        with tempfile.TemporaryDirectory() as run:
            flags = ["--val", val, "--out", run, "--minutes", seconds / 60, "--seed", seed]
            flags += ["--precision", "fp32"] if options.fp32 else []
            spent, _ = python("train.py", train, *flags, cwd=checkout)
            bits = json.loads(Path(run, "summary.json").read_bytes())["bits_per_byte"]
            results.append((spent, bits, repeat_cost(run, val)))
    spent, bits, repeat = map(statistics.median, zip(*results, strict=True))
    name, each = "Heed" if checkout == ROOT else "peer", [round(row[1], 3) for row in results]
    print(
        f"{name}: {spent:.1f} s, {bits:.3f} bits per byte {each}, repeat {repeat:.2f}", flush=True
    )
    return spent, bits


@torch.no_grad()
def repeat_cost(run: str, val: Path) -> float:
    """The loss on 50 held-out tokens said again, over their loss the first time."""
    lm = heed.load(run, device="cpu", precision="fp32")
    rows = torch.tensor(lm.encode(val.read_text("utf-8"))).unfold(0, 50, 50)
    ids = rows[:: len(rows) // 64 + 1].repeat(1, 2)
    losses = F.cross_entropy(lm.model(ids[:, :-1]).mT, ids[:, 1:], reduction="none")
    return (losses[:, 50:].mean() / losses[:, :49].mean()).item()


def ppmd(train: Path, val: Path) -> float:
    """What the held-out text adds to the compressed training text. PPMd learns from it too."""
    compress = importlib.import_module("pyppmd").compress
    first, second = train.read_bytes(), val.read_bytes()

    def size(text: bytes, order: int) -> int:
        return len(compress(text, max_order=order, mem_size=2**30))

    return min(size(first + second, n) - size(first, n) for n in (6, 12)) * 8 / len(second)


def plot(ours: Curve, theirs: Curve, goal: float | None, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((6.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(*zip(*ours, strict=True), "o-", label="Heed: each point a whole command")
    if theirs:
        axes.plot(*zip(*theirs, strict=True), "s-", label="the peer")
    if goal:
        axes.axhline(goal, color="0.4", linestyle=":", label=f"{goal:.3f} bits per byte")
    axes.set(xlabel="seconds", ylabel="held-out bits per byte", xlim=(0, None))
    axes.legend()
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("peer", type=Path, nargs="?", help="a checkout")
    parser.add_argument("--val", type=Path, help="held-out text (default: the last tenth)")
    parser.add_argument("--minutes", type=float, default=2, help="T, unless nanoGPT sets it")
    parser.add_argument("--shares", type=float, nargs="+", default=[0.33, 0.5, 0.6], help="of T")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--fp32", action="store_true", help="as on a CPU without bf16")
    parser.add_argument("--goal", type=float, help="bits per byte to reach (default: the peer's)")
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        files = (
            (options.corpus, options.val) if options.val else split(options.corpus, Path(folder))
        )
        train, val = (path.resolve() for path in files)
        if importlib.util.find_spec("pyppmd"):
            print(f"PPMd: {ppmd(train, val):.3f} bits per byte")
        theirs: Curve = []
        if options.peer and (options.peer / "heed.py").exists():
            theirs = [command(options.peer, train, val, 60 * options.minutes, options)]
        elif options.peer:
            theirs = nanogpt(options.peer, train, val, Path(folder))
            print(f"nanoGPT: {theirs[-1][0]:.1f} s, {theirs[-1][1]:.3f} bits per byte")
        whole, goal = theirs[-1] if theirs else (60 * options.minutes, None)
        ours = [command(ROOT, train, val, share * whole, options) for share in options.shares]
    if goal := options.goal or goal:
        seconds = min((seconds for seconds, bits in ours if bits <= goal), default=math.inf)
        verdict(f"share of T to {goal:.3f} bits per byte", seconds / whole, 0.6, at_most=True)
    if options.plot:
        plot(ours, theirs, options.goal, options.plot)


if __name__ == "__main__":
    main()
