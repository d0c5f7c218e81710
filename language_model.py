"""What `heed.load` returns."""

import io
from contextlib import redirect_stderr
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from checkpoints.load import Checkpoint, open_model
from common.files import is_hub
from common.messages import HeedError, notice
from common.options import as_list, checked
from configs.settings import Loading, Reading
from data.corpus import read_tokens
from data.sources import demo_text
from inspection.heads import History, Scores, ablations, head_scores
from inspection.report import Report
from inspection.scoring import Score, score
from sample import Sampler


class LanguageModel(Sampler):
    """A sampler that can also be scored and inspected."""

    def __init__(self, checkpoint: Checkpoint, loading: Loading) -> None:
        super().__init__(checkpoint, loading)
        self.loading = loading
        self.step = checkpoint.step
        self.opening = self.tokenizer.opening if self.prompter.lines else None  # of each item
        # Pages and figures get shared, so they name the folder and not the path to it.
        name = checkpoint.name
        self.name = name if is_hub(name) or not name else Path(name).expanduser().resolve().name

    def evaluate(self, *sources: Any, **reading: Any) -> Score:
        """Each source is a name or a path, or a list of them."""
        options: dict = {"lines": self.prompter.lines} | checked(Reading, reading)
        tokens, size = read_tokens(as_list(sources), Reading(**options), self.tokenizer)
        return score(self.model, tokens, size, self.opening)

    def attention(self, text: str, generate: int = 0, layer: int | None = None) -> Report:
        """The maps of all layers or of one, over the text and `generate` greedy tokens more."""
        return Report(self, self.inspected(text, generate), layer)

    def heads(self) -> Scores:
        """Each head's scores, by name, as [layer, head]."""
        return head_scores(self.model, self.counts, self.reference[0])

    def ablate(self, text: str | None = None, generate: int = 0) -> tuple[float, Tensor]:
        """The loss, and its change [layer, head] when a head is replaced by its mean."""
        ids = self.reference[0] if text is None else self.inspected(text, generate)
        if len(ids) < 2:
            raise HeedError("ablation needs a text of at least two tokens")
        return ablations(self.model, np.array(ids), self.opening)

    def history(self) -> History | None:
        metrics = self.run.metrics() if self.run else []
        lines = [line for line in metrics if "heads" in line]
        return History(lines) if lines else None

    @cached_property
    def counts(self) -> Tensor:
        """How often training saw each token; for an imported model, the demo text stands in."""
        if self.run:
            return self.run.counts()
        return torch.tensor(self.encode(demo_text()[:100_000])).bincount()

    @cached_property
    def reference(self) -> tuple[list[int], str]:
        """The tokens that heads are measured on when the user gives none, and what they are.

        Ablation passes over them once for each head, so they are fewer where they cost more.
        """
        if not self.run:
            return self.tokenizer.encode_prompt(demo_text()[:10_000])[:129], "the demo text"
        if corpus := self.run.corpus():
            return corpus.val[:513].tolist(), "the held-out text"
        ids = self.prompter.tokens("")
        ids = ids + self.extend(ids, tokens=256, temperature=1, seed=0, ignore_end=True)
        return ids, "the model's own sample, since its corpus is not at hand"

    def inspected(self, text: str, generate: int) -> list[int]:
        """The text's tokens, and `generate` greedy ones more."""
        if not text and not generate:
            raise HeedError("there is no text to inspect; give some, or --generate N")
        ids = self.prompter.tokens(text)
        if len(ids) + generate > self.context:
            raise HeedError(
                f"that makes {len(ids) + generate:,} tokens, and the model's context is "
                f"{self.context:,}; shorten the text, or raise --context"
            )
        if text and self.run and (self.counts[ids] == 0).sum() > len(ids) / 2:
            notice("most of these tokens never occurred in training, so their maps mean little")
        return ids + self.extend(ids, tokens=generate, temperature=0) if generate else ids

    def other_snapshots(self) -> list[str]:
        """In order of step, by their files' names: a run in training moves `best` and `last` on."""
        files = self.run.checkpoints() if self.run else {}
        names = {metadata["step"]: name for name, metadata in files.items()}
        return [names[step].removeprefix("step-") for step in sorted(names) if step != self.step]

    def snapshot(self, name: str) -> "LanguageModel":
        """The same run at another step."""
        assert self.run
        with redirect_stderr(io.StringIO()):  # its notices were given when the run was opened
            checkpoint = open_model(str(self.run.folder), name, self.run.network, self.context)
            other = LanguageModel(checkpoint, self.loading)
        other.reference = self.reference  # one text for all, so that their scores compare
        return other
