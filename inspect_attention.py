"""See what a model's attention heads do: text in, tables and pictures out."""

import dataclasses
import functools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from checkpoints.load import Checkpoint, open_model
from checkpoints.run import Run
from common.files import is_hub
from common.flags import run_command
from common.messages import HeedError, notice
from common.options import checked
from configs.commands import inspect_flags
from configs.settings import Inspecting, Loading, Reading
from data.corpus import read_tokens
from data.demo import demo_text
from data.readers import read_utf8
from inspection import tables
from inspection.heads import History, Scores, ablations, find_head, head_scores, uniform_scores
from inspection.report import FIGURES, NUMBERS, Report, checked_path, is_model_file, save_numbers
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
        """Each head's scores, by name, as [layer, head]; `given` marks those that were pinned."""
        scores = head_scores(self.model, self.counts, self.reference[0])
        scores["given"] = torch.zeros_like(scores["share"], dtype=torch.bool)
        for head in self.run.pinned_heads() if self.run else ():
            scores["given"][head] = True
        return scores

    def ablate(self, text: str | None = None, generate: int = 0) -> tuple[float, Tensor]:
        """The loss, and its change [layer, head] when a head is replaced by its mean."""
        ids = self.reference[0].tolist() if text is None else self.inspected_ids(text, generate)
        if len(ids) < 2:
            raise HeedError("ablation needs a text of at least two tokens")
        return ablations(self.model, np.array(ids))

    def history(self) -> History | None:
        return History.of(self.run.metrics(), self.run.pinned_heads()) if self.run else None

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


def inspect_text(lm: LanguageModel, ids: list[int], options: Inspecting, out: Path | None) -> None:
    head = None if options.head is None else find_head(options.head, lm.model.config, lm.heads)
    one_layer = head and not (out and out.suffix.lower() == ".html")
    maps = lm.report(ids, [head[0]] if head and one_layer else range(lm.model.config.layers))
    if options.link:
        tables.show_links([link for link in maps.link(*options.link) if head in (None, link[:2])])
    if options.words:
        maps = maps.words()
    if out:
        maps.save(out, head, options.link)
    elif not options.link:
        tables.show_reading(maps, head)


def inspect_heads(lm: LanguageModel, out: Path | None) -> None:
    notice(f"sink and entropy are measured on {lm.reference[1]}")
    if out:
        return save_numbers(lm.heads(), out, lm.name, lm.step)
    tables.show_heads(lm.heads(), uniform_scores(lm.model.config, lm.counts, lm.reference[0]))


def inspect_ablation(lm: LanguageModel, text: str | None, generate: int, out: Path | None) -> None:
    if text is None:
        notice(f"no TEXT given: ablating on {lm.reference[1]}")
    loss, changes = lm.ablate(text, generate)
    if out:
        return save_numbers({"loss": loss, "changes": changes}, out, lm.name, lm.step)
    tables.show_ablations(loss, changes)


def inspect_history(lm: LanguageModel, out: Path | None) -> None:
    if not (history := lm.history()):
        raise HeedError("--history needs a run that has been validated: only training records it")
    if not out:
        return tables.show_history(history)
    if out.suffix.lower() in NUMBERS:
        return save_numbers(history.numbers(), out, lm.name, None)
    from inspection.figures import history_plot, save_figure  # matplotlib is slow to import

    save_figure(history_plot(history), out, lm.name, history.steps[-1])


def main(run: str, options: Inspecting, loading: Loading) -> None:
    file = None if options.file is None else Path(options.file).expanduser()
    inputs = filter(is_model_file, Path(run).expanduser().glob("*"))
    out = (
        None if options.out is None else checked_path(options.out, [*inputs, *filter(None, [file])])
    )
    suffix = out.suffix.lower() if out else None
    if options.ablate and out and suffix not in NUMBERS:
        raise HeedError("--ablate saves only as .json or .npz")
    text = read_utf8(file) if file else options.text
    if text is None and options.generate is not None:
        text = ""
    lm = LanguageModel(open_model(run, loading.step), loading)

    if options.ablate:
        inspect_ablation(lm, text, options.generate or 0, out)
    elif options.history and suffix != ".html":  # the page has the history in it
        inspect_history(lm, out)
    elif text is not None:
        inspect_text(lm, lm.inspected_ids(text, options.generate or 0), options, out)
    elif options.head or options.words or options.link or suffix in (".html", *FIGURES):
        ids, source = lm.reference
        notice(f"no TEXT given: showing the start of {source}")
        inspect_text(lm, ids[: min(24, lm.context)].tolist(), options, out)
    else:
        inspect_heads(lm, out)
    if out:
        notice(f"wrote {out}")


if __name__ == "__main__":
    run_command(lambda: main(**inspect_flags(sys.argv[1:])))
