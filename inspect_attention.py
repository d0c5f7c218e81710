"""See what a model's attention heads do: text in, tables and pictures out."""

import functools
import os
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from checkpoints.load import open_model
from common.flags import run_command
from common.messages import HeedError, notice
from common.options import Choices, checked
from configs.commands import inspect_flags
from configs.settings import Inspecting, Loading, Reading
from data.corpus import read_tokens
from data.demo import demo_text
from inspection.heads import Scores, ablations, head_scores
from inspection.history import History
from inspection.scoring import Score, score
from sample import Sampler, sampling

if TYPE_CHECKING:
    from inspection.report import Report


class LanguageModel(Sampler):
    def evaluate(self, *sources: str | os.PathLike[str], **reading: Any) -> Score:
        how = Reading(**checked(Reading, reading))
        return score(
            self.model, *read_tokens([os.fspath(source) for source in sources], how, self.tokenizer)
        )

    def attention(self, text: str, generate: int = 0, layer: int | None = None) -> "Report":
        """The maps of all layers or of one, over the text and `generate` greedy tokens more."""
        from inspection.labels import Pieces
        from inspection.maps import record
        from inspection.report import Report

        layers = list(range(self.model.config.layers))
        if layer is not None and layer not in layers:
            raise HeedError(f"there is no layer {layer}; this model has 0 to {layers[-1]}")
        ids, layers = self.inspected_ids(text, generate), layers if layer is None else [layer]
        tensors = record(self.model, ids, layers)
        pieces = Pieces([self.tokenizer.token_bytes(token) for token in ids])
        return Report(
            pieces, layers, *tensors, scores=functools.cache(self.heads), history=self.history
        )

    def heads(self) -> Scores:
        """Each head's scores, by name, as [layer, head]."""
        return head_scores(self.model, *self.known_text)

    def ablate(self, text: str | None = None, generate: int = 0) -> tuple[float, Tensor]:
        """The loss, and its change [layer, head] when a head is replaced by its mean."""
        ids = self.known_text[1].tolist() if text is None else self.inspected_ids(text, generate)
        if len(ids) < 2:
            raise HeedError("ablation needs a text of at least two tokens")
        return ablations(self.model, np.array(ids))

    def history(self) -> History | None:
        return History.of(self.run.metrics()) if self.run else None

    @functools.cached_property
    def known_text(self) -> tuple[Tensor, Tensor]:
        """Token counts and a held-out sample; for an imported model, those of the demo text."""
        if self.run:
            corpus = self.run.corpus()
            sample = (
                corpus.val[:513].tolist()
                if corpus
                else self.encode(self.generate(seed=0, ignore_end=True))
            )
            return self.run.counts(), torch.tensor(sample)
        ids = torch.tensor(self.tokenizer.encode_prompt(demo_text()[:100_000]))
        return ids.bincount(minlength=self.tokenizer.size), ids[:129]

    def inspected_ids(self, text: str, generate: int) -> list[int]:
        if not text and not generate:
            raise HeedError("there is no text to inspect; give some, or --generate N")
        ids = self.tokenizer.encode_prompt(text)
        if len(ids) + generate > self.context:
            raise HeedError(
                f"that makes {len(ids) + generate:,} tokens, and the model's context is "
                f"{self.context:,}; shorten the text"
            )
        if text and self.run and (self.known_text[0][ids] == 0).float().mean() > 0.5:
            notice(
                "most of these tokens never occurred in training, so their attention means little"
            )
        *_, more = self.continuations([text], sampling({"tokens": generate, "temperature": 0}))
        return ids + more.ids


def inspect_text(lm: "LanguageModel", text: str, given: Choices, out: Path | None) -> None:
    from inspection.tables import show_links, show_reading

    head, config = given.get("head"), lm.model.config
    if head and (head[0] >= config.layers or head[1] >= config.heads):
        last = f"{config.layers - 1}.{config.heads - 1}"
        raise HeedError(f"there is no head {head[0]}.{head[1]}; this model has 0.0 to {last}")
    one_layer = head and not (out and out.suffix.lower() == ".html")
    maps = lm.attention(text, given.get("generate", 0), head[0] if head and one_layer else None)
    if "link" in given:
        show_links([link for link in maps.link(*given["link"]) if head in (None, link[:2])])
    if "words" in given:
        maps = maps.words()
    if out:
        maps.save(out, head)
    elif "link" not in given:
        show_reading(maps, head)


def inspect_model(lm: "LanguageModel", text: str | None, given: Choices, out: Path | None) -> None:
    """The results that are about heads rather than about one text's maps."""
    from inspection import tables
    from inspection.heads import uniform_scores
    from inspection.report import NUMBERS, save_numbers

    if "history" in given:
        if not (history := lm.history()):
            raise HeedError("--history needs a run: only training records it")
        if out and out.suffix.lower() not in NUMBERS:
            from inspection.figures import history_plot, save_figure

            return save_figure(history_plot(history), out)
        return save_numbers(history.numbers(), out) if out else tables.show_history(history)
    if "ablate" in given:
        loss, changes = lm.ablate(text, given.get("generate", 0))
        numbers = {"loss": loss, "changes": changes}
        return save_numbers(numbers, out) if out else tables.show_ablations(loss, changes)
    if out:
        return save_numbers(lm.heads(), out)
    tables.show_heads(lm.heads(), uniform_scores(lm.model.config, *lm.known_text))


def main(run: str, options: Inspecting, loading: Loading) -> None:
    given = {k: v for k, v in vars(options).items() if v is not None and v is not False}
    if "head" in given:
        if not re.fullmatch(r"[0-9]+\.[0-9]+", given["head"]):
            raise HeedError(f"--head takes layer.head, such as 0.1, not {given['head']!r}")
        given["head"] = tuple(map(int, given["head"].split(".")))
    from data.readers import read_utf8
    from inspection.report import NUMBERS, checked_path

    out = checked_path(given["out"]) if "out" in given else None
    text = read_utf8(Path(given["file"])) if "file" in given else given.get("text")
    if text is None and "generate" in given:
        text = ""
    if "ablate" in given and out and out.suffix.lower() not in NUMBERS:
        raise HeedError("--ablate saves only as .json or .npz")
    page = out and out.suffix.lower() == ".html"
    picture = out and out.suffix.lower() not in NUMBERS and ("history" not in given or page)
    lm = LanguageModel(open_model(run, loading.step), loading)
    if text is None and (picture or given.keys() & {"head", "words", "link"}):
        notice("no TEXT given: showing the start of the held-out sample")
        text = lm.decode(lm.known_text[1][1 : 1 + min(24, lm.context // 2)].tolist())
    if text is None or "ablate" in given:
        inspect_model(lm, text, given, out)
    else:
        inspect_text(lm, text, given, out)
    if out:
        notice(f"wrote {out}")


if __name__ == "__main__":
    run_command(lambda: main(**inspect_flags(sys.argv[1:])))
