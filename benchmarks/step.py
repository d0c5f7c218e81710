"""One training step at nanoGPT's 6 x 384, context 256, batch 16, beside nanoGPT's own."""

import argparse
import functools
import runpy
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.common import race, verdict
from common.devices import describe
from configs.plan import Tokens, plan
from model.gpt import GPT
from train import next_token_loss
from training.optimizer import MuonAdamW
from tuning.training import keep_freed_memory, tuned

CPU = torch.device("cpu")
SHAPE = {"model.layers": 6, "model.width": 384, "model.heads": 6, "model.context": 256, "batch": 16}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nanogpt", type=Path, nargs="?", help="a checkout")
    parser.add_argument("--compile", action="store_true", help="also time Heed compiled")
    given = parser.parse_args()
    checkout = given.nanogpt
    keep_freed_memory()
    settings = plan(SHAPE | {"model.vocab": 257}, describe(CPU), Tokens())
    model, batch = GPT(settings.model), torch.randint(65, (16, 257))
    optimizer, bf16 = MuonAdamW(model, settings), settings.precision == "bf16"
    micro = max(n for n in (1, 2, 4, 8, 16) if n <= settings.micro_batch)

    def gradients(bf16: bool = False, loss_of: Callable = next_token_loss) -> None:
        model.zero_grad()
        for part in batch.split(micro):
            with tuned(CPU, loss_of is not next_token_loss), torch.autocast("cpu", enabled=bf16):
                loss = loss_of(model, part[:, :-1], part[:, 1:])
            loss.backward()

    runners: dict[str, Callable[[], object]] = {"Heed, fp32 forward and backward": gradients}
    runners["Heed, whole step"] = lambda: optimizer.step(lambda: gradients(bf16))
    if given.compile:
        runners["Heed, compiled fp32 forward and backward"] = functools.partial(
            gradients, loss_of=torch.compile(next_token_loss)
        )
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
    seconds = race(runners)
    print(f"Heed's whole step is in {settings.precision}")
    for name, value in seconds.items():
        print(f"{name}: {1e3 * value:,.0f} ms, {16 * 256 / value:,.0f} tokens/s")
    for part, target in [("fp32 forward and backward", 1.0)] + [("whole step", 2.5)] * bf16:
        if checkout:
            verdict(
                f"speed-up, {part}", seconds[f"nanoGPT, {part}"] / seconds[f"Heed, {part}"], target
            )


if __name__ == "__main__":
    main()
