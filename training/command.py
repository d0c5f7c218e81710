"""The way from text to run folder. Every rank comes through here, and rank 0 writes."""

from pathlib import Path

from lightning import Callback
from lightning.pytorch.loggers import Logger

from checkpoints.load import open_model
from checkpoints.run import Run, network_class, skeleton, weights
from common.machine import is_leader
from common.messages import HeedError
from configs.resolve import Request
from configs.stored import Record
from model.gpt import GPT
from training.aids import aids_for
from training.claim import claim
from training.job import Job
from training.prepare import prepare, prepare_device, tokenise_only
from training.results import announce, conclude, show_results
from training.schedule import Schedule
from training.tracking import check_login, tracking
from training.trainer import fit


def main(module: type, request: Request) -> None:
    if request.prepare_only:
        print(tokenise_only(request.flags, request.config))
    else:
        show_results(train(module, request))


def train(module: type, request: Request) -> Path:
    """`module` is train.py's TrainingModule."""
    own = own_parts(request)
    if request.choices.get("wandb") and is_leader():
        check_login()
    with claim(request) as folder:
        job = prepare_job(request, Run(folder, request.network), own)
        with tracking(job) as wandb:
            fit(module(job), request.callbacks, request.loggers + wandb)
            conclude(job, wandb)
    return folder


def own_parts(request: Request) -> Record:
    """Check what the caller has brought. A run stores the names, never the code."""
    if not all(isinstance(item, Callback) for item in request.callbacks):
        raise HeedError("callbacks= takes instances of Lightning's Callback")
    if not all(isinstance(item, Logger) for item in request.loggers):
        raise HeedError("logger= takes instances of Lightning's Logger")
    own = {}
    if network_class(request.network) is not GPT:
        own["network"] = request.network.__name__
    if optimizer := request.optimizer:
        if isinstance(optimizer, type) or not callable(optimizer):
            raise HeedError("optimizer= takes a function: lambda model: AdamW(model.parameters())")
        if request.flags.keys() & {"lr", "weight_decay"}:
            raise HeedError("lr and weight_decay are Muon's; give your optimizer its own")
        own["optimizer"] = "custom"
    for part in "network", "optimizer":
        name = request.resumed.get(part)
        if request.resumed and name != own.get(part):
            raise HeedError(f"cannot resume: this run's {part} is {name}; pass the same {part}=")
    return own


def prepare_job(request: Request, run: Run, record: Record) -> Job:
    state = run.load_state() if request.resumed else {}
    base = None
    if "init" in request.choices and not state:
        base = open_model(request.choices["init"], network=run.network)
        state["model"] = weights(base.model)
        record["context"] = base.model.config.context
        if base.run and "note" in base.run.record:
            record["note"] = base.run.record["note"]
    device, hardware = prepare_device(request, base)
    settings, corpus, entries = prepare(request, hardware, base)
    network = skeleton(settings.model, run.network)
    record["hardware"] = hardware.name
    record["aids"] = aids_for(network, settings, device)
    record["parameters"] = sum(weight.numel() for weight in network.parameters())
    record = request.resumed | entries | record
    schedule = Schedule(settings, state, request.began, record["parameters"])
    if request.resumed:
        schedule.refuse_spent(request.resumed["settings"])
    job = Job(run, settings, corpus, schedule, state, device, record, request.optimizer)
    if is_leader():
        run.begin(settings, corpus, schedule.step, record)
        announce(job, hardware, request.resume)
    return job
