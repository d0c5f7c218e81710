"""The way from text to run folder. Every rank comes through here, and rank 0 writes."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from lightning import Callback, LightningModule
from lightning.pytorch.loggers import Logger

from checkpoints.load import open_model
from checkpoints.run import Run, network_class, skeleton, weights
from common.machine import is_leader
from common.messages import HeedError
from common.options import Choices, Pathlike, as_list
from configs.resolve import Request, changed, read_request
from model.gpt import GPT
from training.aids import aids_for
from training.claim import claim
from training.job import Job
from training.prepare import prepare, prepare_device, tokenise_only
from training.results import announce, conclude, show_results
from training.schedule import Schedule
from training.tracking import check_login, tracking
from training.trainer import fit

Module = Callable[[Job], LightningModule]


def train(
    module: Module,
    began: float,
    flags: Choices,
    out: Pathlike | None,
    config: Pathlike | None,
    resume: bool,
    network: Any = None,
    optimizer: Any = None,
    callbacks: Any = None,
    logger: Any = None,
) -> Path:
    out = Path(out).expanduser() if out else None
    if resume and not out:
        raise HeedError("--resume needs --out, the run to go on with")
    request = read_request(flags, config, out if resume else None)
    own = own_parts(request, network, optimizer)
    callbacks, loggers = as_list(callbacks), as_list(logger or None)
    for name, items, kind in (("callbacks", callbacks, Callback), ("logger", loggers, Logger)):
        if not all(isinstance(item, kind) for item in items):
            raise HeedError(f"{name}= takes instances of Lightning's {kind.__name__}")
    if request.choices.get("wandb") and is_leader():
        check_login()
    with claim(out, request) as folder:
        job = prepare_job(request, Run(folder, network), own, optimizer, began)
        with tracking(job) as wandb:
            fit(module(job), callbacks, loggers + wandb)
            conclude(job, wandb)
    return folder


def own_parts(request: Request, network: Any, optimizer: Any) -> dict[str, str]:
    """What the caller has brought. A run stores their names, never their code."""
    own = {} if network_class(network) is GPT else {"network": network.__name__}
    if isinstance(optimizer, type) or optimizer and not callable(optimizer):
        raise HeedError("optimizer= takes a function: lambda model: AdamW(model.parameters())")
    if optimizer:
        own["optimizer"] = "custom"
    for part in ("network", "optimizer"):
        if request.resumed and (name := request.resumed.get(part)) != own.get(part):
            raise HeedError(f"cannot resume: this run's {part} is {name}; pass the same {part}=")
    return own


def prepare_job(request: Request, run: Run, own: Choices, optimizer: Any, began: float) -> Job:
    resumed, base = request.resumed, None
    state = run.load_state() if resumed and is_leader() else {}
    if "init" in request.choices and not state and (is_leader() or not resumed):
        base = open_model(request.choices["init"], network=run.network)
        state["model"] = weights(base.model)
        own["context"] = base.model.config.context
        if base.run and "note" in base.run.record:
            own["note"] = base.run.record["note"]
    device, hardware = prepare_device(request, base)
    settings, corpus, step_tokens = prepare(request, hardware, base)
    schedule = Schedule(settings, state, began)
    spent = {"steps": schedule.step - 1, "minutes": state.get("seconds", 0) / 60}
    for name in changed(resumed["settings"], request.flags) & spent.keys() if resumed else ():
        if request.flags[name] <= spent[name]:
            raise HeedError(
                f"this run is at step {schedule.step} after {spent['minutes']:.1f} minutes, "
                f"and --{name} counts all of it; give more to extend it"
            )
    network = skeleton(settings.model, run.network)
    aids = aids_for(network, settings, device)
    record = (resumed or {}) | corpus.record | own
    record |= {"hardware": hardware.name, "aids": aids, "step_tokens": step_tokens}
    record["parameters"] = sum(weight.numel() for weight in network.parameters())
    job = Job(run, corpus, schedule, state, device, record, optimizer)
    if is_leader():
        run.begin(settings, corpus, schedule.step, record)
        announce(job, hardware, request)
    return job


def main(module: Module, began: float, prepare_only: bool, **arguments: Any) -> None:
    if prepare_only:
        print(tokenise_only(arguments["flags"], arguments["config"]))
    else:
        show_results(train(module, began, **arguments))
