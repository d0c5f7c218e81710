"""All that the training step works with, and how a model, an optimizer and a score come from it."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from lightning import Trainer
from torch.optim import Optimizer

from checkpoints.run import Run, assemble
from common.devices import DTYPES
from common.messages import HeedError
from configs.settings import Settings
from configs.stored import Record
from data.corpus import Corpus
from inspection.scoring import total_nats
from model.gpt import GPT
from training import drill
from training.aids import start_from_bigrams
from training.optimizer import MuonAdamW
from training.schedule import Schedule


@dataclass
class Job:
    run: Run
    settings: Settings
    corpus: Corpus
    schedule: Schedule
    state: dict  # the first weights of a fine-tune, or all that a resumed run has saved
    device: torch.device
    record: Record  # for config.yaml
    optimizer: Callable | None  # the user's own

    @property
    def opening(self) -> int | None:
        """With --lines, the token before each item."""
        return self.corpus.tokenizer.opening if self.settings.lines else None

    def first_model(self) -> GPT:
        """On the CPU, so that a seed gives the same first weights for every device."""
        if "model" in self.state:
            saved = self.state.pop("model")
            return assemble(self.settings.model, saved, self.run.folder, self.run.network).train()
        torch.default_generator.manual_seed(self.settings.seed)
        model = (self.run.network or GPT)(self.settings.model)
        if "bigram start" in self.record["aids"]:
            start_from_bigrams(model, self.corpus)
        if self.settings.copying:
            drill.prepare_embedding(model)
        return model

    def make_optimizer(self, model: GPT) -> Optimizer:
        optimizer = self.optimizer(model) if self.optimizer else MuonAdamW(model, self.settings)
        groups = getattr(optimizer, "param_groups", [])
        if set(model.parameters()).isdisjoint(w for group in groups for w in group["params"]):
            raise HeedError("optimizer= must optimize the weights of the model that it is given")
        if "optimizer" in self.state:
            optimizer.load_state_dict(self.state.pop("optimizer"))
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        # A fused optimizer would unscale fp16's gradients itself, but Lightning's wrapper keeps
        # the scale from it. So the scaler does that first.
        optimizer._step_supports_amp_scaling = False  # type: ignore[union-attr]
        return optimizer

    def make_scaler(self) -> torch.GradScaler:
        scaler = torch.GradScaler(self.device.type, enabled=self.settings.precision == "fp16")
        if self.state.get("scaler"):
            scaler.load_state_dict(self.state["scaler"])
        return scaler

    def autocast(self) -> torch.autocast:
        precision = self.settings.precision
        return torch.autocast(self.device.type, DTYPES[precision], enabled=precision != "fp32")

    def held_out_score(self, model: GPT, trainer: Trainer) -> dict[str, float]:
        """Each device scores a share of the text."""
        tokens, size = self.corpus.held_out(self.settings.val_tokens)
        share = slice(trainer.global_rank, None, trainer.world_size)
        with self.autocast():
            nats = total_nats(model, tokens, opening=self.opening, share=share)
        part = torch.tensor(nats, device=model.device)
        nats = float(trainer.strategy.reduce(part, reduce_op="sum"))
        return {"val_loss": nats / (len(tokens) - 1), "bits_per_byte": nats / size / math.log(2)}
