"""Setting up Lightning's Trainer, on one device or several."""

import logging
import signal
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.callbacks import Callback, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import environments
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy, Strategy
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch.nn.parallel import DistributedDataParallel

from checkpoints.load import network_class
from common import is_leader, launcher
from common.messages import HeedError, command_line, notice, out_of_memory
from configs.commands import Command
from training.callbacks import Clock, Recorder
from training.job import Job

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
