"""Inspection results as tables for a terminal."""

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

from inspection.heads import CUT_OFF, ROLES, Head, History, Scores, dotted, ranked, role, top
from inspection.maps import Link, Maps
from inspection.report import RANKED


def show(columns: list, rows: list) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, str) else f"{cell:.2f}" for cell in row))
    # Rich would otherwise read a user's [brackets] and :colons: as markup.
    Console(width=200, markup=False, emoji=False).print(table, "")


def show_heads(scores: Scores, uniform: Scores) -> None:
    heads = list(np.ndindex(scores["share"].shape))
    rows: list = []
    for head in heads:
        values = [scores[name][head] for name in uniform]
        rows.append([dotted(head), role(scores, head) or "-", *values])
    rows.append(["", "(uniform)", *map(float, uniform.values())])
    show(["head", "role", *uniform], rows)
    for pattern, name in ROLES.items():
        holders = ", ".join(dotted(head) for head in heads if role(scores, head) == name)
        nearest = f"none; it takes {CUT_OFF}, and the best score is {top(scores[pattern])}"
        print(f"{name}: {holders or nearest}")


def show_reading(maps: Maps, head: Head | None) -> None:
    """Each token's surprise; and what it reads most in one head, or each head's strongest link."""
    labels = maps.labels
    columns = ["token", "surprise, bits", "likeliest next", "its chance"]
    rows = [[label, maps.surprise[n], *maps.likeliest[n][0]] for n, label in enumerate(labels)]
    rows[0][1] = "-"  # nothing predicts the first token
    if head:
        for query, weights in enumerate(maps.map(head)):
            rows[query] += [labels[weights.argmax()], weights.max()]
        return show([*columns, "reads most", "weight"], rows)
    show(columns, rows)
    even = 1 / maps.mask.sum(-1, keepdim=True)  # an early query has few keys, so large weights
    rows = []
    for head in maps.heads:
        weights = maps.map(head)
        query, key = divmod(int((weights - even).argmax()), len(labels))
        rows.append([dotted(head), labels[query], labels[key], weights[query, key]])
    show(["head", "query", "reads", "weight"], rows)


def show_links(links: list[Link], head: Head | None) -> None:
    links = [link for link in links if head in (None, link[:2])]
    rows = [[dotted(link), *link[2:]] for link in links[:RANKED]]
    show(["head", "weight", "strongest rival", "its weight"], rows)
    if len(links) > RANKED:
        print(f"the best {RANKED} of {len(links)} heads; --out F.json saves them all")


def show_ablations(loss: float, changes: Tensor) -> None:
    rows = [[dotted(head), f"{changes[head]:+.4f}"] for head in ranked(changes)]
    print(f"loss with every head: {loss:.4f} nats per token\n")
    show(["head", "change in loss"], rows)


def show_history(history: History) -> None:
    bits = {step: f"{value:.3f}" for step, value in history.validations}
    rows = []
    for time, step in enumerate(history.steps):
        best = [top(scores[time]) for scores in history.scores.values()]
        rows.append([str(step), bits.get(step, ""), *best])
    show(["step", "bits per byte", *(f"best {pattern}" for pattern in ROLES)], rows)
    for pattern, name in ROLES.items():
        if formed := history.formed(pattern):
            print(f"{name}: {', '.join(f'{head} since step {step}' for step, head in formed)}")
