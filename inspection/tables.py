"""Inspection results as tables for a terminal."""

from collections.abc import Iterable, Sequence

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text
from torch import Tensor

from inspection.heads import CUT_OFF, ROLES, Head, History, Scores, best, dotted, role
from inspection.maps import Link, Maps
from inspection.report import RANKED


def show(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        cells = (f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row)
        table.add_row(*map(Text, cells))  # rich would read [brackets] in a plain string as markup
    Console(width=200).print(table)


def show_nearest(scores: Scores, patterns: list[str]) -> None:
    """One line for the roles that no head has."""
    nearest = (f"{ROLES[p]} {dotted(best(scores[p]))} ({scores[p].max():.2f})" for p in patterns)
    if patterns:
        print(f"nearest to a role, which takes {CUT_OFF}: {', '.join(nearest)}")


def show_heads(scores: Scores, uniform: dict[str, float]) -> None:
    names, rows = [*ROLES, "entropy"], []
    holders: dict[str, list[str]] = {}
    for layer, head in np.ndindex(*scores["share"].shape):
        found = role(scores, layer, head)
        holders.setdefault(found, []).append(f"{layer}.{head}")
        rows.append(
            [f"{layer}.{head}", found or "-", *(scores[n][layer, head].item() for n in names)]
        )
    show(["head", "role", *names], [*rows, ["", "(uniform)", *(uniform[name] for name in names)]])
    print()
    for found in filter(None, holders):
        print(f"{found}: {', '.join(holders[found])}")
    show_nearest(scores, [pattern for pattern in ROLES if scores[pattern].max() < CUT_OFF])


def show_reading(maps: Maps, head: Head | None) -> None:
    """Each token's surprise; and what it reads most in one head, or each head's strongest link."""
    labels, surprise = maps.labels, ["-", *maps.surprise[1:].tolist()]
    if head:
        most, keys = maps.map(head).max(-1)
        reads = zip(labels, (labels[key] for key in keys), most.tolist(), surprise, strict=True)
        return show(["query", "reads most", "weight", "surprise, bits"], reads)
    predictions = zip(labels, surprise, maps.likeliest, strict=True)
    tokens = ([label, bits, *likeliest[0]] for label, bits, likeliest in predictions)
    show(["token", "surprise, bits", "likeliest next", "its chance"], tokens)
    print()
    rows, even = [], 1 / maps.mask.sum(-1, keepdim=True)  # early queries have few keys to share out
    for each in maps.heads:
        query, key = best(maps.map(each) - even)
        rows.append([dotted(each), labels[query], labels[key], maps.map(each)[query, key].item()])
    show(["head", "query", "reads", "weight"], rows)


def show_links(links: list[Link]) -> None:
    rows = ([dotted(link[:2]), *link[2:]] for link in links[:RANKED])
    show(["head", "weight", "strongest rival", "its weight"], rows)
    if len(links) > RANKED:
        print(f"\nthe best {RANKED} of {len(links)} heads; --out F.json saves them all")


def show_ablations(loss: float, changes: Tensor) -> None:
    heads = sorted(np.ndindex(*changes.shape), key=lambda head: -changes[head].item())
    print(f"loss with every head: {loss:.4f} nats per token\n")
    show(["head", "change in loss"], ([f"{a}.{b}", f"{changes[a, b]:+.4f}"] for a, b in heads))


def show_history(history: History) -> None:
    bits, rows = dict(history.validations), []
    for time, step in enumerate(history.steps):
        rows.append([str(step), f"{bits[step]:.3f}" if step in bits else ""])
        for scores in (history.scores[name][time] for name in ROLES):
            rows[-1].append(f"{scores.max():.2f} ({dotted(best(scores))})")
    show(["step", "bits per byte", *(f"best {name}" for name in ROLES)], rows)
    print()
    for pattern, name in ROLES.items():
        if formed := history.formed(pattern):
            print(f"{name}: {', '.join(f'{head} since step {step}' for step, head in formed)}")
    last = {pattern: scores[-1] for pattern, scores in history.scores.items()}
    show_nearest(last, [pattern for pattern in ROLES if not history.formed(pattern)])
