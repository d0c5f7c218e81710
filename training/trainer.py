"""Lightning's Trainer, and the two callbacks that keep the time, validate and save."""

import io
import logging
import math
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Callback, Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import environments
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from checkpoints.load import network_class, probe, weights
from common import is_leader, launcher
from common.messages import (
    HeedError,
    command_line,
    notice,
    notice_once,
    out_of_memory,
    progress_bar,
)
from configs.commands import Command
from inspection.heads import head_scores, rounded
from training.job import Job

LOG_EVERY = 10  # steps; reading a loss makes the host wait for the GPU
SAVE_SECONDS = 240
SNAPSHOTS = [1 / 243, 1 / 81, 1 / 27, 1 / 9, 1 / 5, 1 / 3, 1 / 2, 2 / 3]  # shares of the run
LARGE = 2e7  # parameters; a fine-tune of more takes no snapshots, which would fill the disk
CLOSING_SAVES = 4  # a fine-tune's closing work takes about this many times its first save
DIVERGED = 5  # times the loss of guessing
HEAD_TOKENS = 512  # of held-out text, on which the heads are scored
SIGNALS = [each for each in signal.Signals if each.name in ("SIGINT", "SIGTERM", "SIGHUP")]
LAUNCHED = threading.Event()


@contextmanager
def trainer_for(job: Job, loggers: list) -> Iterator[Trainer]:
    """It trains until the budget is spent. A signal saves, then raises; only rank 0 goes on."""
    callbacks = job.command.callbacks
    with ExitStack() as restore:
        hush(restore)
        cards = []  # starting any other card would cost memory, or fail with an old driver
        if job.device.type == "cuda":
            before = torch.get_float32_matmul_precision()
            restore.callback(torch.set_float32_matmul_precision, before)
            torch.set_float32_matmul_precision("high")  # TF32
            if job.settings.ranks == 1:
                cards.append(job.device.index or 0)
        restore.enter_context(torch.random.fork_rng(cards))
        trainer = Trainer(
            accelerator=job.device.type,
            strategy=strategy_for(job),
            plugins=ENVIRONMENTS[launcher().name](),
            num_nodes=job.settings.nodes,
            callbacks=[Clock(restore), *callbacks, Recorder(restore)],
            logger=[*job.command.loggers, *loggers],
            max_epochs=-1,  # one endless epoch, which the Clock ends
            check_val_every_n_epoch=None,
            val_check_interval=1,  # after any step at which the Recorder allows it
            num_sanity_val_steps=0,
            inference_mode=False,
            enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
            enable_model_summary=False,
        )
        with plain_endings(job):
            yield trainer
    if trainer.world_size > 1:
        torch.distributed.destroy_process_group()
    if not is_leader():
        raise SystemExit(0)
    if number := job.schedule.signal:
        again = command_line("train", "--resume", "--out", job.run.folder)
        notice(f"stopped and saved; go on with: {again}")
        raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


@contextmanager
def plain_endings(job: Job) -> Iterator[None]:
    try:
        yield
    except SIGTERMException:  # before the first step; Lightning would exit with 0
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as ending:  # likewise for Ctrl-C, which it then ignores for good
        if not isinstance(ending.__context__, KeyboardInterrupt):
            raise
        signal.signal(signal.SIGINT, signal.default_int_handler)
        raise KeyboardInterrupt from None
    except HeedError:  # every rank has it, and rank 0 reports it
        if is_leader():
            raise
    except (MemoryError, RuntimeError) as error:
        if not out_of_memory(error):
            raise
        raise HeedError(
            "out of memory; repeat the command with --resume and a --micro-batch below "
            f"{job.settings.micro_batch}, or start a smaller model"
        ) from None


class Srun(environments.SLURMEnvironment):
    @staticmethod
    def _validate_srun_variables() -> None:
        """Lightning insists on --ntasks-per-node, which `launcher` works out for itself."""


class DataParallel(DDPStrategy):
    def _setup_model(self, model: Any) -> DistributedDataParallel:
        """Lightning does this on a side stream, and gradients would then accumulate there."""
        unused = bool(model.job.run.network)
        return DistributedDataParallel(model, find_unused_parameters=unused)

    def setup_distributed(self) -> None:
        """Rank 0 has read the run, and its plan holds whatever another node's hardware suggests."""
        super().setup_distributed()
        module: Any = self.lightning_module
        job = module.job
        job.record, job.state, job.schedule = self.broadcast((job.record, job.state, job.schedule))
        module.build(job)
        tokens = job.corpus.folder.name, job.corpus.tokenizer.digest
        if not self.reduce_boolean_decision(self.broadcast(tokens) == tokens):
            raise HeedError("the nodes prepared different tokens; give them the same sources")


# Without a launcher, one process is one process, whatever SLURM's variables say.
ENVIRONMENTS: Any = {
    "": environments.LightningEnvironment,
    "torchrun": environments.TorchElasticEnvironment,
    "srun": lambda: Srun(auto_requeue=False),  # a requeue would save in mid-step
}


def strategy_for(job: Job) -> Strategy:
    devices = [job.device] * job.settings.devices
    if str(job.device) == "cuda":  # under `srun --gpus-per-task 1`, each task sees only its own
        devices = [torch.device("cuda", n % torch.cuda.device_count()) for n in range(len(devices))]
    if job.settings.ranks == 1:
        return SingleDeviceStrategy(devices[0])
    if LAUNCHED.is_set():  # Lightning would wait for ranks that have exited
        raise HeedError("a process can train on several devices only once; use `heed train`")
    LAUNCHED.set()
    return DataParallel(parallel_devices=devices)


def hush(restore: ExitStack) -> None:
    """Lightning's adverts and advice are not for Heed's users."""
    restore.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module="lightning")
    for logger in map(logging.getLogger, ("lightning.pytorch", "lightning.fabric")):
        restore.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)


def check_parts(command: Command) -> None:
    """What the caller has brought, before any work."""
    network_class(command.network)
    if not all(isinstance(item, Callback) for item in command.callbacks):
        raise HeedError("callbacks= takes instances of Lightning's Callback")
    if not all(isinstance(item, Logger) for item in command.loggers):
        raise HeedError("logger= takes instances of Lightning's Logger")
    if optimizer := command.optimizer:
        if isinstance(optimizer, type) or not callable(optimizer):
            raise HeedError("optimizer= takes a function: lambda model: AdamW(model.parameters())")
        if command.flags.keys() & {"lr", "weight_decay"}:
            raise HeedError("lr and weight_decay are Muon's; give your optimizer its own")


# Between steps. Every rank decides alike, and rank 0 writes. `module` is the TrainingModule.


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
