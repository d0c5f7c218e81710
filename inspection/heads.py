"""What each head does, when it came to do so, and whether it matters."""

import re
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from common.messages import HeedError, notice, progress_bar
from inspection.scoring import total_nats
from model.attention import Attention
from model.config import ModelConfig
from model.formula import causal_mask, textbook
from model.gpt import GPT, evaluating
from model.kernels import causal_attention

# Each pattern that is scored, and the role that it earns.
ROLES = {"previous": "previous-token"} | {name: name for name in ("duplicate", "induction", "sink")}
CUT_OFF = 0.4  # a head has a role when this much of its attention follows the pattern
DEAD = 0.01  # of its layer's output
REPEAT = 50  # tokens in each half of the probe
TEXT = 128  # tokens of real text

Head = tuple[int, int]  # layer, head
Scores = dict[str, Tensor]  # each [layer, head]


class Seen(NamedTuple):
    """One layer's attention, each part [batch, head, token, ...]."""

    query: Tensor
    key: Tensor
    value: Tensor
    output: Tensor
    weights: Tensor


def watch(
    model: GPT,
    ids: Tensor,
    look: Callable[[int, Seen], None],
    layers: Container[int] | None = None,
    last_only: bool = False,
) -> Tensor:
    """The logits. These layers, or all, attend by the textbook formula and are shown to `look`."""
    config = model.config
    mask = causal_mask(config, ids.size(1), model.device)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layers is not None and layer not in layers:
            return causal_attention(config, query, key, value)
        output, weights = textbook(config, query.float(), key.float(), value.float(), mask)
        look(layer, Seen(query, key, value, output.type_as(value), weights))
        return output.type_as(value)

    with evaluating(model):
        return model(ids.to(model.device), attend=attend, last_only=last_only)


