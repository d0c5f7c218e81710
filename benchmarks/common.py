"""Timing and printing shared by the benchmarks."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

ROOT = Path(__file__).parent.parent


def race(runners: dict[str, Callable[[], object]], rounds: int = 5) -> dict[str, float]:
    """Median seconds after a warm-up. The runners take turns, so that drift hits all alike."""
    times: dict[str, list[float]] = {name: [] for name in runners}
    for _ in range(rounds + 1):
        for name, runner in runners.items():
            began = time.perf_counter()
            runner()
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            times[name].append(time.perf_counter() - began)
    return {name: statistics.median(seconds[1:]) for name, seconds in times.items()}


def python(*arguments: object, cwd: Path = ROOT) -> tuple[float, str]:
    """The wall time and output of a whole command, with no prepared tokens to reuse."""
    with tempfile.TemporaryDirectory() as cache:
        command, began = [sys.executable, *map(str, arguments)], time.perf_counter()
        env = os.environ | {"XDG_CACHE_HOME": cache}
        result = subprocess.run(command, cwd=cwd, env=env, capture_output=True, encoding="utf-8")
        if result.returncode:
            sys.exit(result.stderr)
        return time.perf_counter() - began, result.stdout


def split(corpus: Path, folder: Path) -> tuple[Path, Path]:
    """nanoGPT's split: the last tenth of the characters is held out."""
    text = corpus.read_text("utf-8-sig")
    cut, train, val = int(0.9 * len(text)), folder / "train.txt", folder / "val.txt"
    train.write_bytes(text[:cut].encode())
    val.write_bytes(text[cut:].encode())
    return train, val


def verdict(name: str, value: float, target: float, at_most: bool = False) -> None:
    met = value <= target if at_most else value >= target
    bound = "at most" if at_most else "at least"
    print(f"  {name}: {value:,.2f} ({bound} {target:,g}: {'met' if met else 'MISSED'})", flush=True)


def peak_memory() -> int:
    """Bytes, for this process. Linux only: getrusage would count the parent's peak too."""
    status = Path("/proc/self/status").read_text("utf-8")
    return 1024 * int(status.partition("VmHWM:")[2].split()[0])
