"""What happens between steps. Every rank decides alike, and rank 0 writes.

`module` is train.py's TrainingModule.
"""

import math
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor

from common.messages import HeedError, notice, progress_bar
from configs.stored import scored_on
from inspection.heads import head_scores, rounded
from training.batches import Batch
from training.job import Job

LOG_EVERY = 10  # steps; reading a loss makes the host wait for the GPU
SAVE_SECONDS = 240
SNAPSHOTS = [1 / 243, 1 / 81, 1 / 27, 1 / 9, 1 / 5, 1 / 3, 1 / 2, 2 / 3, 1]  # shares of the run
LARGE = 2e7  # parameters; a fine-tune of more takes no snapshots, which would fill the disk
DIVERGED = 5  # times the loss of guessing
SIGNALS = [
    getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)
]


class Clock(Callback):
    """Moves the schedule on, and ends the run. A signal waits until the step is finished."""

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self.job, self.cleanup = job, cleanup
        self.received = 0

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop = self.job.schedule.done  # a finished run, resumed
        for number in SIGNALS if threading.current_thread() is threading.main_thread() else ():
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                previous = signal.signal(number, lambda n, _: setattr(self, "received", n))
                if number != signal.SIGTERM:  # Lightning puts that one back itself
                    self.cleanup.callback(signal.signal, number, previous)

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Batch, *_: Any) -> None:
        module.model.head.candidates = batch.candidates
        self.drilling = batch.drilling
        # Seeded by its place in the run, so that a resumed run drops out the same units.
        seed = hash((self.job.settings.seed, self.job.schedule.step, trainer.global_rank))
        torch.default_generator.manual_seed(seed)
        if module.device.type != "cpu":
            torch.get_device_module(module.device).manual_seed(seed)

    def on_before_optimizer_step(self, trainer: Trainer, module: Any, *_: Any) -> None:
        if self.drilling:  # random tokens would only spoil what the embedding knows of the text
            module.model.embedding.weight.grad = None

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        job = self.job
        job.schedule.advance()
        job.schedule.signal = self.received
        if trainer.world_size > 1:  # rank 0's clock, and any rank's signal
            received = torch.tensor(self.received, device=module.device)
            job.schedule.signal = int(trainer.strategy.reduce(received, reduce_op="max"))
            job.schedule = trainer.strategy.broadcast(job.schedule)
        trainer.should_stop |= job.schedule.done or bool(job.schedule.signal)