def repeated_tokens(config: ModelConfig, counts: Tensor) -> Tensor:
    """Rows of distinct random tokens that training has seen, each followed by itself."""
    seen, generator = counts.nonzero()[:, 0], torch.Generator().manual_seed(0)
    length = min(REPEAT, config.context // 2, len(seen))
    rows = [seen[torch.randperm(len(seen), generator=generator)[:length]] for _ in range(4)]
    return torch.stack(rows).repeat(1, 2)


def repeat_scores(weights: Tensor) -> Scores:
    """From weights [batch, head, query, key] on repeated tokens."""
    half = weights.size(-1) // 2

    def back(distance: int, first_query: int) -> Tensor:
        return weights.diagonal(-distance, -2, -1)[..., first_query - distance :].mean((0, 2))

    return {
        "previous": back(1, 1),
        "duplicate": back(half, half),
        "induction": back(half - 1, half),
    }


def text_scores(weights: Tensor) -> Scores:
    later = weights[:, :, 1:]  # the first query has no choice
    return {
        "sink": later[..., 0].mean((0, 2)),
        "entropy": torch.special.entr(later).sum(-1).mean((0, 2)),
    }


def shares(output: Tensor, project: Callable[[Tensor], Tensor]) -> Tensor:
    """The size of what each head of `output` [1, head, token, size] writes, beside their sum."""
    alone = torch.eye(output.size(1), device=output.device, dtype=output.dtype)[:, :, None, None]
    parts = project((output * alone).transpose(1, 2).flatten(2)).float()
    return parts.norm(dim=(1, 2)) / parts.sum(0).norm().clamp(min=1e-20)


def head_scores(model: GPT, counts: Tensor, text: Tensor) -> Scores:
    """The patterns' scores, entropy in nats, and each head's `share` of its layer's output."""
    config = model.config
    # In a user's network, a layer that never attends scores 0, and one of another class is
    # measured before its output projection.
    scores = {
        name: torch.zeros(config.layers, config.heads) for name in (*ROLES, "entropy", "share")
    }
    projections = {
        part.layer: part.output for part in model.modules() if isinstance(part, Attention)
    }

    def keep(layer: int, found: Scores) -> None:
        for name, values in found.items():
            scores[name][layer] = values

    def on_repeats(layer: int, seen: Seen) -> None:
        keep(layer, repeat_scores(seen.weights))

    def on_text(layer: int, seen: Seen) -> None:
        share = shares(seen.output, projections.get(layer, torch.nn.Identity()))
        keep(layer, text_scores(seen.weights) | {"share": share})

    watch(model, repeated_tokens(config, counts), on_repeats, last_only=True)
    watch(model, text[None, : min(TEXT, config.context)], on_text, last_only=True)
    return scores


def uniform_scores(config: ModelConfig, counts: Tensor, text: Tensor) -> dict[str, float]:
    """What a head that weighs all its keys alike would score."""

    def uniform(length: int) -> Tensor:
        mask = causal_mask(config, length)[None, None]
        return mask / mask.sum(-1, keepdim=True)

    scores = repeat_scores(uniform(repeated_tokens(config, counts).size(1)))
    scores |= text_scores(uniform(min(TEXT, config.context, len(text))))
    return {name: score.item() for name, score in scores.items()}


def rounded(scores: Scores) -> dict[str, list]:
    """As short numbers, for JSON."""
    return {name: value.double().round(decimals=4).tolist() for name, value in scores.items()}


def dotted(head: Head) -> str:
    return "{}.{}".format(*head)


def best(score: Tensor) -> Head:
    return divmod(int(score.argmax()), score.size(1))


def role(scores: Scores, layer: int, head: int) -> str:
    pattern = max(
        ("previous", "duplicate", "induction"), key=lambda p: float(scores[p][layer, head])
    )
    earned = [ROLES[name] for name in (pattern, "sink") if scores[name][layer, head] >= CUT_OFF]
    return "dead" if scores["share"][layer, head] < DEAD else "".join(earned[:1])


def find_head(name: str, config: ModelConfig, scores: Callable[[], Scores]) -> Head:
    """`layer.head`, or the head that scores highest for a role."""
    for pattern, role_name in ROLES.items():
        if name in (pattern, role_name):
            score = scores()[pattern]
            verdict = "best" if score.max() >= CUT_OFF else f"no head reaches {CUT_OFF}; nearest"
            notice(f"{role_name}: {verdict} is head {dotted(best(score))}, at {score.max():.2f}")
            return best(score)
    if not (numbers := re.fullmatch(r"([0-9]+)\.([0-9]+)", name)):
        roles = ", ".join(ROLES.values())
        raise HeedError(f"--head takes layer.head, such as 0.1, or one of {roles}; not {name!r}")
    if int(numbers[1]) >= config.layers or int(numbers[2]) >= config.heads:
        last = dotted((config.layers - 1, config.heads - 1))
        raise HeedError(f"there is no head {name}; this model has 0.0 to {last}")
    return int(numbers[1]), int(numbers[2])


@dataclass
class History:
    """The scores that training logged."""

    steps: list[int]
    scores: Scores  # each [time, layer, head]
    validations: list[tuple[int, float]]  # step, bits per byte

    @classmethod
    def of(cls, metrics: list[dict[str, Any]]) -> "History | None":
        lines = [line for line in metrics if "heads" in line]
        scores = {name: torch.tensor([line["heads"][name] for line in lines]) for name in ROLES}
        bits = [(line["step"], line["bits_per_byte"]) for line in lines if "bits_per_byte" in line]
        return cls([line["step"] for line in lines], scores, bits) if lines else None

    def formed(self, pattern: str) -> list[tuple[int, str]]:
        """The step from which each head has stayed above the cut-off, earliest first."""
        stays = (self.scores[pattern] >= CUT_OFF).flip(0).cumprod(0).sum(0)
        heads = [(layer, head) for layer, head in stays.nonzero().tolist()]
        return sorted((self.steps[-int(stays[head])], dotted(head)) for head in heads)

    def numbers(self) -> dict[str, Any]:
        return {"steps": self.steps, "validations": self.validations, **rounded(self.scores)}


def ablations(model: GPT, tokens: np.ndarray) -> tuple[float, Tensor]:
    """The loss in nats per token, and its rise when each head's output is replaced by its mean."""
    config = model.config
    outputs: list[list[Tensor]] = [[] for _ in range(config.layers)]

    def noting(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = causal_attention(config, query, key, value)
        outputs[layer].append(output.transpose(0, 1).flatten(1, 2))
        return output

    def replacing(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        output = causal_attention(config, query, key, value)
        if layer == target:
            output[:, head] = torch.cat(outputs[layer], dim=1)[head].mean(0)
        return output

    base, changes = total_nats(model, tokens, noting), torch.zeros(config.layers, config.heads)
    with progress_bar("ablating", changes.numel()) as advance:
        for target, head in np.ndindex(*changes.shape):
            changes[target, head] = total_nats(model, tokens, replacing) - base
            advance(1, f"head {target}.{head}")
    return base / (len(tokens) - 1), changes / (len(tokens) - 1)
