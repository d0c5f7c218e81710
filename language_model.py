"""What `heed.load` returns."""

import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from checkpoints.load import Checkpoint, open_model
from checkpoints.run import Run
from common.files import is_hub
from common.messages import HeedError, notice
from common.options import checked
from configs.settings import Loading, Reading
from data.corpus import read_tokens
from data.demo import demo_text
from inspection.heads import History, Scores, ablations, head_scores
from inspection.report import Report
from inspection.scoring import Score, score
from sample import Sampler

Pathlike = str | os.PathLike[str]


class LanguageModel(Sampler):
    """What `heed.load` returns: a sampler that can also be scored and inspected."""

    def __init__(self, checkpoint: Checkpoint, loading: Loading) -> None:
        super().__init__(checkpoint, loading)
        self.loading, self.step, name = loading, checkpoint.step, checkpoint.name
        # Pages and figures get shared, so they name the folder and not the path to it.
        self.name = name if is_hub(name) or not name else Path(name).expanduser().resolve().name

    def evaluate(self, *sources: Pathlike | Sequence[Pathlike], **reading: Any) -> Score:
        groups = ([each] if isinstance(each, str | os.PathLike) else each for each in sources)
        names = [os.fspath(name) for group in groups for name in group]
        options = dataclasses.replace(
            Reading(lines=self.prompter.lines), **checked(Reading, reading)
        )
        return score(self.model, *read_tokens(names, options, self.tokenizer))

    def attention(self, text: str, generate: int = 0, layer: int | None = None) -> Report:
        """The maps of all layers or of one, over the text and `generate` greedy tokens more."""
        layers = range(self.model.config.layers)
        if layer is not None and layer not in layers:
            raise HeedError(f"there is no layer {layer}; this model has 0 to {layers[-1]}")
        return self.report(self.inspected_ids(text, generate), layers if layer is None else [layer])

    def heads(self) -> Scores:
        """Each head's scores, by name, as [layer, head]."""
        return head_scores(self.model, self.counts, self.reference[0])

    def ablate(self, text: str | None = None, generate: int = 0) -> tuple[float, Tensor]:
        """The loss, and its change [layer, head] when a head is replaced by its mean."""
        ids = self.reference[0].tolist() if text is None else self.inspected_ids(text, generate)
        if len(ids) < 2:
            raise HeedError("ablation needs a text of at least two tokens")
        return ablations(self.model, np.array(ids))

    def history(self) -> History | None:
        return History.of(self.run.metrics()) if self.run else None

    @functools.cached_property
    def counts(self) -> Tensor:
        """How often training saw each token; for an imported model, the demo text stands in."""
        if self.run:
            return self.run.counts()
        return torch.tensor(self.encode(demo_text()[:100_000])).bincount()

    @functools.cached_property
    def reference(self) -> tuple[Tensor, str]:
        """The tokens that heads are measured on when the user gives none, and what they are.

        Ablation passes over them once for each head, so they are fewer where they cost more.
        """
        if not self.run:
            ids = self.tokenizer.encode_prompt(demo_text()[:10_000])
            return torch.tensor(ids[:129]), "the demo text"
        if corpus := self.run.corpus():
            return torch.tensor(corpus.val[:513].tolist()), "the held-out text"
        ids = list(self.prompter.opening)
        ids += self.extend(ids, tokens=256, temperature=1, seed=0, ignore_end=True)
        return torch.tensor(ids), "the model's own sample, since its corpus is not at hand"

    def inspected_ids(self, text: str, generate: int) -> list[int]:
        if not text and not generate:
            raise HeedError("there is no text to inspect; give some, or --generate N")
        ids = self.prompter.tokens(text)
        if len(ids) + generate > self.context:
            raise HeedError(
                f"that makes {len(ids) + generate:,} tokens, and the model's context is "
                f"{self.context:,}; shorten the text"
            )
        if text and self.run and (self.counts[ids] == 0).float().mean() > 0.5:
            notice("most of these tokens never occurred in training, so their maps mean little")
        return ids + self.extend(ids, tokens=generate, temperature=0) if generate else ids

    def report(self, ids: list[int], layers: Sequence[int]) -> Report:
        def from_file(run: Run, name: str) -> Report:
            checkpoint = open_model(str(run.folder), name.removeprefix("step-"), run.network)
            other = LanguageModel(checkpoint, self.loading)
            other.reference = self.reference  # one text for all, so that their scores compare
            return other.report(ids, layers)

        def other_steps() -> list[Callable[[], Report]]:
            if not (run := self.run):
                return []
            # By their files' names, since a run that is training moves `best` and `last` on.
            names = {metadata["step"]: name for name, metadata in run.checkpoints().items()}
            steps = sorted(names.keys() - {self.step})
            return [functools.partial(from_file, run, names[step]) for step in steps]

        return Report.record(
            self.model,
            self.tokenizer,
            ids,
            layers,
            name=self.name,
            step=self.step,
            scores=functools.cache(self.heads),
            reference=lambda: self.reference[1],
            history=self.history,
            other_steps=other_steps,
        )