class Recorder(Callback):
    """Decides when to validate, and writes the metrics, the weights and the state for a resume."""

    def __init__(self, job: Job, cleanup: ExitStack) -> None:
        self.job = job
        self.losses: list[Tensor] = []
        self.advance_bar = cleanup.enter_context(progress_bar("training", 1.0))

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        self.trainer, self.module = trainer, module
        job, schedule = self.job, self.job.schedule
        best = job.run.checkpoints().get("best", {}) if trainer.is_global_zero else {}
        self.best = trainer.strategy.broadcast(best.get("bits_per_byte", math.inf))
        self.progress, self.saved_at = schedule.progress, schedule.seconds
        large = sum(weight.numel() for weight in module.parameters()) > LARGE
        self.snapshots = not (job.settings.init and large)
        self.snapshot_due = not schedule.step
        # A fine-tune's first weights compete for `best`; a run cut short may have no score yet.
        if self.best == math.inf and (schedule.done or job.settings.init and not schedule.step):
            self.save(job.held_out_score(module.model, trainer.strategy))
        elif self.snapshot_due:
            self.save({})
        self.timed_from = time.monotonic()

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        schedule, settings = self.job.schedule, self.job.settings
        self.losses.append(outputs["loss"])
        ending = schedule.done or trainer.should_stop and not schedule.signal
        validates = ending or schedule.step % settings.eval_every == 0
        trainer.limit_val_batches = int(validates)
        passed = any(self.progress < share <= schedule.progress for share in SNAPSHOTS)
        self.snapshot_due = self.snapshots and (passed or ending)
        self.advance_bar(schedule.progress - self.progress, getattr(self, "status", " "))
        self.progress = schedule.progress
        saves = (
            self.snapshot_due or schedule.signal or schedule.seconds > self.saved_at + SAVE_SECONDS
        )
        saves = saves or schedule.step % (settings.save_every or math.inf) == 0
        if saves or validates or schedule.step % LOG_EVERY == 0:
            self.log_loss()
        if saves and not validates:  # a validation saves when it has its score
            self.save({})

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        self.snapshot_due |= self.snapshots and trainer.should_stop and not self.job.schedule.signal
        self.save(module.score)

    def log_loss(self) -> None:
        job, step = self.job, self.job.schedule.step
        losses = self.trainer.strategy.reduce(torch.stack(self.losses)).tolist()
        self.losses.clear()
        for number, loss in enumerate(losses, step - len(losses) + 1):
            self.require(loss < DIVERGED * math.log(job.settings.model.vocab), number)
        seconds = max(1e-9, time.monotonic() - self.timed_from)  # a GPU has only now caught up
        loss, speed = sum(losses) / len(losses), len(losses) * job.record["step_tokens"] / seconds
        self.status = f"step {step:,}  loss {loss:.3f}  {speed:,.0f} tokens/s"
        rate = float(self.trainer.optimizers[0].param_groups[0]["lr"])
        values = {"loss": loss, "lr": rate, "tokens_per_second": speed}
        self.module.log_dict(values, logger=False)  # for the user's callbacks
        self.on_rank_zero(lambda: self.publish(values, values))

    def publish(self, line: dict[str, Any], numbers: dict[str, float]) -> None:
        """A line for metrics.jsonl, and numbers for Lightning's loggers."""
        schedule = self.job.schedule
        self.job.run.log({"step": schedule.step, "seconds": round(schedule.now(), 3)} | line)
        for logger in self.trainer.loggers:
            logger.log_metrics(numbers, schedule.step)

    def save(self, score: dict[str, float]) -> None:
        schedule, began = self.job.schedule, time.monotonic()
        size = torch.stack([weight.norm() for weight in self.module.parameters()]).sum().item()
        self.require(math.isfinite(size + sum(score.values())), schedule.step)
        names = ["last"] if schedule.step or not score else []
        if score:
            bits = score["bits_per_byte"]
            notice(
                f"step {schedule.step:,}: {bits:.3f} bits per byte on {scored_on(self.job.record)}"
            )
            names += ["best"] * (bits < self.best)
            self.best = min(self.best, bits)
        names += [f"step-{schedule.step:06d}"] * (self.snapshot_due and self.snapshots)
        self.on_rank_zero(lambda: self.write(names, score))
        schedule.saving = time.monotonic() - began
        self.saved_at = schedule.seconds

    def write(self, names: list[str], score: dict[str, float]) -> None:
        """The state goes last: a crash before it only means that some steps are taken again."""
        job, model = self.job, self.module.model
        if score or self.snapshot_due:
            text = torch.tensor(job.corpus.val[:512].tolist())
            heads = head_scores(model, torch.from_numpy(job.corpus.counts), text)
            best = {f"heads/{role}": scores.max().item() for role, scores in heads.items()}
            self.publish(score | {"heads": rounded(heads)}, score | best)
        job.run.save_weights(names, model, step=job.schedule.step, **score)
        if job.schedule.step:
            parts = {
                "model": model,
                "optimizer": self.trainer.optimizers[0],
                "scaler": self.module.scaler,
            }
            state = {name: part.state_dict() for name, part in parts.items()}
            job.run.save_state(job.schedule.state() | state)

    def on_rank_zero(self, action: Callable[[], None]) -> None:
        """If it fails, as on a full disk, every rank stops with it."""
        failure = None
        try:
            if self.trainer.is_global_zero:
                action()
        except HeedError as error:
            failure = error
        if failure := self.trainer.strategy.broadcast(failure):
            raise failure
        self.timed_from = time.monotonic()  # writing is no part of tokens/s

    def require(self, sound: bool, step: int) -> None:
        if not sound:
            raise HeedError(
                f"training diverged at step {step}, and no weights from then on are saved; "
                "start again with a lower --lr, or a lower rate in your own optimizer"
            )
