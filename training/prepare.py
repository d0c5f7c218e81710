"""From a request to a plan: choose the device, read the text, and fill in the settings."""

from functools import partial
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
from data.corpus import Corpus, kept
from data.corpus import prepare as prepare_text
from data.tokenizer import Tokenizer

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
) -> tuple[Settings, Corpus, dict]:
    """The plan, the tokens, and their entries in the record."""
    choices = request.choices
    shape = shape_of(request, base, hardware.kind)
    plan(choices, hardware, Text(), shape)  # refuses what it can before any text is read
    corpus, entries = prepare_corpus(request, hardware, base)
    tokens = len(corpus.train)
    text = Text(
        corpus.size, corpus.tokenizer.size, tokens, len(corpus.val), repetition(corpus.train)
    )
    text = text._replace(item=corpus.item_tokens)
    settings = plan(choices, hardware, text, shape)
    if (wanted := choices.get("precision", "auto")) not in ("auto", settings.precision):
        notice(f"this {hardware.name} has no native {wanted}; training in {settings.precision}")
    entries["step_tokens"] = settings.batch * min(text.item, settings.model.context)
    return settings, corpus, entries


def prepare_corpus(
    request: Request, hardware: Hardware, base: Checkpoint | None
) -> tuple[Corpus, dict]:
    choices = request.choices
    options = TextOptions(**{name: choices[name] for name in choices.keys() & fields(TextOptions)})
    if resumed := request.resumed:
        same_text = resumed.get("needs_its_tokens") or TEXT.isdisjoint(request.given)
        corpus = kept(options.data_dir, resumed.get("tokens", ""), options.lines)
        if same_text and corpus:
            return corpus, {}  # even if the sources have since moved
        if resumed.pop("needs_its_tokens", False):
            resumed["corpus"] = None
    tokenizer: Tokenizer | None = None
    if base:
        tokenizer = base.tokenizer
    elif request.vocabulary:
        tokenizer = Run(request.vocabulary).tokenizer()
    names = resumed.get("earlier", [])
    other = options.data_dir
    if base and base.run and "corpus" not in resumed:
        parent = base.run.record
        names = [parent["tokens"], *parent.get("earlier", [])]
        other = parent["settings"].get("data_dir")
    earlier = [kept(options.data_dir, name) or kept(other, name) for name in names]
    sized = partial(vocabulary, choices, hardware)
    corpus, origin = prepare_text(options, tokenizer or sized, earlier)
    if resumed.get("corpus") not in (None, origin.corpus):
        raise HeedError(
            "cannot resume: this is not the corpus that the run was trained on; "
            "to go on with new text, start a run with --init"
        )
    unseen = origin.unseen
    if resumed.get("tokens") == corpus.folder.name:
        unseen = resumed["unseen"]
    elif "corpus" in resumed:  # it has trained on another split, which --init must know of too
        notice("the run may have trained on what is held out now, so it is scored as training text")
        unseen = False
        names = [*names, resumed["tokens"]]
    entries = {"corpus": origin.corpus, "held_out": origin.held_out, "unseen": unseen}
    return corpus, entries | {"earlier": names, "tokens": corpus.folder.name}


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
