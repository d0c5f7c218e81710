"""Setting up Lightning's Trainer, and running it."""

import logging
import signal
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import torch
from lightning import Callback, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision, environments
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.utilities.exceptions import MisconfigurationException, SIGTERMException
from torch.optim import Optimizer

from checkpoints.run import Run, network_class
from common.flags import out_of_memory
from common.machine import is_leader, launcher
from common.messages import HeedError, command_line, first_line, notice
from configs.settings import Settings
from configs.stored import Record
from model.gpt import GPT
from training.callbacks import LOG_EVERY, Clock, Recorder, Signals
from training.optimizer import MuonAdamW
from tuning.training import tuned

LAUNCHED = threading.Event()


@dataclass(frozen=True)
class Parts:
    """What a caller in Python may bring in place of Heed's own."""

    network: type[GPT] | None = None
    optimizer: Callable[[GPT], Optimizer] | None = None
    callbacks: Callback | Iterable[Callback] = ()
    logger: Logger | Iterable[Logger] = ()

    def __post_init__(self) -> None:
        network_class(self.network)
        for name, kind in (("callbacks", Callback), ("logger", Logger)):
            if not all(isinstance(item, kind) for item in as_list(getattr(self, name))):
                raise HeedError(f"{name}= takes instances of Lightning's {kind.__name__}")

    def make_optimizer(self, model: GPT, settings: Settings) -> Optimizer:
        if not self.optimizer:
            return MuonAdamW(model, settings)
        is_function = callable(self.optimizer) and not isinstance(self.optimizer, type)
        made = self.optimizer(model) if is_function else None
        groups = made.param_groups if isinstance(made, Optimizer) else []
        if {weight for group in groups for weight in group["params"]}.isdisjoint(
            model.parameters()
        ):
            raise HeedError(
                "optimizer= takes a function that is given the model and optimizes its weights, "
                "such as `lambda model: torch.optim.AdamW(model.parameters())`"
            )
        return cast(Optimizer, made)

    @property
    def is_plain(self) -> bool:
        """Nothing of the caller's runs inside a step."""
        return not (self.network or self.callbacks)

    def record(self) -> Record:
        """A run stores their names, never their code."""
        network = self.network and self.network is not GPT and self.network.__name__
        names = {"network": network, "optimizer": self.optimizer and "custom"}
        return {part: name for part, name in names.items() if name}

    def check_same(self, resumed: Record | None) -> None:
        for part in ("network", "optimizer") if resumed else ():
            if resumed and (name := resumed.get(part)) != self.record().get(part):
                remedy = f"pass the same {part}= from Python" if name else f"drop {part}="
                raise HeedError(
                    f"cannot resume: this run's {part} is {name or 'the default'}; {remedy}"
                )


class FollowRankZero(Callback):
    """Rank 0 has read the run, and its plan holds whatever another node's hardware suggests."""

    def setup(self, trainer: Trainer, module: Any, stage: str) -> None:
        strategy = trainer.strategy
        tokens = module.corpus.record["corpus"], module.corpus.tokenizer.digest
        module.schedule, module.state = strategy.broadcast((module.schedule, module.state))
        if not strategy.reduce_boolean_decision(strategy.broadcast(tokens) == tokens):
            raise HeedError("the nodes prepared different tokens; give them the same sources")
        step, settings = module.schedule.step, module.settings
        trainer.accumulate_grad_batches = settings.accumulation
        trainer.val_check_interval = settings.eval_every * settings.accumulation
        if module.state.get("scaler"):
            trainer.precision_plugin.load_state_dict(module.state["scaler"])
        # A resume may change the accumulation, so Lightning's counters follow from our step.
        loop = trainer.fit_loop.epoch_loop
        loop.batch_progress.total.ready = step * settings.accumulation
        loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        loop._batches_that_stepped = step
        # Lightning's own check for signals waits for the GPU at every batch.
        vars(loop)["_broadcast_sigterm_tensor"] = lambda: None


class Srun(environments.SLURMEnvironment):
    def __init__(self) -> None:
        super().__init__(auto_requeue=False)  # its requeue would save in mid-step

    @staticmethod
    def _validate_srun_variables() -> None:
        """Lightning insists on --ntasks-per-node, which `launcher` works out for itself."""


