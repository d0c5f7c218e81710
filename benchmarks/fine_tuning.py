"""Fine-tuning SmolLM2-135M: time, disk and score, beside an earlier Heed and transformers."""

import argparse
import json
import math
import tempfile
import time
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, TokenizersBackend

from benchmarks.common import ROOT, python, split

MODEL = "HuggingFaceTB/SmolLM2-135M"
BATCH, CONTEXT = 4, 256


def command(checkout: Path, train: Path, val: Path, *flags: object) -> None:
    with tempfile.TemporaryDirectory() as run:
        arguments = [train, "--val", val, "--init", f"hf:{MODEL}", "--out", run, *flags]
        seconds, _ = python("train.py", *arguments, cwd=checkout)
        summary = json.loads(Path(run, "summary.json").read_bytes())
        size = sum(path.stat().st_size for path in Path(run).rglob("*"))
    print(
        f"{'Heed' if checkout == ROOT else 'peer'} {flags}: {seconds:.0f} s, {size / 1e9:.2f} GB, "
        f"{summary['steps']} steps, {summary['tokens_per_second']} tokens/s, "
        f"{summary['bits_per_byte']:.4f} bits per byte",
        flush=True,
    )


def plain_loop(train: Path, val: Path, steps: int) -> None:
    """Fused AdamW at 0.0004, falling to zero, under bf16 autocast."""
    tokenizer = TokenizersBackend.from_pretrained(MODEL)  # the same tokens as Heed
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    ids, held = (torch.tensor(tokenizer.encode(path.read_text("utf-8"))) for path in (train, val))
    rows = ids.unfold(0, CONTEXT, CONTEXT)
    optimizer = torch.optim.AdamW(model.parameters(), 4e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, steps)
    began = time.monotonic()
    for batch in rows[torch.randperm(len(rows))].split(BATCH)[:steps]:
        with torch.autocast("cpu"):
            loss = model(batch, labels=batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    speed = steps * BATCH * CONTEXT / (time.monotonic() - began)
    with torch.no_grad(), torch.autocast("cpu"):
        windows = (held[at : at + CONTEXT + 1][None] for at in range(0, len(held) - 1, CONTEXT))
        nats = sum(model(row, labels=row).loss.item() * (row.size(1) - 1) for row in windows)
    bits = nats / val.stat().st_size / math.log(2)
    print(f"transformers: {steps} steps, {speed:.0f} tokens/s, {bits:.4f} bits per byte")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="about 100 KB; its last tenth is held out")
    parser.add_argument("peer", type=Path, nargs="?", help="a checkout of an earlier Heed")
    parser.add_argument("--minutes", type=float, nargs="*", default=[], help="more budgets to run")
    parser.add_argument("--loop-steps", type=int, default=20)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        train, val = split(options.corpus, Path(folder))
        if options.peer:
            command(options.peer, train, val)
        command(ROOT, train, val)
        for minutes in options.minutes:
            command(ROOT, train, val, "--minutes", minutes)
        if options.loop_steps:
            plain_loop(train, val, options.loop_steps)


if __name__ == "__main__":
    main()
