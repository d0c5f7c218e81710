"""From a request to all that training needs: a device, tokens, first weights and a plan."""

import threading
from typing import Any

from configs.messages import HeedError, notice
from configs.plan import LARGE_GPU, fine_tuning_context, plan, vocabulary
from configs.settings import Settings
from data.corpus import Corpus, data_folder, find_splits, is_prepared, prepare
from data.tokenizer import BytePairs, Tokenizer
from model.gpt import GPT
from model.hardware import count_devices, describe, has_compiler, pick_device
from model.loaded import open_model
from model.training.request import TEXT, Request, continued, inherited


class Job:
    def __init__(self, request: Request, prepare_only: bool) -> None:
        self.request, self.record = request, request.record or {}
        wanted = request.choices.get("device") or self.stored_device()
        rented = prepare_only and wanted == "cuda"  # tokens for a GPU that need not be here yet
        self.device = pick_device("cpu" if rented else wanted)
        self.hardware = LARGE_GPU if rented else describe(self.device)
        most = count_devices(self.device)
        self.choices = (
            continued(request, self.hardware.name, most) if self.record else request.choices
        )
        self.choices |= {"device": wanted}
        self.tokenizer = request.tokenizer
        self.base: GPT | None = None
        if self.choices.get("devices", 1) > most:
            raise HeedError(f"--devices must be at most {most} on {self.device}")
        if self.choices.get("compile") and not has_compiler(self.device):
            notice("found no compiler for this device, so training runs uncompiled")
            self.choices["compile"] = False
        if "init" in self.choices and not self.record:
            self.base, self.tokenizer, _ = open_model(self.choices["init"])
            self.choices = inherited(
                self.choices, self.base.config, fine_tuning_context(self.hardware)
            )
        # A trial plan finds clashing settings, and a model too large, before any text is read.
        self.draft = plan(self.choices, self.hardware)

    def stored_device(self) -> str:
        """A resumed run stays where it was put, if this machine has that device."""
        name = self.record["settings"]["device"] if self.record else "auto"
        try:
            pick_device(name)
        except HeedError:
            return "auto"
        return name

    def prepare(self, meanwhile: threading.Thread | None) -> Corpus:
        """`meanwhile` starts once the sources are read: two threads must not import at once."""
        kept = data_folder(self.draft) / self.record.get("tokens", "")
        if self.record and not TEXT & self.request.choices.keys() and is_prepared(kept):
            return Corpus(kept)  # even if the sources have since moved
        splits = find_splits(self.draft)
        if not self.tokenizer and self.draft.tokenizer != "bpe":
            self.tokenizer = BytePairs.named(self.draft.tokenizer)

        def choose(size: int, alphabet: int) -> Tokenizer | int:
            if meanwhile and not meanwhile.ident:
                meanwhile.start()
            self.vocab = vocabulary(self.choices, self.hardware, size, alphabet)
            return self.tokenizer or self.vocab

        corpus = prepare(self.draft, splits, choose)
        if meanwhile:
            meanwhile.join()
        if self.record and corpus.text != self.record["corpus"]:
            raise HeedError("cannot resume: this is not the corpus that the run was trained on")
        if not meanwhile and not self.tokenizer and "vocab" not in self.choices:
            notice(
                f"to reuse these tokens on any device and budget, train with --vocab {self.vocab}"
            )
        if corpus.tokenizer.size < self.choices.get("vocab", 0) and not self.tokenizer:
            notice(f"the text cannot fill --vocab; it shrinks to {corpus.tokenizer.size:,} tokens")
        return corpus

    def first_state(self) -> dict[str, Any]:
        if "init" not in self.choices:
            return {}
        base, self.base = self.base or open_model(self.choices["init"])[0], None
        return {"model": base.state_dict()}

    def plan(self, corpus: Corpus, step: int) -> Settings:
        # An imported model may have more rows than its tokenizer has tokens.
        vocab = self.choices.get("model.vocab", corpus.tokenizer.size)
        choices = self.choices | {"model.vocab": vocab}
        settings = plan(choices, self.hardware, corpus.size, len(corpus.train), len(corpus.val))
        if "steps" in choices and settings.steps < step:
            raise HeedError(f"this run is already at step {step}; give more --steps to extend it")
        if choices.get("precision", "auto") not in ("auto", settings.precision):
            notice(f"this CPU has no native {choices['precision']}, so training runs in fp32")
        return settings
