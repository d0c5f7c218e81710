"""What happens between optimizer steps. Every rank decides alike, and rank 0 writes."""

import math
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from lightning import Callback, Trainer
from torch import Tensor, distributed

from checkpoints.run import Run
from common.messages import HeedError, notice, progress_bar
from inspection.heads import head_scores, rounded

LOG_EVERY = 10  # steps; reading a loss makes the host wait for the GPU
SAVE_SECONDS = 240
SNAPSHOTS = [1 / 243, 1 / 81, 1 / 27, 1 / 9, 1 / 3]  # shares of the run, beside its start and end
SMALL, MORE_SNAPSHOTS = 2e7, [1 / 5, 1 / 2, 2 / 3]  # where the parameters are few enough
SIGNALS = [signal.Signals[n] for n in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, n)]


class StepCallback(Callback):
    """`module` is train.py's TrainingModule."""

    def on_step(self, trainer: Trainer, module: Any) -> None:
        raise NotImplementedError

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        if (index + 1) % trainer.accumulate_grad_batches == 0:
            self.on_step(trainer, module)

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        # Over the CPU: a message through the GPUs would make the host wait for them.
        self.group = distributed.new_group(backend="gloo") if trainer.world_size > 1 else None

    def largest(self, number: float) -> float:
        """Over the ranks."""
        if not self.group:
            return number
        shared = torch.tensor(number, dtype=torch.float64)
        distributed.all_reduce(shared, distributed.ReduceOp.MAX, self.group)
        return shared.item()


class Clock(StepCallback):
    """Moves the schedule on by rank 0's clock, and ends the run."""

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop = module.schedule.done  # a finished run, resumed

    def on_train_batch_start(self, trainer: Trainer, module: Any, batch: Any, index: int) -> None:
        if index % trainer.accumulate_grad_batches == 0:
            self.began = time.monotonic()

    def on_step(self, trainer: Trainer, module: Any) -> None:
        schedule, spent = module.schedule, time.monotonic() - self.began
        seconds = self.largest(schedule.now() if trainer.is_global_zero else 0)
        schedule.advance(seconds, self.largest(spent))
        trainer.should_stop |= schedule.done


