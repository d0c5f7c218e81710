"""The callback between optimizer steps: it watches the loss, the clock and signals, and stops."""

import math
import signal
import threading
import time
from contextlib import ExitStack
from typing import Any

import lightning
import torch
from torch import Tensor

from configs.messages import HeedError
from configs.progress import progress_bar
from model.training.module import Learner
from model.training.recorder import Recorder

LOG_EVERY = 10  # steps; reading a loss makes the host wait for the GPU
SAVE_SECONDS = 240
SNAPSHOTS = [1 / 243, 1 / 81, 1 / 27, 1 / 9, 1 / 3]  # shares of the run; its end is the sixth
SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


class Supervisor(lightning.Callback):
    """Every rank makes the same decisions here. Only rank 0 has a recorder."""

    def __init__(self, learner: Learner, recorder: Recorder | None, cleanup: ExitStack) -> None:
        self.learner, self.recorder, self.cleanup = learner, recorder, cleanup
        self.received = self.signal = 0  # by this rank, and as agreed among all
        self.failure: HeedError | None = None
        self.losses: list[Tensor] = []

    def on_train_start(self, trainer: lightning.Trainer, _: Any) -> None:
        # Lightning's own handlers stop in mid-step and do not save.
        if threading.current_thread() is threading.main_thread():
            for number in SIGNALS:
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    previous = signal.signal(number, lambda n, _: setattr(self, "received", n))
                    if number != signal.SIGTERM:  # Lightning puts that one back itself
                        self.cleanup.callback(signal.signal, number, previous)
        schedule = self.learner.schedule
        self.advance_bar = self.cleanup.enter_context(progress_bar("training", 1.0))
        self.shown = 0.0
        trainer.should_stop = schedule.progress >= 1  # a finished run, resumed
        if schedule.step == 0:
            self.record(validate=bool(self.learner.settings.init), snapshot=True, resumable=True)
        if trainer.should_stop and self.recorder and self.recorder.best == math.inf:
            self.record(validate=True, snapshot=True, resumable=True)  # its budget was cut short
        self.saved = schedule.now()
        self.logged = schedule.trained
        self.tick = time.monotonic()

    def on_train_batch_end(
        self, trainer: lightning.Trainer, _: Any, output: Any, batch: Any, index: int
    ) -> None:
        self.losses.append(output["loss"])  # already divided by the accumulation
        if (index + 1) % trainer.accumulate_grad_batches:
            return
        settings, schedule = self.learner.settings, self.learner.schedule
        facts = [schedule.now(), time.monotonic() - self.tick, self.received, bool(self.failure)]
        facts.append(self.recorder.save_seconds if self.recorder else 0)
        if trainer.world_size > 1:
            mine = torch.tensor(facts, dtype=torch.float64, device=self.learner.device)
            facts = trainer.strategy.reduce(mine, reduce_op="max").tolist()
        seconds, spent, received, failed, schedule.saving = facts
        before, rate, self.signal = schedule.progress, schedule.rate(), int(received)
        schedule.advance(seconds, spent)

        step, done = schedule.step, schedule.progress >= 1
        validate = done or step % settings.eval_every == 0
        snapshot = done or any(before < share <= schedule.progress for share in SNAPSHOTS)
        due = settings.save_every and step % settings.save_every == 0
        save = bool(validate or due or self.signal or seconds - self.saved > SAVE_SECONDS)
        self.tick = time.monotonic()
        if not failed and (save or snapshot or step % LOG_EVERY == 0):
            failed = not self.log_loss(trainer, rate)
        if (save or snapshot) and not failed:
            self.record(validate, snapshot, save)
            self.saved, self.tick = seconds if save else self.saved, time.monotonic()
            self.logged = schedule.trained
        trainer.should_stop = bool(done or self.signal or failed)

    def log_loss(self, trainer: lightning.Trainer, rate: float) -> bool:
        """False if training has diverged."""
        settings, schedule = self.learner.settings, self.learner.schedule
        mine = torch.stack(self.losses).float().view(-1, trainer.accumulate_grad_batches).sum(1)
        losses, self.losses = trainer.strategy.reduce(mine).tolist(), []
        for step, loss in enumerate(losses, schedule.step - len(losses) + 1):
            if not loss < 5 * math.log(settings.model.vocab):  # five times worse than guessing
                self.failure = self.failure or diverged(step, settings.lr)
                return False
        waited = schedule.trained + time.monotonic() - self.tick  # a GPU has only now caught up
        speed = len(losses) * schedule.tokens_per_step / max(1e-9, waited - self.logged)
        self.logged, loss = waited, sum(losses) / len(losses)
        status = f"step {schedule.step:,}  loss {loss:.3f}  {speed:,.0f} tokens/s"
        self.advance_bar(schedule.progress - self.shown, status)
        self.shown = schedule.progress
        if self.recorder:
            self.attempt(self.recorder.log, {"loss": loss, "lr": rate, "tokens_per_second": speed})
        return True

    def record(self, validate: bool, snapshot: bool, resumable: bool) -> None:
        if self.recorder:
            self.attempt(self.recorder.checkpoint, validate, snapshot, resumable)

    def attempt(self, action: Any, *arguments: Any) -> None:
        """A failure waits for the next step, so that all ranks stop together."""
        try:
            if not self.failure:
                action(*arguments)
        except HeedError as error:
            self.failure = error
        except FloatingPointError:
            self.failure = diverged(self.learner.schedule.step, self.learner.settings.lr)

    def on_train_end(self, trainer: lightning.Trainer, _: Any) -> None:
        trainer.strategy.barrier()


def diverged(step: int, lr: float) -> HeedError:
    return HeedError(
        f"training diverged at step {step}; the run keeps its last good weights. "
        f"Start again with an --lr below {lr:g}"
    )
