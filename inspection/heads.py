"""What each head does, and when it came to do so."""

import io
from collections.abc import Callable, Iterator
from contextlib import redirect_stderr
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import torch
from torch import Tensor

from checkpoints.load import Checkpoint, open_model
from common.files import is_hub
from common.messages import HeedError, notice
from configs import Loading
from data.sources import demo_text
from model.attention import Attention
from model.config import ModelConfig
from model.formula import by_formula, causal_mask
from model.gpt import GPT, evaluating
from model.kernels import causal_attention
from sample import Sampler

# Each pattern that is scored, and the role that it earns.
ROLES = {
    "previous": "previous-token",
    "duplicate": "duplicate",
    "induction": "induction",
    "sink": "sink",
}
MEASURES = [*ROLES, "entropy", "share"]
CUT_OFF = 0.4  # a head has a role when this much of its attention follows the pattern
DEAD = 0.01  # of its layer's output
REPEAT = 50  # tokens in each half of the random probe
PROBE_ROWS = 4
TEXT = 128  # tokens of real text

Head = tuple[int, ...]  # layer, head
Scores = dict[str, Tensor]  # each [layer, head]


def watch(model: GPT, ids: Tensor, last_only: bool = True) -> tuple[Tensor, dict]:
    """The logits, and each layer's queries, keys and values, as [batch, head, token, size]."""
    layers: dict = {}

    def attend(layer: int, *vectors: Tensor) -> Tensor:
        layers.setdefault(layer, [x.float() for x in vectors])  # a layer may run twice
        return causal_attention(model.config, *vectors)

    with evaluating(model):
        return model(ids.to(model.device), attend=attend, last_only=last_only), layers


