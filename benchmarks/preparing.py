"""Preparing tokens from a UTF-8 text, and from ten times as much: time and peak memory."""

import argparse
import random
import tempfile
from pathlib import Path

from benchmarks.common import ROOT, python, verdict

# The whole command, and then its peak memory in kB. Linux only.
COMMAND = """
import sys, heed
heed.dispatch(sys.argv[1:])
print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""


def enlarge(content: bytes, path: Path, shuffled: bool) -> None:
    """Ten copies; or with their words shuffled, ten texts that share no passage."""
    words = content.split(b" ")
    with path.open("wb") as file:
        for seed in range(10):
            if shuffled and seed:
                random.Random(seed).shuffle(words)
            file.write(b" ".join(words))


def prepare(path: Path, checkout: Path) -> tuple[float, float]:
    arguments = "train", path.resolve(), "--prepare-only", "--vocab", 4096
    seconds, output = python("-c", COMMAND, *arguments, cwd=checkout)
    peak = int(output.split()[-1]) / 1000
    print(f"{path.name}, {path.stat().st_size:,} bytes, {checkout}: {seconds:.1f} s, {peak:.0f} MB")
    return seconds, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--peer", type=Path, help="a checkout of an earlier version of Heed")
    options = parser.parse_args()
    small_seconds, small_peak = prepare(options.corpus, ROOT)
    for name in ("copies", "shuffled"):
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, f"{name}.txt")
            enlarge(options.corpus.read_bytes(), path, shuffled=name == "shuffled")
            seconds, peak = prepare(path, ROOT)
            verdict("growth in time", seconds / small_seconds, 11, at_most=True)
            verdict("growth in memory", peak / small_peak, 1.25, at_most=True)
            if options.peer:
                ratio = seconds / prepare(path, options.peer)[0]
                verdict("time beside the peer", ratio, 1.3, at_most=True)


if __name__ == "__main__":
    main()
