"""One training step at nanoGPT's 6 x 384, context 256, batch 16, beside nanoGPT's own."""

import argparse
import runpy
from collections.abc import Callable
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.common import race, verdict
from common.devices import describe
from configs.plan import Text, plan
from model.gpt import GPT
from train import next_token_loss
from training.optimizer import MuonAdamW
from tuning.training import accelerated

CPU = torch.device("cpu")
SHAPE = {"model.layers": 6, "model.width": 384, "model.heads": 6, "model.context": 256, "batch": 16}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nanogpt", type=Path, nargs="?", help="a checkout")
    checkout = parser.parse_args().nanogpt
    batch = torch.randint(65, (16, 257))

    def ours(precision: str, update: bool, tuning: str = "1") -> Callable[[], None]:
        settings = plan(SHAPE | {"precision": precision}, describe(CPU), Text(vocab=257), {})
        model = GPT(settings.model)
        optimizer = MuonAdamW(model, settings)
        with patch.dict("os.environ", HEED_TUNING=tuning):
            loss_of = accelerated(next_token_loss, model, settings, CPU)

        def step() -> None:
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=settings.precision == "bf16"):
                loss = loss_of(model, batch[:, :-1], batch[:, 1:])
            loss.backward()
            if update:
                optimizer.step()

        return step

    runners: dict[str, Callable[[], object]] = {
        "Heed, whole step": ours("auto", update=True),
        "Heed, whole step in fp32": ours("fp32", update=True),
        "Heed, whole step in fp32 with MKL's products": ours("fp32", update=True, tuning="0"),
        "Heed, fp32 forward and backward": ours("fp32", update=False),
    }
    if checkout:
        peer = runpy.run_path(str(checkout / "model.py"))
        theirs = peer["GPT"](peer["GPTConfig"](256, 65, 6, 6, 384, dropout=0.0, bias=False))
        adamw = theirs.configure_optimizers(0.1, 1e-3, (0.9, 0.99), "cpu")

        def their_gradients() -> None:
            theirs.zero_grad()
            theirs(batch[:, :-1], batch[:, 1:].contiguous())[1].backward()

        def their_step() -> None:
            their_gradients()
            torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
            adamw.step()

        runners |= {
            "nanoGPT, fp32 forward and backward": their_gradients,
            "nanoGPT, whole step": their_step,
        }
    seconds = race(runners, rounds=3)
    for name, value in seconds.items():
        print(f"{name}: {1e3 * value:,.0f} ms, {16 * 256 / value:,.0f} tokens/s")
    for part, target in [("fp32 forward and backward", 1.0), ("whole step", 2.0)]:
        if checkout:
            verdict(
                f"speed-up, {part}", seconds[f"nanoGPT, {part}"] / seconds[f"Heed, {part}"], target
            )


if __name__ == "__main__":
    main()