def probes(config: ModelConfig, counts: Tensor, text: Tensor | list) -> list[Tensor]:
    """Rows of distinct random tokens that training has seen, each twice over; and real text."""
    known = counts.nonzero()[:, 0]
    half = min(REPEAT, config.context // 2)
    noise = torch.rand(PROBE_ROWS, len(known), generator=torch.Generator().manual_seed(0))
    rows = known[noise.argsort()[:, :half]]
    start = torch.as_tensor(text[: min(TEXT, config.context)])
    return [rows.repeat(1, 2), start[None]]


def pattern_scores(on_repeats: Tensor, on_text: Tensor) -> Scores:
    """A score for each head, from its weights [batch, head, query, key] on the two probes."""
    half = on_repeats.size(-1) // 2
    second_copy = on_repeats[:, :, half:]
    later = on_text[:, :, 1:]  # the first query has no choice
    by_query = {
        "previous": on_repeats.diagonal(-1, 2, 3),
        "duplicate": second_copy.diagonal(0, 2, 3),
        "induction": second_copy.diagonal(1, 2, 3),
        "sink": later[..., 0],
        "entropy": torch.special.entr(later).sum(-1),
    }
    return {name: by_query[name].mean((0, 2)) for name in by_query}


def shares(output: Tensor, project: Callable) -> Tensor:
    """The size of what each head of `output` [1, head, token, size] writes, beside their sum."""
    alone = torch.eye(output.size(1)).to(output)[..., None, None]
    parts = project((output * alone).transpose(1, 2).flatten(2))
    whole = parts.sum(0).norm() + 1e-20  # an untrained layer writes nothing
    return parts.norm(dim=(1, 2)) / whole


@torch.no_grad()
def head_scores(model: GPT, counts: Tensor, text: Tensor | list) -> Scores:
    """The patterns' scores, entropy in nats, and each head's `share` of its layer's output."""
    config = model.config
    repeats, start = probes(config, counts, text)
    _, on_repeats = watch(model, repeats)
    _, on_text = watch(model, start)
    # In a user's network, a layer that never attends scores 0, and one of another class is
    # measured before its output projection.
    scores = {name: torch.zeros(config.layers, config.heads) for name in MEASURES}
    projections = {
        part.layer: part.output for part in model.modules() if isinstance(part, Attention)
    }
    for layer in on_text:
        _, repeat_weights = by_formula(config, on_repeats[layer])
        output, text_weights = by_formula(config, on_text[layer])
        output = output.type_as(model.embedding.weight)
        scores["share"][layer] = shares(output, projections.get(layer, torch.clone))
        for name, score in pattern_scores(repeat_weights, text_weights).items():
            scores[name][layer] = score
    return scores


def rounded(scores: Scores) -> dict[str, list]:
    """As short numbers, for JSON."""
    return {name: scores[name].double().round(decimals=4).tolist() for name in scores}


def dotted(head: tuple) -> str:
    return f"{head[0]}.{head[1]}"


def ranked(score: Tensor) -> list[Head]:
    """The heads, highest score first."""
    return sorted(np.ndindex(score.shape), key=lambda head: -score[head].item())


def top(score: Tensor) -> str:
    return f"{dotted(ranked(score)[0])} ({score.max():.2f})"


def role(scores: Scores, head: Head) -> str:
    """The strongest pattern, if it reaches the cut-off. Sink counts only if no other does."""
    if scores["share"][head] < DEAD:
        return "dead"
    *patterns, sink = ROLES
    strongest = max(patterns, key=lambda name: scores[name][head])
    for name in (strongest, sink):
        if scores[name][head] >= CUT_OFF:
            return ROLES[name]
    return ""


class History:
    """The scores [time, layer, head] and the held-out bits per byte that training logged."""

    def __init__(self, lines: list[dict]) -> None:
        self.steps = [line["step"] for line in lines]
        self.scores = {
            name: torch.tensor([line["heads"][name] for line in lines]) for name in ROLES
        }
        self.validations = [
            (line["step"], line["bits_per_byte"]) for line in lines if "bits_per_byte" in line
        ]

    def formed(self, pattern: str) -> Iterator[str]:
        """The heads that have stayed above the cut-off, and since when, earliest first."""
        above = self.scores[pattern] >= CUT_OFF
        stays = above.flip(0).cumprod(0).sum(0)  # the length of the last unbroken stretch
        for head in ranked(stays):
            if stays[head]:
                yield f"{dotted(head)} since step {self.steps[-stays[head]]}"

    def numbers(self) -> dict:
        return {"steps": self.steps, "validations": self.validations} | rounded(self.scores)


class Subject(Sampler):
    """A model under inspection: the texts that its heads are measured on, and its past."""

    def __init__(self, checkpoint: Checkpoint, loading: Loading) -> None:
        super().__init__(checkpoint, loading)
        self.loading = loading
        self.step = checkpoint.step
        self.opening = self.tokenizer.opening if self.prompter.lines else None  # of each item
        # Pages and figures get shared, so they name the folder and not the path to it.
        self.name = checkpoint.name
        if self.name and not is_hub(self.name):
            self.name = Path(self.name).expanduser().resolve().name

    def heads(self) -> Scores:
        """Each head's scores, by name, as [layer, head]."""
        return head_scores(self.model, self.counts, self.reference[0])

    def uniform_scores(self) -> Scores:
        """What a head that weighs all its keys alike would score."""
        config = self.model.config
        texts = probes(config, self.counts, self.reference[0])
        masks = (causal_mask(config, ids.size(1))[None, None] for ids in texts)
        return pattern_scores(*(mask / mask.sum(-1, keepdim=True) for mask in masks))

    def find_head(self, name: str) -> Head:
        """`layer.head`, or the head that scores highest for a role."""
        for pattern, title in ROLES.items():
            if name in (pattern, title):
                score = self.heads()[pattern]
                notice(f"best for {title}, which takes {CUT_OFF}: {top(score)}")
                return ranked(score)[0]
        config = self.model.config
        for head in np.ndindex(config.layers, config.heads):
            if name == dotted(head):
                return head
        known = f"0.0 to {dotted(head)}, or {', '.join(ROLES.values())}"
        raise HeedError(f"there is no head {name!r}; --head takes {known}")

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
        ids = self.prompter.opening
        ids = ids + self.extend(ids, tokens=256, temperature=1, seed=0, ignore_end=True)
        return ids, "the model's own sample, since its corpus is not at hand"

    def other_snapshots(self) -> list[str]:
        """In order of step, by their files' names: a run in training moves `best` and `last` on."""
        files = self.run.checkpoints() if self.run else {}
        names = {metadata["step"]: name for name, metadata in files.items()}
        return [names[step].removeprefix("step-") for step in sorted(names) if step != self.step]

    def snapshot(self, name: str) -> Self:
        """The same run at another step."""
        assert self.run
        with redirect_stderr(io.StringIO()):  # its notices were given when the run was opened
            checkpoint = open_model(str(self.run.folder), name, self.run.network, self.context)
            other = type(self)(checkpoint, self.loading)
        other.reference = self.reference  # one text for all, so that their scores compare
        return other
