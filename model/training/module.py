"""The LightningModule: which batch comes next, its loss, and the rate to learn at."""

import itertools
from collections.abc import Iterator
from typing import Any

import lightning
import torch
import torch.nn.functional as F
from torch import Tensor

from configs.messages import HeedError
from configs.settings import Settings
from data.batches import Windows
from data.corpus import Corpus
from model.gpt import GPT
from model.training.optimizer import MuonAdamW
from model.training.schedule import Schedule


def next_token_loss(model: GPT, inputs: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


class Learner(lightning.LightningModule):
    """`start` holds the first weights, and on resume the rest of the saved state."""

    def __init__(
        self, settings: Settings, corpus: Corpus, start: dict[str, Any], began: float
    ) -> None:
        super().__init__()
        self.settings, self.corpus, self.start, self.began = settings, corpus, start, began

    def setup(self, stage: str) -> None:
        # Every rank follows rank 0's plan, whatever its own hardware would have suggested.
        mine = self.corpus.text, self.corpus.tokenizer.digest
        agreed = self.trainer.strategy.broadcast((self.settings, self.start, mine))
        self.settings, self.start, theirs = agreed
        if mine != theirs:
            raise HeedError("the nodes prepared different tokens; give them the same sources")
        settings = self.settings
        torch.manual_seed(settings.seed)
        self.model = GPT(settings.model)
        if "model" in self.start:
            self.model.load_state_dict(self.start.pop("model"))
        self.schedule = Schedule(settings, self.start, self.began)
        self.share = settings.batch // self.trainer.world_size
        self.micro = max(n for n in range(1, settings.micro_batch + 1) if self.share % n == 0)
        self.trainer.accumulate_grad_batches = self.share // self.micro
        # The loss is inside the compiled graph, so the logits never reach memory in fp32.
        self.loss = (
            torch.compile(next_token_loss, dynamic=False) if settings.compile else next_token_loss
        )

    def train_dataloader(self) -> Iterator[Tensor]:
        """One endless epoch. Lightning fetches a batch ahead, while a GPU works on the last."""
        settings = self.settings
        windows = Windows(self.corpus.train, settings.model.context, settings.seed)
        pin = self.trainer.strategy.root_device.type == "cuda"
        for step in itertools.count(self.schedule.step):
            first = step * settings.batch + self.global_rank * self.share
            for index in range(first, first + self.share, self.micro):
                batch = torch.from_numpy(windows.take(index, self.micro))
                yield batch.pin_memory() if pin else batch

    def training_step(self, batch: Tensor, index: int) -> Tensor:
        if self.settings.model.dropout:  # a resumed run must drop the same units
            micro = index % self.trainer.accumulate_grad_batches
            torch.manual_seed(
                hash((self.settings.seed, self.schedule.step, self.global_rank, micro))
            )
        inputs = batch[:, :-1].reshape(-1, self.schedule.context())
        return self.loss(self.model, inputs, batch[:, 1:])

    def configure_optimizers(self) -> MuonAdamW:
        self.optimizer = MuonAdamW(self.model, self.settings)
        if "optimizer" in self.start:
            self.optimizer.load_state_dict(self.start.pop("optimizer"))
            if self.start["scaler"]:
                self.trainer.precision_plugin.load_state_dict(self.start["scaler"])
        return self.optimizer

    def on_before_optimizer_step(self, optimizer: Any) -> None:
        self.optimizer.set_rate(self.schedule.rate())

    def state(self) -> dict[str, Any]:
        """All that a resume needs, as tensors and plain values."""
        return self.schedule.state() | {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "scaler": self.trainer.precision_plugin.state_dict(),
        }
