"""What the training step works with: from a `Start` to a model, an optimizer and a schedule."""

import math
import time
from dataclasses import replace
from typing import Any, NamedTuple, Self

import torch
from torch.optim import Optimizer

from checkpoints.load import assemble, probe, skeleton, weights
from checkpoints.record import Record
from checkpoints.run import Run, State
from common.devices import DTYPES, Hardware
from common.messages import HeedError
from configs import Settings
from configs.commands import Command
from data.corpus import Corpus
from inspection.scoring import total_nats
from model.gpt import GPT
from sampling.verify import randomise
from training import drill
from training.aids import BIGRAM_START, aids_for, start_from_bigrams
from training.optimizer import MuonAdamW
from tuning.training import TrainingHead, has_plain_head

PROBED = 8  # logits at each of as many positions, by which a run knows its network
DECAY = 0.95  # the share of the run over which the rate falls to zero
# After its last validation a run saves, reloads its best weights, samples, plots and exits.
CLOSING_SECONDS = 1.0
CLOSING_PARAMETERS = 1e7  # each this many add a second


class Start(NamedTuple):
    """Nothing that comes after this asks how the run began."""

    record: Record  # with the settings
    corpus: Corpus
    device: torch.device
    hardware: Hardware
    state: State  # the step, and whatever exists already: weights, the optimizer's state


class Job:
    def __init__(self, start: Start, run: Run, command: Command) -> None:
        self.run = run
        self.command = command
        record, self.corpus, self.device, self.hardware, self.state = start
        settings = record.settings
        specimen = fixed_model(settings, run.network)
        self.plain_head = has_plain_head(specimen)
        self.record = replace(
            record,
            **own_parts(command),
            parameters=sum(weight.numel() for weight in specimen.parameters()),
            aids=aids_for(type(specimen), settings, self.device, self.plain_head),
            probe=fingerprint(specimen),
        )
        self.schedule = Schedule(settings, self.state, command.began, self.record.parameters)

    def __deepcopy__(self, _: dict) -> Self:
        """A callback that copies the module, to average its weights, must not copy the corpus."""
        return self

    @property
    def settings(self) -> Settings:
        return self.record.settings

    def first_model(self) -> GPT:
        """On the CPU, so that a seed gives the same first weights for every device."""
        config = self.settings.model
        if self.state.model:
            model = assemble(config, self.state.model, self.run.folder, self.run.network).train()
        else:
            torch.default_generator.manual_seed(self.settings.seed)
            model = (self.run.network or GPT)(config)
            if BIGRAM_START in self.record.aids:
                start_from_bigrams(model, self.corpus)
            if self.settings.copying:
                drill.prepare_embedding(model)
        if self.plain_head:
            model.head.__class__ = TrainingHead
        return model

    def make_optimizer(self, model: GPT) -> Optimizer:
        own = self.command.optimizer
        optimizer: Any = own(model) if own else MuonAdamW(model, self.settings)
        groups = getattr(optimizer, "param_groups", [])
        if set(model.parameters()).isdisjoint(w for group in groups for w in group["params"]):
            raise HeedError("optimizer= must optimize the weights of the model that it is given")
        if self.state.optimizer:
            optimizer.load_state_dict(self.state.optimizer)
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        # A fused optimizer would unscale fp16's gradients itself, but Lightning's wrapper keeps
        # the scale from it. So the scaler does that first.
        optimizer._step_supports_amp_scaling = False
        return optimizer

    def make_scaler(self) -> torch.GradScaler:
        scaler = torch.GradScaler(self.device.type, enabled=self.settings.precision == "fp16")
        if self.state.scaler:
            scaler.load_state_dict(self.state.scaler)
        return scaler

    def seed_dropout(self, rank: int) -> None:
        """By the place in the run, so that a resumed run drops out the same units."""
        seed = hash((self.settings.seed, self.schedule.step, rank))
        torch.default_generator.manual_seed(seed)
        if self.device.type != "cpu":
            torch.get_device_module(self.device).manual_seed(seed)

    def autocast(self) -> torch.autocast:
        precision = self.settings.precision
        return torch.autocast(self.device.type, DTYPES[precision], enabled=precision != "fp32")

    def held_out_score(self, model: GPT, strategy: Any) -> dict[str, float]:
        """Each device scores a share of the text. `strategy` is Lightning's."""
        tokens, size = self.corpus.held_out(self.settings.val_tokens)
        share = slice(strategy.global_rank, None, self.settings.ranks)
        with self.autocast():
            nats = total_nats(model, tokens, opening=self.corpus.opening, share=share)
        part = torch.tensor(nats, device=model.device)
        nats = float(strategy.reduce(part, reduce_op="sum"))
        return {"val_loss": nats / (len(tokens) - 1), "bits_per_byte": nats / size / math.log(2)}