class Signals(StepCallback):
    """Lets a step finish before a signal stops the run. Lightning's handlers stop in mid-step."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.cleanup = cleanup
        self.received = self.agreed = 0  # by this rank, and among all

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if threading.current_thread() is not threading.main_thread():
            return
        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                previous = signal.signal(number, lambda n, _: setattr(self, "received", n))
                if number != signal.SIGTERM:  # Lightning puts that one back itself
                    self.cleanup.callback(signal.signal, number, previous)

    def on_step(self, trainer: Trainer, module: Any) -> None:
        if number := int(self.largest(self.received)):
            self.agreed, trainer.should_stop = number, True
            if not module.schedule.validates:  # Lightning would validate once more
                trainer.limit_val_batches = 0


class Recorder(StepCallback):
    """Writes the run: its metrics, its weights, and the state that a resume needs."""

    def __init__(self, run: Run, signals: Signals, cleanup: ExitStack) -> None:
        self.run, self.signals, self.losses = run, signals, list[Tensor]()
        self.advance_bar = cleanup.enter_context(progress_bar("training", 1.0))
        self.progress = self.shown = 0.0
        self.snapshot_due = False

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        super().on_fit_start(trainer, module)
        schedule, saved = module.schedule, self.run.checkpoints() if trainer.is_global_zero else {}
        self.best = trainer.strategy.broadcast(saved.get("best", {}).get("bits_per_byte", math.inf))
        self.progress, self.saved_at, self.saved_step = schedule.progress, schedule.seconds, -1
        self.snapshot_due = not schedule.step
        small = sum(weight.numel() for weight in module.parameters()) < SMALL
        self.shares = SNAPSHOTS + (MORE_SNAPSHOTS if small else [])
        # A fine-tune's first weights compete for `best`; a run cut short may have none yet.
        if self.best == math.inf and (
            schedule.done or (schedule.settings.init and not schedule.step)
        ):
            trainer.num_sanity_val_steps = math.inf

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        if self.snapshot_due:
            self.save(trainer, module, {})
        self.timed_from = time.monotonic()

    def on_train_batch_end(
        self, trainer: Trainer, module: Any, outputs: Any, batch: Any, index: int
    ) -> None:
        self.losses.append(outputs["loss"])  # already divided by the accumulation
        super().on_train_batch_end(trainer, module, outputs, batch, index)

    def on_step(self, trainer: Trainer, module: Any) -> None:
        schedule, every = module.schedule, module.settings.save_every
        self.snapshot_due = any(self.progress < share <= schedule.progress for share in self.shares)
        self.progress = schedule.progress
        overdue = schedule.seconds - self.saved_at > SAVE_SECONDS
        due = overdue or (every and schedule.step % every == 0) or self.snapshot_due
        if due or schedule.validates or trainer.should_stop or schedule.step % LOG_EVERY == 0:
            self.log_loss(trainer, module)
        if due and not schedule.validates:  # a validation saves when it has its score
            self.save(trainer, module, {})

    def on_validation_end(self, trainer: Trainer, module: Any) -> None:
        step, bits = module.schedule.step, module.score["bits_per_byte"]
        if not math.isfinite(bits):
            raise diverged(step, module)
        notice(f"step {step:,}: {bits:.3f} bits per byte on held-out text")
        self.snapshot_due |= module.schedule.done or (
            trainer.should_stop and not self.signals.agreed
        )
        self.save(trainer, module, module.score)

    def on_train_end(self, trainer: Trainer, module: Any) -> None:
        if self.signals.agreed and self.saved_step != module.schedule.step:
            self.save(trainer, module, {})

    def log_loss(self, trainer: Trainer, module: Any) -> None:
        schedule = module.schedule
        steps = torch.stack(self.losses).float().view(-1, trainer.accumulate_grad_batches).sum(1)
        losses, self.losses = trainer.strategy.reduce(steps).tolist(), []
        for step, loss in enumerate(losses, schedule.step - len(losses) + 1):
            if not loss < 5 * math.log(module.settings.model.vocab):  # far worse than guessing
                raise diverged(step, module)
        seconds = time.monotonic() - self.timed_from  # a GPU has only now caught up
        loss, speed = sum(losses) / len(losses), len(losses) * schedule.tokens_per_step / seconds
        status = f"step {schedule.step:,}  loss {loss:.3f}  {speed:,.0f} tokens/s"
        self.advance_bar(schedule.progress - self.shown, status)
        rate = trainer.optimizers[0].param_groups[0]["lr"]
        values = {"loss": loss, "lr": float(rate), "tokens_per_second": speed}
        module.log_dict(values | {"step": float(schedule.step)})
        on_rank_zero(trainer, lambda: self.log_line(module, values))
        self.shown, self.timed_from = schedule.progress, time.monotonic() - 1e-9

    def log_line(self, module: Any, values: dict[str, Any]) -> None:
        schedule = module.schedule
        self.run.log({"step": schedule.step, "seconds": round(schedule.now(), 3)} | values)

    def save(self, trainer: Trainer, module: Any, score: dict[str, float]) -> None:
        schedule, names = module.schedule, ["last"]
        if not torch.stack([weight.norm() for weight in module.parameters()]).isfinite().all():
            raise diverged(schedule.step, module)
        if score.get("bits_per_byte", math.inf) < self.best:
            self.best = score["bits_per_byte"]
            names.append("best")
        if self.snapshot_due:
            names.append(f"step-{schedule.step:06d}")
        if score or self.snapshot_due:
            on_rank_zero(trainer, lambda: self.log_heads(trainer, module, score))
        began = time.monotonic()
        on_rank_zero(trainer, lambda: self.write(trainer, module, names, score))
        schedule.saving = self.largest(time.monotonic() - began)
        self.saved_at, self.saved_step, self.snapshot_due = schedule.seconds, schedule.step, False
        self.timed_from = time.monotonic() - 1e-9

    def log_heads(self, trainer: Trainer, module: Any, score: dict[str, float]) -> None:
        counts, text = torch.from_numpy(module.corpus.counts), module.corpus.val[:512].tolist()
        heads = head_scores(module.model, counts, torch.tensor(text))
        self.log_line(module, score | {"heads": rounded(heads)})
        best = {f"heads/{role}": scores.max().item() for role, scores in heads.items()}
        # Lightning keeps the score of a validation before the first step from its loggers.
        for logger in trainer.loggers:
            logger.log_metrics(
                (score if trainer.sanity_checking else {}) | best, module.schedule.step
            )

    def write(
        self, trainer: Trainer, module: Any, names: list[str], score: dict[str, float]
    ) -> None:
        """The state goes last: a crash before it only means that some steps are taken again."""
        self.run.save_weights(names, module.model, step=module.schedule.step, **score)
        state = module.schedule.state() | {
            "model": module.model.state_dict(),
            "optimizer": trainer.optimizers[0].state_dict(),
            "scaler": trainer.precision_plugin.state_dict(),
        }
        self.run.save_state(state)


def on_rank_zero(trainer: Trainer, action: Callable[[], None]) -> None:
    """If it fails, as on a full disk, every rank stops with it."""
    failure = None
    try:
        if trainer.is_global_zero:
            action()
    except HeedError as error:
        failure = error
    if failure := trainer.strategy.broadcast(failure):
        raise failure


def diverged(step: int, module: Any) -> HeedError:
    remedy = "a lower rate" if module.parts.optimizer else f"an --lr below {module.settings.lr:g}"
    return HeedError(
        f"training diverged at step {step}; the run keeps its last good weights. "
        f"Start again with {remedy}"
    )