def strategy_for(settings: Settings, device: torch.device, parts: Parts) -> DDPStrategy:
    if LAUNCHED.is_set():  # Lightning would wait for ranks that have exited
        raise HeedError("a process can train on several devices only once; use `heed train`")
    LAUNCHED.set()
    environment: environments.ClusterEnvironment = environments.LightningEnvironment()
    if launched := launcher():
        environment = Srun() if launched.name == "srun" else environments.TorchElasticEnvironment()
    devices = [device] * settings.devices
    if device.type == "cuda" and (device.index is None or settings.devices > 1):
        cards = torch.cuda.device_count() if device.index is None else 0
        # Under `srun --gpus-per-task 1`, each task sees only its own.
        if cards < settings.devices and not (cards == 1 and isinstance(environment, Srun)):
            raise HeedError(
                f"{settings.devices} ranks on a node need a GPU each, and no number in --device"
            )
        devices = [torch.device("cuda", index % cards) for index in range(settings.devices)]
    unused = parts.network is not None
    return DDPStrategy(
        parallel_devices=devices,
        cluster_environment=environment,
        find_unused_parameters=unused,
        broadcast_buffers=False,  # the ranks may have unequal numbers of validation batches
    )


def make_trainer(
    settings: Settings,
    device: torch.device,
    parts: Parts,
    callbacks: list[Callback],
    loggers: list[Logger],
) -> Trainer:
    options: dict[str, Any] = {"plugins": []}
    if settings.ranks > 1:
        options |= {"strategy": strategy_for(settings, device, parts), "num_nodes": settings.nodes}
    else:  # one process, whatever SLURM's variables say
        options["devices"] = 1 if device.index is None else [device.index]
        options["plugins"].append(environments.LightningEnvironment())
    if settings.precision != "fp32":
        mixed: Any = "bf16-mixed" if settings.precision == "bf16" else "16-mixed"
        options["plugins"].append(MixedPrecision(mixed, device.type))
    try:
        return Trainer(
            accelerator=device.type,
            callbacks=callbacks,
            logger=loggers,
            log_every_n_steps=LOG_EVERY,
            max_epochs=-1,  # one endless epoch, which the Clock ends
            check_val_every_n_epoch=None,
            num_sanity_val_steps=0,
            inference_mode=False,
            use_distributed_sampler=False,
            enable_checkpointing=any(isinstance(each, Checkpoint) for each in callbacks),
            enable_progress_bar=any(isinstance(each, ProgressBar) for each in callbacks),
            enable_model_summary=False,
            **options,
        )
    except (MisconfigurationException, ValueError) as error:
        raise HeedError(f"cannot set up Lightning's Trainer: {first_line(error)}") from None


def as_list(items: Any) -> list[Any]:
    return list(items) if isinstance(items, Iterable) else [items] if items else []


@contextmanager
def surroundings(device: torch.device) -> Iterator[None]:
    """Settings of the whole process, put back afterwards."""
    with ExitStack() as restore, warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="lightning")
        for name in ("lightning.pytorch", "lightning.fabric"):  # adverts, and absent devices
            restore.callback(logging.getLogger(name).setLevel, logging.getLogger(name).level)
            logging.getLogger(name).setLevel(logging.ERROR)
        if device.type == "cuda":
            restore.callback(
                torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
            )
            torch.set_float32_matmul_precision("high")  # TF32
        yield


def fit(module: Any, run: Run, device: torch.device, wandb: Logger | None) -> None:
    """Train until the budget is spent. A signal saves, then raises; only rank 0 returns."""
    settings, parts = module.settings, module.parts
    with ExitStack() as cleanup, surroundings(device), tuned(device, bool(settings.compile)):
        signals = Signals(cleanup)
        callbacks = [FollowRankZero(), Clock(), signals, *as_list(parts.callbacks)]
        callbacks.append(Recorder(run, signals, cleanup))  # last, to see if another stops the run
        loggers = as_list(parts.logger) + as_list(wandb)
        try:
            make_trainer(settings, device, parts, callbacks, loggers).fit(module)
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
                "out of memory; the run keeps its last checkpoint. Go on with --resume and a "
                f"--micro-batch below {settings.micro_batch}, or start a smaller model"
            ) from None
    if settings.ranks > 1 and torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    if not is_leader():
        raise SystemExit(0)
    if signals.agreed:
        again = command_line("train", "--resume", "--out", run.folder)
        notice(f"stopped and saved; go on with: {again}")
        raise (
            KeyboardInterrupt
            if signals.agreed == signal.SIGINT
            else SystemExit(128 + signals.agreed)
        )
    if settings.minutes and module.schedule.step >= settings.steps:
        notice("ended early: more passes would only memorise so little text; --steps goes further")
