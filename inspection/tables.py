"""Inspection results as tables for a terminal."""

from collections.abc import Iterable, Sequence

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor

from inspection.heads import CUT_OFF, PATTERNS, ROLE_NAMES, Scores, role
from inspection.history import History
from inspection.maps import Link, Maps


def show(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        # Text, not str: rich would read [brackets] in users' words as markup.
        table.add_row(
            *(Text(f"{cell:.2f}" if isinstance(cell, float) else str(cell)) for cell in row)
        )
    Console(width=200).print(table)


def show_heads(scores: Scores, uniform: dict[str, float]) -> None:
    names = [*PATTERNS, "entropy"]
    roles = {at: role(scores, *at) for at in np.ndindex(*scores["share"].shape)}
    rows = [
        [f"{layer}.{head}", found or "-", *(scores[name][layer, head].item() for name in names)]
        for (layer, head), found in roles.items()
    ]
    show(["head", "role", *names], [*rows, ["", "(uniform)", *(uniform[name] for name in names)]])
    print()
    for wanted in (*(ROLE_NAMES.get(name, name) for name in PATTERNS), "dead"):
        heads = [f"{layer}.{head}" for (layer, head), found in roles.items() if found == wanted]
        print(f"{wanted}: {', '.join(heads) or 'none found'}")


def show_reading(maps: Maps, head: tuple[int, int] | None) -> None:
    """For one head, what each token reads most; otherwise, each head's strongest link."""
    labels = maps.labels
    if head:
        best, keys = maps.weights[maps.layers.index(head[0]), head[1]].max(-1)
        reads = zip(labels, (labels[key] for key in keys), best.tolist(), strict=True)
        return show(["query", "reads most", "weight"], reads)
    rows = []
    for row, number in np.ndindex(*maps.weights.shape[:2]):
        # Early queries have few keys, so compare each weight with an even share.
        weights = maps.weights[row, number]
        excess = weights - 1 / (weights > 0).sum(-1, keepdim=True)
        query, key = divmod(int(excess.argmax()), len(labels))
        rows.append(
            [f"{maps.layers[row]}.{number}", labels[query], labels[key], weights[query, key].item()]
        )
    show(["head", "query", "reads", "weight"], rows)


def show_links(links: list[Link]) -> None:
    rows = ([f"{link.layer}.{link.head}", *link[2:]] for link in links)
    show(["head", "weight", "strongest rival", "its weight"], rows)


def show_ablations(loss: float, changes: Tensor) -> None:
    heads = sorted(np.ndindex(*changes.shape), key=lambda at: -changes[at].item())
    print(f"loss with every head: {loss:.4f} nats per token\n")
    show(["head", "change in loss"], ([f"{a}.{b}", f"{changes[a, b]:+.4f}"] for a, b in heads))


def show_history(history: History) -> None:
    bits, rows = dict(history.validations), []
    for time, step in enumerate(history.steps):
        rows.append([str(step), f"{bits[step]:.3f}" if step in bits else ""])
        for scores in (history.scores[name][time] for name in PATTERNS):
            layer, head = divmod(int(scores.argmax()), scores.size(1))
            rows[-1].append(f"{scores[layer, head]:.2f} ({layer}.{head})")
    show(["step", "bits per byte", *(f"best {name}" for name in PATTERNS)], rows)
    print(f"\nat or above {CUT_OFF} since:")
    for name in PATTERNS:
        formed = ", ".join(f"{head} at step {step}" for step, head in history.formed(name))
        print(f"{ROLE_NAMES.get(name, name)}: {formed or 'none found'}")
