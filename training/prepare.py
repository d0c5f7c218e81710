"""From a request to a plan: choose the device, read the text, and fill in the settings."""

from pathlib import Path

import torch

from checkpoints.load import Checkpoint, open_model
from checkpoints.run import Run
from common.devices import describe, find_gpu, pick_device
from common.machine import Hardware, launcher
from common.messages import HeedError, notice
from common.options import Choices, Pathlike, fields, flag, flatten
from configs.plan import Text, plan, vocabulary
from configs.resolve import FITTED, TEXT, VARIANT_SETTINGS, Request, changed, without
from configs.settings import Settings, TextOptions
from data.batches import repetition
from data.corpus import Corpus, kept_corpus, survey
from data.tokenizer import Tokenizer, check_name

H100 = Hardware("cuda", "H100", 989e12, 80e9, bf16=True, compiler=True)
WORTH_AN_APPLE_GPU = 256  # width
FINE_TUNING_CONTEXT = {"cuda": 1024, "mps": 256, "cpu": 256}
WEIGHTLESS = VARIANT_SETTINGS | {"model.context", "model.dropout", "model.attention"}


def prepare_device(request: Request, base: Checkpoint | None) -> tuple[torch.device, Hardware]:
    """Also drops what a resumed run had fitted to another machine."""
    choices = request.choices
    name = choices.get("device", "auto")
    if "device" not in request.given and name != "cpu" and name.split(":")[0] != find_gpu()[0]:
        name = "auto"  # a resumed run has moved to a machine without its GPU
    device = pick_device(name)
    if device.type == "mps":
        largest = plan(choices, describe(device), Text(2**40), shape_of(request, base, "mps"))
        device = pick_device(name, small=largest.model.width < WORTH_AN_APPLE_GPU)
    hardware = describe(device)
    if request.resumed and (request.resumed["hardware"] != hardware.name or choices["nodes"] > 1):
        choices = request.choices = without(choices, FITTED) | request.given
    cards = torch.cuda.device_count() if str(device) == "cuda" else 1
    one_each = launcher().name == "srun" and cards == 1  # each task sees only its own
    if choices.get("devices", 1) > cards and device.type != "cpu" and not one_each:
        raise HeedError(f"each rank needs a GPU of its own; give --devices {cards} or fewer")
    if choices.get("compile") and not hardware.compiler:
        notice("found no compiler for this device, so training runs uncompiled")
        choices["compile"] = False
    return device, hardware


def shape_of(request: Request, base: Checkpoint | None, kind: str) -> Choices:
    """For --init: the shape comes with the weights. What has no weights may still be chosen."""
    choices = request.choices
    if request.resumed and "init" in choices:
        return flatten({"model": request.resumed["settings"]["model"]})
    if not base:
        return {}
    shape = flatten({"model": base.model.config})
    for name in changed(shape, choices) & shape.keys() - WEIGHTLESS:
        raise HeedError(
            f"{flag(name)} {choices[name]} does not fit --init, which has {shape[name]}"
        )
    if "model.attention" in changed(shape, choices):
        shape = without(shape, VARIANT_SETTINGS)
    if base.run and base.run.settings().lines:
        choices.setdefault("lines", True)
    context = min(base.model.config.context, FINE_TUNING_CONTEXT[kind])
    return shape | {"model.context": context, "model.vocab": base.model.config.vocab}


def prepare(
    request: Request, hardware: Hardware, base: Checkpoint | None
) -> tuple[Settings, Corpus, float]:
    """The plan, the tokens, and the mean number of them in a step."""
    choices = request.choices
    shape = shape_of(request, base, hardware.kind)
    plan(choices, hardware, Text(), shape)  # refuses what it can before any text is read
    corpus = prepare_corpus(request, hardware, base)
    tokens = len(corpus.train)
    text = Text(
        corpus.size, corpus.tokenizer.size, tokens, len(corpus.val), repetition(corpus.train)
    )
    if choices.get("lines"):
        text = text._replace(item=tokens / int(corpus.counts[corpus.tokenizer.opening]))
    settings = plan(choices, hardware, text, shape)
    if (wanted := choices.get("precision", "auto")) not in ("auto", settings.precision):
        notice(f"this {hardware.name} has no native {wanted}; training in {settings.precision}")
    return settings, corpus, settings.batch * min(text.item, settings.model.context)


def prepare_corpus(request: Request, hardware: Hardware, base: Checkpoint | None) -> Corpus:
    choices = request.choices
    options = TextOptions(**{name: choices[name] for name in choices.keys() & fields(TextOptions)})
    if resumed := request.resumed:
        resumed["settings"]["data_dir"] = options.data_dir
        same_text = resumed.get("needs_its_tokens") or TEXT.isdisjoint(request.given)
        if same_text and (corpus := kept_corpus(resumed)):
            return corpus  # even if the sources have since moved
        if resumed.pop("needs_its_tokens", False):
            resumed["corpus"] = None
    check_name(options.tokenizer)
    tokenizer: Tokenizer | str | None = None if options.tokenizer == "bpe" else options.tokenizer
    if base:
        tokenizer = base.tokenizer
    elif request.vocabulary:
        tokenizer = Run(request.vocabulary).tokenizer()
    with survey(options, resumed, base.run.record if base and base.run else None) as text:
        corpus = text.tokenise(tokenizer or vocabulary(choices, hardware, text.size, text.alphabet))
    if corpus.tokenizer.size < (options.vocab or 0) and not tokenizer:
        notice(f"the text cannot fill --vocab; it shrinks to {corpus.tokenizer.size:,} tokens")
    return corpus


def tokenise_only(flags: Choices, config: Pathlike | None) -> Path:
    """With --device cuda, the plan is for a GPU that has yet to be rented."""
    request = Request(flags, config)
    base = open_model(request.choices["init"]) if "init" in request.choices else None
    hardware = H100 if flags.get("device") == "cuda" else prepare_device(request, base)[1]
    settings, corpus, _ = prepare(request, hardware, base)
    notice(f"prepared {len(corpus.train):,} tokens, and {len(corpus.val) - 1:,} held out")
    if settings.tokenizer == "bpe" and not settings.vocab and not base:
        vocab = 2 ** (settings.model.vocab - 1).bit_length()
        notice(f"to reuse these tokens on any device and budget, train with --vocab {vocab}")
    return corpus.folder
