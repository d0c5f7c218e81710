"""What happens between steps. Every rank decides alike, and rank 0 writes.

`module` is train.py's TrainingModule.
"""

import io
import math
import signal
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Callback, Checkpoint
from torch.utils._pytree import tree_map_only

from checkpoints.load import probe, weights
from common.messages import HeedError, notice, notice_once, progress_bar
from inspection.heads import head_scores, rounded

LOG_EVERY = 10  # steps; reading a loss makes the host wait for the GPU
SAVE_SECONDS = 240
SNAPSHOTS = [1 / 243, 1 / 81, 1 / 27, 1 / 9, 1 / 5, 1 / 3, 1 / 2, 2 / 3]  # shares of the run
LARGE = 2e7  # parameters; a fine-tune of more takes no snapshots, which would fill the disk
CLOSING_SAVES = 4  # a fine-tune's closing work takes about this many times its first save
DIVERGED = 5  # times the loss of guessing
HEAD_TOKENS = 512  # of held-out text, on which the heads are scored
SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]


class Clock(Callback):
    """Moves the schedule on, and ends the run. A signal waits until the step is finished."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.cleanup = cleanup
        self.received = 0

    def receive(self, number: int, _: Any) -> None:
        self.received = number

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        trainer.should_stop = module.job.schedule.done  # a finished run, resumed
        if threading.current_thread() is not threading.main_thread():
            return
        for number in SIGNALS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                previous = signal.signal(number, self.receive)
                if number != signal.SIGTERM:  # Lightning puts that one back itself
                    self.cleanup.callback(signal.signal, number, previous)

    def on_train_batch_end(self, trainer: Trainer, module: Any, *_: Any) -> None:
        schedule = module.job.schedule
        schedule.advance()
        schedule.signal = self.received
        if trainer.world_size > 1:  # any rank's signal, and rank 0's clock
            received = torch.tensor(self.received, device=module.device)
            schedule.signal = int(trainer.strategy.reduce(received, reduce_op="max"))
            clock = schedule.progress, schedule.seconds
            schedule.progress, schedule.seconds = trainer.strategy.broadcast(clock)
        if schedule.done or schedule.signal:
            trainer.should_stop = True


class Recorder(Checkpoint):
    """Decides when to validate, and writes the metrics, the weights and the state for a resume.

    Lightning calls a `Checkpoint` after other callbacks, so this sees what those have done.
    """

    def __init__(self, cleanup: ExitStack) -> None:
        self.advance_bar = cleanup.enter_context(progress_bar("training", 1.0))
        self.shown = 0.0
        self.status = ""
        self.losses: list[torch.Tensor] = []

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        """Lightning's count of steps and the user's callbacks go on from the saved state too."""
        self.trainer = trainer
        self.module = module
        self.job = job = module.job
        self.schedule = job.schedule
        steps = trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress
        steps.total.completed = job.state.step
        for callback in job.command.callbacks:
            if checkpoint := job.state.callbacks.get(callback.state_key):
                callback.on_load_checkpoint(trainer, module, checkpoint)
                callback.load_state_dict(checkpoint["own"])

    def on_train_start(self, trainer: Trainer, module: Any) -> None:
        job = self.job
        schedule = self.schedule
        best = job.run.checkpoints().get("best", {})
        self.best = trainer.strategy.broadcast(best.get("bits_per_byte", math.inf))
        self.restart_timers()
        # First weights that were given compete for `best`; a run cut short may have no score yet.
        given = job.state.model and not schedule.step
        if self.best == math.inf and (given or schedule.done):
            score = job.held_out_score(module.model, trainer.strategy)
            began = time.monotonic()
            self.save(score)
            schedule.closing = max(schedule.closing, CLOSING_SAVES * (time.monotonic() - began))
        elif not schedule.step:
            self.save({})

    def restart_timers(self) -> None:
        self.saved_progress = self.schedule.progress
        self.save_by = self.schedule.seconds + SAVE_SECONDS
        self.timed_from = time.monotonic()  # validating and saving are no part of tokens/s

    def ending(self) -> bool:
        """For good: the budget is spent, or one of the user's callbacks has stopped the run."""
        return self.schedule.done or (self.trainer.should_stop and not self.schedule.signal)

    def snapshot_due(self) -> bool:
        if self.job.settings.init and self.job.record.parameters > LARGE:
            return False
        passed = any(self.saved_progress < share <= self.schedule.progress for share in SNAPSHOTS)
        return passed or self.ending() or not self.schedule.step

    def on_train_batch_end(self, trainer: Trainer, module: Any, outputs: Any, *_: Any) -> None:
        schedule = self.schedule
        settings = self.job.settings
        self.losses.append(outputs["loss"])
        validates = self.ending() or schedule.every(settings.eval_every)
        trainer.limit_val_batches = int(validates)
        overdue = schedule.every(settings.save_every) or schedule.seconds > self.save_by
        saves = overdue or schedule.signal or self.snapshot_due()
        if saves or validates or schedule.every(LOG_EVERY):
            self.log_loss()
        if saves and not validates:  # a validation saves when it has its score
            self.save({})
        self.advance_bar(schedule.progress - self.shown, f"step {schedule.step:,}  {self.status}")
        self.shown = schedule.progress

    def on_validation_batch_end(self, trainer: Trainer, module: Any, score: Any, *_: Any) -> None:
        """A callback that averages weights has put them in for now: these are what was scored."""
        self.save_weights(score)

    def on_validation_end(self, *_: Any) -> None:
        self.save_state()

    def log_loss(self) -> None:
        step = self.schedule.step
        losses = self.trainer.strategy.reduce(torch.stack(self.losses)).tolist()
        self.losses.clear()
        for number, loss in enumerate(losses, step - len(losses) + 1):
            require(loss < DIVERGED * math.log(self.job.settings.model.vocab), number)
        seconds = max(1e-9, time.monotonic() - self.timed_from)  # a GPU has only now caught up
        self.timed_from += seconds
        values = {
            "loss": sum(losses) / len(losses),
            "lr": float(self.trainer.optimizers[0].param_groups[0]["lr"]),
            "tokens_per_second": len(losses) * self.job.record.step_tokens / seconds,
        }
        speed = values["tokens_per_second"]
        self.status = f"loss {values['loss']:.3f}  {speed:,.0f} tokens/s"
        # For the user's callbacks. `log_dict` would take as long as several steps' Python.
        self.trainer.callback_metrics.update({name: torch.tensor(values[name]) for name in values})
        self.on_rank_zero(self.publish, values, values)

    def publish(self, line: dict, numbers: dict) -> None:
        """A line for metrics.jsonl, and numbers for Lightning's loggers."""
        step = self.schedule.step
        self.job.run.log({"step": step, "seconds": round(self.schedule.now(), 3)} | line)
        for logger in self.trainer.loggers:
            logger.log_metrics(numbers, step)

    def save(self, score: dict) -> None:
        """The state goes last: a crash before it only means that some steps are taken again."""
        self.save_weights(score)
        self.save_state()

    def save_weights(self, score: dict) -> None:
        step = self.schedule.step
        size = torch.nn.utils.get_total_norm(self.module.parameters()).item()
        require(math.isfinite(size + sum(score.values())), step)
        names = ["last"] if step or not score else []  # at step 0, `best` is enough
        if score:
            bits = score["bits_per_byte"]
            notice(f"step {step:,}: {bits:.3f} bits per byte on {self.job.record.scored_on}")
            if bits < self.best:
                self.best = bits
                names.append("best")
        self.on_rank_zero(self.write_weights, names, score)

    def write_weights(self, names: list[str], score: dict) -> None:
        job = self.job
        model = self.module.model
        if score or self.snapshot_due():
            text = torch.tensor(job.corpus.val[:HEAD_TOKENS].tolist())
            heads = head_scores(model, torch.from_numpy(job.corpus.counts), text)
            best = {f"heads/{role}": heads[role].max().item() for role in heads}
            self.publish(score | {"heads": rounded(heads)}, score | best)
        tensors = weights(model) | {"probe": probe(model)}
        job.run.save_weights(names, tensors, step=self.schedule.step, **score)

    def save_state(self) -> None:
        if self.snapshot_due():  # only now is it known whether a callback has ended the run
            self.on_rank_zero(self.job.run.keep_snapshot, self.schedule.step)
        if self.schedule.step:
            callbacks = self.job.command.callbacks
            state = replace(
                self.schedule.state(),
                model=self.module.model.state_dict(),
                optimizer=self.trainer.optimizers[0].state_dict(),
                scaler=self.module.scaler.state_dict(),
                callbacks={each.state_key: self.kept_by(each) for each in callbacks},
            )
            self.on_rank_zero(self.job.run.save_state, state)
        self.restart_timers()

    def kept_by(self, callback: Callback) -> dict | None:
        """What it would put into Lightning's checkpoint, if a file of plain values can hold it."""
        checkpoint = {"global_step": self.schedule.step, "epoch": 0, "own": callback.state_dict()}
        checkpoint["state_dict"] = self.module.state_dict()
        callback.on_save_checkpoint(self.trainer, self.module, checkpoint)
        try:
            torch.save(tree_map_only(torch.Tensor, id, checkpoint), file := io.BytesIO())
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except Exception:  # pickle has many ways to fail
            notice_once(f"{callback.state_key} will not resume: only tensors and plain values do")
            return None
        return checkpoint

    def on_rank_zero(self, action: Callable, *arguments: Any) -> None:
        """If it fails, as on a full disk, every rank stops with it."""
        failure = None
        try:
            if self.trainer.is_global_zero:
                action(*arguments)
        except (HeedError, OSError) as error:
            failure = str(error)
        if failure := self.trainer.strategy.broadcast(failure):
            raise HeedError(failure)


def require(sound: bool, step: int) -> None:
    if not sound:
        raise HeedError(
            f"training diverged at step {step}, and no weights from then on are saved; "
            "start again with a lower --lr, or a lower rate in your own optimizer"
        )
