"""The GPU targets: training at 124M, compiled decoding, window attention, and time to quality."""

import argparse
import importlib.util
import json
import tempfile
from pathlib import Path
from typing import Any

import torch

from benchmarks.attention import VARIANTS, layer_pass
from benchmarks.common import race, split, verdict
from benchmarks.decoding import TOKENS, ours, with_transformers
from benchmarks.training import heed
from configs.settings import ModelConfig
from data.demo import demo_text
from data.tokenizer import BytePairs
from model.gpt import GPT
from sampling.verify import randomise
from train import train

SHAPE: dict[str, Any] = {"layers": 12, "width": 768, "heads": 12, "context": 1024, "tied": True}


def training(folder: Path, shape: dict[str, Any], **settings: Any) -> None:
    """Through `train`, from a run whose byte tokens are padded to GPT-2's number: no download."""
    (text := folder / "text.txt").write_bytes(demo_text().encode())
    train(text, out=folder / "plan", tokenizer="bytes", steps=1, batch=1, model=shape)
    padded = BytePairs(BytePairs.named("bytes").ranks, end=50_256)
    (folder / "plan" / "vocabulary.json").write_bytes(padded.serialise())
    train(config=folder / "plan", out=folder / "run", lr=0.005, **settings)
    summary = json.loads((folder / "run" / "summary.json").read_bytes())
    mfu = f", {summary['mfu']:.1%} MFU" if "mfu" in summary else ""
    print(f"{summary['parameters']:,} parameters on {summary['device']}{mfu}")
    verdict("training tokens/s", summary["tokens_per_second"], 500_000)


def decoding() -> None:
    model = randomise(GPT(ModelConfig(**SHAPE, vocab=50_257, qk_norm=False)))
    runners = {"Heed": ours(model, "bf16", device="cuda", compile=True)}
    if importlib.util.find_spec("transformers"):
        runners["transformers"] = with_transformers(model, torch.bfloat16, "cuda")
    seconds = race(dict(runners))
    print(
        ", ".join(
            f"{name} decodes {TOKENS / value:,.0f} tokens/s" for name, value in seconds.items()
        )
    )
    if "transformers" in seconds:
        verdict("decoding over transformers", seconds["transformers"] / seconds["Heed"], 5)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "corpus", type=Path, nargs="?", help="tiny Shakespeare, for time to quality"
    )
    corpus = parser.parse_args().corpus
    with tempfile.TemporaryDirectory() as folder:
        training(Path(folder), SHAPE, steps=60, batch=256, compile=True)
        torch.cuda.empty_cache()
        for minutes in (0.25, 0.5) if corpus else ():
            seconds, bits = heed(*split(corpus, Path(folder)), "--minutes", minutes)
            verdict(f"bits per byte after {seconds:.0f} s", bits, 2.12, at_most=True)
    decoding()
    times = race({name: layer_pass(name, 16_384, "cuda", 768) for name in VARIANTS})
    print(
        "16,384 tokens:", ", ".join(f"{name} {1e3 * value:.1f} ms" for name, value in times.items())
    )
    verdict("window over full", times["full"] / times["window"], 4)


if __name__ == "__main__":
    main()
