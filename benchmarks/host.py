"""The Python around a training step, which is what a GPU waits for when the model is small.

A step has 64 x 256 tokens, with BPE dropout. The loss is replaced by a trivial function, and the
four layers are so narrow that the optimizer's arithmetic is negligible too.
"""

import argparse
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from lightning import Callback

import heed
from benchmarks.common import verdict

SHAPE = {"layers": 4, "width": 8, "heads": 2, "context": 256}
STEPS = 1500
GROUP = 50  # steps that are timed together, so that work done every few steps counts too
TARGET_MS = 1.15  # on an AMD EPYC (Zen 5)


class Timer(Callback):
    def on_train_start(self, trainer: Any, module: Any) -> None:
        self.times: list[float] = []
        self.gradients = {weight: torch.ones_like(weight) for weight in module.parameters()}

    def on_train_batch_start(self, *_: Any) -> None:
        self.times.append(time.thread_time())

    def trivial_loss(self, *_: Any) -> torch.Tensor:
        for weight, gradient in self.gradients.items():
            weight.grad = gradient
        return torch.ones((), requires_grad=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    text = parser.parse_args().text
    torch.set_num_threads(1)
    timer = Timer()
    settings: dict[str, Any] = {"steps": STEPS, "batch": 64, "vocab": 1024, "bpe_dropout": 0.3}
    settings |= {"device": "cpu", "precision": "fp32", "eval_every": STEPS, "model": SHAPE}
    with tempfile.TemporaryDirectory() as out, patch("train.next_token_loss", timer.trivial_loss):
        heed.train(text, out=out, callbacks=timer, **settings)
    seconds = statistics.median(end - start for start, end in pairwise(timer.times[::GROUP]))
    verdict("milliseconds for a step", 1e3 * seconds / GROUP, TARGET_MS, at_most=True)


if __name__ == "__main__":
    main()