class Schedule:
    """How far a run has come, by steps or by the clock, and the learning rate that follows."""

    def __init__(self, settings: Settings, state: State, began: float, parameters: int) -> None:
        self.settings = settings
        self.step = state.step
        self.trained = state.trained
        self.seconds = state.seconds  # at the last step
        self.origin = began - self.seconds
        self.closing = CLOSING_SECONDS + parameters / CLOSING_PARAMETERS
        self.warm = False  # a command's first step warms up or compiles
        self.signal = 0  # the one that stops the run
        # A clock that ran out stays so, unless the run is given another budget.
        timed_out = settings.minutes and state.timed_out == settings.minutes
        self.progress = 1.0 if timed_out else self.measure()

    def now(self) -> float:
        return time.monotonic() - self.origin

    @property
    def done(self) -> bool:
        return self.progress >= 1

    def every(self, steps: int | None) -> bool:
        return steps is not None and self.step % steps == 0

    def advance(self) -> None:
        """All time between steps counts, so it does not matter where the host waits for a GPU."""
        now = self.now()
        if self.warm:
            self.trained += now - self.seconds
        self.step += 1
        self.seconds = now
        self.warm = True
        self.progress = max(self.progress, self.measure())

    def measure(self) -> float:
        settings = self.settings
        by_steps = self.step / settings.steps
        if not settings.minutes or not self.step:
            return by_steps
        # The last validation is a forward pass, about a third of training on as many tokens.
        validation_steps = settings.val_tokens / (settings.batch * settings.model.context) / 3
        step_seconds = self.trained / max(1, self.step - 1)
        closing = self.closing + (validation_steps + 0.5) * step_seconds
        left = 60 * settings.minutes - self.now() - closing
        return max(by_steps, self.trained / (self.trained + left)) if left > 0 else 1.0

    def rate(self) -> float:
        """As a share of the first learning rate."""
        return min(1.0, max(0.0, 1 - self.progress) / DECAY)

    def state(self) -> State:
        timed_out = self.done and self.step < self.settings.steps
        minutes = self.settings.minutes if timed_out else None
        return State(self.step, self.now(), self.trained, minutes, self.settings.weight_decay)


def own_parts(command: Command) -> dict:
    """A run stores the names of what the caller has brought, never the code."""
    network = None if command.network in (None, GPT) else command.network.__name__
    return {"network": network, "optimizer": command.optimizer and "custom"}


def fingerprint(model: GPT) -> list[float]:
    logits = probe(model)[-PROBED:, :PROBED].nan_to_num(0, 0, 0)
    return logits.sum(1).double().round(decimals=5).tolist()


def fixed_model(settings: Settings, network: type[GPT] | None) -> GPT:
    """The network with the same random weights whatever the seed, to see what it computes."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)  # for its buffers
        shapes = weights(skeleton(settings.model, network))
        tensors = {name: torch.empty(x.shape) if x.is_meta else x for name, x in shapes.items()}
        return randomise(assemble(settings.model, tensors, "the network", network))
