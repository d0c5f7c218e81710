"""Setting up Lightning's Trainer, and running it."""

import logging
import os
import signal
import threading
import warnings
from contextlib import ExitStack
from shlex import quote
from typing import Any

import lightning
import torch
from lightning.pytorch.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
)
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException

from configs.command import command, out_of_memory
from configs.messages import HeedError, first_line, is_leader, notice
from configs.settings import Settings
from data.corpus import Corpus
from model.hardware import keep_freed_memory
from model.run import Run
from model.training.module import Learner
from model.training.recorder import Recorder
from model.training.schedule import Schedule
from model.training.supervisor import Supervisor
from model.training.tracking import Tracker

PRECISIONS: dict[str, Any] = {"fp32": "32-true", "bf16": "bf16-mixed", "fp16": "16-mixed"}
LAUNCHED = threading.Event()


def make_trainer(
    settings: Settings, device: torch.device, supervisor: Supervisor
) -> lightning.Trainer:
    ranks = settings.ranks
    if ranks > 1 and LAUNCHED.is_set():  # Lightning would wait for ranks that have exited
        raise HeedError("a process can train on several devices only once; use `heed train`")
    try:
        trainer = lightning.Trainer(
            accelerator=device.type,
            devices=settings.devices if device.index is None else [device.index],
            num_nodes=settings.nodes,
            strategy="ddp" if ranks > 1 else "auto",
            precision=PRECISIONS[settings.precision],
            plugins=environment(ranks),
            callbacks=[supervisor],
            max_epochs=-1,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
            use_distributed_sampler=False,
        )
    except (MisconfigurationException, RuntimeError, ValueError) as error:
        raise HeedError(f"cannot start {ranks} ranks here: {first_line(error)}") from None
    if ranks > 1:
        LAUNCHED.set()
    return trainer


def environment(ranks: int) -> ClusterEnvironment | None:
    if "LOCAL_WORLD_SIZE" in os.environ:
        return None  # Lightning recognises torchrun
    if ranks > 1 and os.environ.get("SLURM_NTASKS") == str(ranks):
        return SLURMEnvironment(auto_requeue=False)  # its requeue would save in mid-step
    return LightningEnvironment()  # one task, in SLURM or not: Lightning starts the other ranks


def fit(
    run: Run,
    settings: Settings,
    corpus: Corpus,
    device: torch.device,
    start: dict[str, Any],
    began: float,
    tracker: Tracker | None,
    resume: bool,
) -> None:
    """Train until the budget is spent. A signal saves, then raises; other ranks exit at the end."""
    for name in ("lightning.pytorch", "lightning.fabric"):  # adverts, and lists of absent devices
        logging.getLogger(name).setLevel(logging.ERROR)
    schedule = Schedule(settings, start, began)
    if resume:
        rate = f"learning rate {schedule.rate():.2g}"
        notice(f"resuming at step {schedule.step}, {'the end' if schedule.progress >= 1 else rate}")
    keep_freed_memory()
    learner = Learner(settings, corpus, start, began)
    with ExitStack() as cleanup, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        if device.type == "cuda":
            cleanup.callback(
                torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
            )
            torch.set_float32_matmul_precision("high")  # TF32
        recorder = Recorder(run, learner, tracker) if is_leader() else None
        supervisor = Supervisor(learner, recorder, cleanup)
        try:
            make_trainer(settings, device, supervisor).fit(learner)
        except SIGTERMException:  # before the first step; Lightning would exit with 0
            raise SystemExit(128 + signal.SIGTERM) from None
        except SystemExit as ending:  # likewise for Ctrl-C, which it then ignores for good
            if not isinstance(ending.__context__, KeyboardInterrupt):
                raise
            signal.signal(signal.SIGINT, signal.default_int_handler)
            raise KeyboardInterrupt from None
        except (MemoryError, RuntimeError) as error:
            if not out_of_memory(error):
                raise
            raise HeedError(
                "out of memory; the run keeps its last checkpoint. Go on with --resume and a "
                f"--micro-batch below {settings.micro_batch}, or start a smaller model"
            ) from None
    if settings.ranks > 1:
        torch.distributed.destroy_process_group()
    if not is_leader():
        raise SystemExit(0)
    if supervisor.failure:
        raise supervisor.failure
    if supervisor.signal:
        again = f"{command('train')} --resume --out {quote(str(run.folder))}"
        notice(f"stopped and saved; go on with: {again}")
        raise (
            KeyboardInterrupt
            if supervisor.signal == signal.SIGINT
            else SystemExit(128 + supervisor.signal)
        )
    if settings.minutes and not learner.schedule.timed_out:
        notice("ended early: more passes over so little text would only memorise it")
