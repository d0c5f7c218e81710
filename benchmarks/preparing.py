"""Preparing tokens from a UTF-8 text, and from ten times as much: time, memory and speed."""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

from benchmarks.common import peak_memory, race, verdict
from configs.settings import Reading
from data.corpus import Corpus, write_tokens
from data.text import Text
from train import run_training


def prepare(path: Path) -> tuple[float, int, Path]:
    began = time.perf_counter()
    folder = run_training(
        {"sources": [path], "data_dir": path.parent / "tokens"}, prepare_only=True
    )
    return time.perf_counter() - began, peak_memory(), folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    content = parser.parse_args().corpus.read_bytes()
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as scratch:
        results = []
        for copies in (1, 10):
            path = Path(folder, f"{copies}.txt")
            path.write_bytes(content * copies)
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                results.append(pool.apply(prepare, [path]))
            seconds, memory, _ = results[-1]
            print(f"{path.stat().st_size:,} bytes: {seconds:.1f} s, peak {memory / 1e6:,.0f} MB")
        verdict("growth in time", results[1][0] / results[0][0], 11, at_most=True)
        verdict("growth in memory", results[1][1] / results[0][1], 1.25, at_most=True)

        tokenizer, text = Corpus(results[0][2]).tokenizer, Text(scratch)
        span, _ = text.append([Path(folder, "1.txt")], Reading())
        chunks = [part for chunk in text.chunks([span]) for part in chunk]
        bare = tokenizer.encoding.encode_ordinary_batch  # type: ignore[attr-defined]
        runners = {
            "Heed": lambda: write_tokens(Path(folder, "tokens.bin"), text, [span], tokenizer),
            "tiktoken": lambda: bare(chunks, num_threads=os.cpu_count()),
        }
        times = race(runners, rounds=2)
    print(
        ", ".join(f"{name} {len(content) / 1e6 / value:.1f} MB/s" for name, value in times.items())
    )
    verdict("speed beside bare tiktoken", times["tiktoken"] / times["Heed"], 0.8)


if __name__ == "__main__":
    main()
