"""What each head does, and whether it matters."""

from collections.abc import Callable, Container

import numpy as np
import torch
from torch import Tensor

from common.messages import progress_bar
from configs.settings import ModelConfig
from inspection.scoring import total_loss
from model.formula import causal_mask, textbook
from model.gpt import GPT
from model.kernels import causal_attention

PATTERNS = ("previous", "duplicate", "induction", "sink")
ROLE_NAMES = {"previous": "previous-token"}
CUT_OFF = 0.4  # a head has a role when this much of its attention follows the pattern
DEAD = 0.01  # of its layer's output
REPEAT = 50  # tokens in each half of the probe
TEXT = 128  # tokens of real text

Scores = dict[str, Tensor]  # each [layer, head]


@torch.no_grad()
def watch(
    model: GPT, ids: Tensor, look: Callable[..., None], layers: Container[int] | None = None
) -> Tensor:
    """Run by the textbook formula, calling look(layer, query, key, value, output, weights)."""
    config, training = model.config, model.training
    mask = causal_mask(config, ids.size(1), model.device)

    def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if layers is not None and layer not in layers:
            return causal_attention(config, query, key, value)
        output, weights = textbook(config, query.float(), key.float(), value.float(), mask)
        look(layer, query, key, value, output.type_as(value), weights)
        return output.type_as(value)

    features = model.eval()(ids.to(model.device), attend=attend, last_only=True)
    model.train(training)
    return features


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


def head_scores(model: GPT, counts: Tensor, text: Tensor) -> Scores:
    """The patterns' scores, entropy in nats, and each head's `share` of its layer's output."""
    layers: list[Scores] = []

    def on_repeats(layer: int, *tensors: Tensor) -> None:
        layers.append(repeat_scores(tensors[-1]))

    def on_text(layer: int, *tensors: Tensor) -> None:
        output, weights = tensors[-2].transpose(1, 2), tensors[-1]
        alone = torch.eye(output.size(2), device=output.device, dtype=output.dtype)[
            :, None, :, None
        ]
        parts = model.get_submodule(f"blocks.{layer}.attention.output")(
            (output * alone).flatten(2)
        ).float()
        share = parts.norm(dim=(1, 2)) / parts.sum(0).norm().clamp(min=1e-20)
        layers[layer] |= text_scores(weights) | {"share": share}

    watch(model, repeated_tokens(model.config, counts), on_repeats)
    watch(model, text[None, : min(TEXT, model.config.context)], on_text)
    return {name: torch.stack([layer[name] for layer in layers]).cpu() for name in layers[0]}


def rounded(scores: Scores) -> dict[str, list]:
    """As short numbers, for JSON."""
    return {name: value.double().round(decimals=4).tolist() for name, value in scores.items()}


def uniform_scores(config: ModelConfig, counts: Tensor, text: Tensor) -> dict[str, float]:
    """What a head that weighs all its keys alike would score."""

    def uniform(length: int) -> Tensor:
        mask = causal_mask(config, length)[None, None]
        return mask / mask.sum(-1, keepdim=True)

    scores = repeat_scores(uniform(repeated_tokens(config, counts).size(1)))
    scores |= text_scores(uniform(min(TEXT, config.context, len(text))))
    return {name: score.item() for name, score in scores.items()}


def role(scores: Scores, layer: int, head: int) -> str:
    if scores["share"][layer, head] < DEAD:
        return "dead"
    best = max(PATTERNS[:3], key=lambda name: scores[name][layer, head].item())
    name = next((name for name in (best, "sink") if scores[name][layer, head] >= CUT_OFF), "")
    return ROLE_NAMES.get(name, name)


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

    base, changes = total_loss(model, tokens, noting), torch.zeros(config.layers, config.heads)
    with progress_bar("ablating", changes.numel()) as advance:
        for target, head in np.ndindex(*changes.shape):
            changes[target, head] = total_loss(model, tokens, replacing) - base
            advance(1, f"head {target}.{head}")
    return base / (len(tokens) - 1), changes / (len(tokens) - 1)
