"""What a run needs before it can be planned: a device, and tokens."""

import dataclasses
import math
import os
from pathlib import Path

import torch

from checkpoints.load import Checkpoint, open_model
from checkpoints.run import Run
from common.devices import describe, pick_device
from common.machine import Hardware
from common.messages import HeedError, notice
from common.options import Choices
from configs.plan import LARGE_GPU, Tokens, is_small, vocabulary
from configs.resolve import Request, fit_request, inheriting, read_request
from configs.stored import is_run, read_record
from data.batches import repetition
from data.corpus import Corpus, kept_corpus, survey
from data.tokenizer import Tokenizer, check_name


def prepare_machine(
    request: Request, base: Checkpoint | None, may_be_absent: bool = False
) -> tuple[Request, torch.device, Hardware]:
    """With `may_be_absent`, the plan is for a GPU that has yet to be rented."""
    name = request.choices.get("device", "auto")
    rented = may_be_absent and name == "cuda"
    try:
        device = pick_device("cpu" if rented else name)
    except HeedError:
        if not request.resumed or "device" in request.flags:
            raise
        request = dataclasses.replace(request, choices=request.choices | {"device": "auto"})
        name, device = "auto", pick_device("auto")  # the run has moved to another machine
    hardware = LARGE_GPU if rented else describe(device)
    if base and not request.resumed:
        request = inheriting(request, base.model.config, hardware)
    if device.type == "mps" and is_small(request.choices, hardware):
        device = pick_device(name, small=True)
        hardware = describe(device)
    cards = torch.cuda.device_count() if device == torch.device("cuda") else 1
    most_devices = math.inf if device.type == "cpu" else cards  # on a CPU they are just processes
    return fit_request(request, hardware, most_devices), device, hardware


def prepare_corpus(
    request: Request, hardware: Hardware, base: Checkpoint | None, advise: bool = False
) -> Corpus:
    options, resumed = request.text, request.resumed
    if resumed and not request.names_text:
        located = resumed | {"settings": resumed["settings"] | {"data_dir": options.data_dir}}
        if corpus := kept_corpus(located):  # even if the sources have since moved
            return corpus
    check_name(options.tokenizer)
    tokenizer: Tokenizer | str | None = None if options.tokenizer == "bpe" else options.tokenizer
    if request.vocabulary:
        tokenizer = Run(request.vocabulary).tokenizer()
    if base and not resumed:
        tokenizer = base.tokenizer
    parent = (
        read_record(Path(request.init)) if request.init and is_run(Path(request.init)) else None
    )
    with survey(options, resumed=resumed, parent=parent) as text:
        vocab = vocabulary(request.choices, hardware, text.size, text.alphabet)
        corpus = text.tokenise(tokenizer or vocab)

    if advise and not tokenizer and not options.vocab:
        notice(f"to reuse these tokens on any device and budget, train with --vocab {vocab}")
    if not tokenizer and corpus.tokenizer.size < (options.vocab or 0):
        notice(f"the text cannot fill --vocab; it shrinks to {corpus.tokenizer.size:,} tokens")
    return corpus


def count_tokens(corpus: Corpus) -> Tokens:
    sizes = len(corpus.train), len(corpus.val), corpus.distinct_tokens
    return Tokens(corpus.size, corpus.tokenizer.size, *sizes, repetition(corpus.train))


def tokenise_only(flags: Choices, config: str | None) -> Path:
    request = read_request(flags, config and os.path.expanduser(config), None, False)
    base = open_model(request.init) if request.init else None
    request, _, hardware = prepare_machine(request, base, may_be_absent=True)
    corpus = prepare_corpus(request, hardware, base, advise=True)
    notice(f"prepared {len(corpus.train):,} tokens, and {len(corpus.val) - 1:,} held out")
    return corpus.folder
