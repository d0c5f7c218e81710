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


def enlarge(content: bytes, path: Path) -> None:
    """The text, and then nine shuffles of its words, which share no passage with it."""
    words = content.split(b" ")
    with path.open("wb") as file:
        for seed in range(10):
            file.write(b" ".join(words))
            random.Random(seed).shuffle(words)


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
    results = []
    with tempfile.TemporaryDirectory() as folder:
        large = Path(folder, "large.txt")
        enlarge(options.corpus.read_bytes(), large)
        for path in (options.corpus, large):
            seconds, peak = prepare(path, ROOT)
            results.append((seconds, peak))
            if options.peer:
                ratio = seconds / prepare(path, options.peer)[0]
                verdict("time beside the peer", ratio, 1, at_most=True)
    (small_seconds, small_peak), (seconds, peak) = results
    verdict("growth in time", seconds / small_seconds, 11, at_most=True)
    verdict("growth in memory", peak / small_peak, 1.25, at_most=True)


if __name__ == "__main__":
    main()
