"""The attention variants on one text, with all else equal: quality, speed and cache size."""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import split
from configs.settings import ModelConfig
from model.cache import Cache
from model.formula import causal_mask
from train import train

VARIANTS: dict[str, dict[str, Any]] = {
    "full": {},
    "window": {"attention": "window", "window": 32, "global_tokens": 4},
    "sparse": {"attention": "sparse", "stride": 32},
    "linear": {"attention": "linear"},
    "one key/value head": {"kv_heads": 1},
    "sinusoidal": {"positions": "sinusoidal"},
    "no positions": {"positions": "none"},
}


def draw_masks(path: Path) -> None:
    from matplotlib.figure import Figure

    masks: dict[str, dict[str, Any]] = {"full and linear": {}}
    masks["window 6, 2 global tokens"] = {"attention": "window", "window": 6, "global_tokens": 2}
    masks["sparse, stride 6"] = {"attention": "sparse", "stride": 6}
    figure = Figure((9, 3.2), layout="constrained")
    for axes, (title, shape) in zip(figure.subplots(1, 3), masks.items(), strict=True):
        axes.imshow(causal_mask(ModelConfig(**shape), 24).numpy(), "Blues", vmax=1.3)
        axes.set(title=title, xlabel="Keys", ylabel="Queries")
    figure.savefig(path, dpi=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--masks", type=Path, help="also draw the masks into this file")
    given = parser.parse_args()
    if given.masks:
        draw_masks(given.masks)
    for name, variant in VARIANTS.items():
        with tempfile.TemporaryDirectory() as folder:
            text, val = split(given.corpus, Path(folder))
            shape, run = {"layers": 2, "width": 96, "context": 1024} | variant, Path(folder, "run")
            model = train(text, val=val, out=run, steps=250, batch=2, model=shape).model
            summary = json.loads((run / "summary.json").read_bytes())
        cache = Cache(model.config, 1, 1024, model.embedding.weight)
        size = sum(tensor.nbytes for tensor in cache.keys + cache.values + cache.sums)
        bits, speed = summary["bits_per_byte"], summary["tokens_per_second"]
        print(f"| {name} | {bits:.3f} | {speed:,} | {size:,} |", flush=True)


if __name__ == "__main__":
    main()
