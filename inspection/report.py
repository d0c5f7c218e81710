"""Attention maps together with what is known of the heads, and the files that they are saved as."""

import html
import json
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from common.files import replacing, write
from common.messages import HeedError
from inspection.heads import Scores, role
from inspection.history import History
from inspection.maps import Maps
from inspection.page import page

FIGURES = (".png", ".svg", ".pdf")
NUMBERS = (".json", ".npz")


@dataclass(repr=False)
class Report(Maps):
    """What `lm.attention` returns. Scores and history are worked out only if they are shown."""

    scores: Callable[[], Scores]
    history: Callable[[], History | None]

    def __repr__(self) -> str:
        return f"<attention maps {list(self.weights.shape)}: layer, head, query, key>"

    def roles(self) -> list[list[str]]:
        scores = self.scores()
        layers, heads = scores["share"].shape
        return [[role(scores, layer, head) for head in range(heads)] for layer in range(layers)]

    def html(self, head: tuple[int, int] | None = None) -> str:
        return page(self, self.roles(), self.scores(), self.history(), head)

    def _repr_html_(self) -> str:
        # A frame keeps two pages in one notebook apart.
        frame = 'sandbox="allow-scripts" style="width:100%;height:820px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html())}"></iframe>'

    def numbers(self, head: tuple[int, int] | None = None) -> dict[str, Any]:
        if head is None:
            return {"labels": self.labels, "layers": self.layers, "weights": self.weights}
        weights = self.weights[self.layers.index(head[0]), head[1]]
        return {"labels": self.labels, "head": head, "weights": weights}

    def save(self, path: str | os.PathLike[str], head: tuple[int, int] | None = None) -> None:
        """The suffix picks the format. `head` is (layer, head); without it, all heads are saved."""
        path = checked_path(path)
        if head and not (head[0] in self.layers and 0 <= head[1] < self.weights.size(1)):
            raise HeedError(f"these maps have no head {head[0]}.{head[1]}")
        if path.suffix.lower() == ".html":
            write(path, self.html(head).encode())
        elif path.suffix.lower() in NUMBERS:
            save_numbers(self.numbers(head), path)
        else:
            from inspection.figures import grid, heatmap, save_figure

            if head is None:
                return save_figure(grid(self, self.roles()), path)
            save_figure(heatmap(self, *head, f"Layer {head[0]}, head {head[1]}"), path)


def checked_path(name: str | os.PathLike[str]) -> Path:
    path, formats = Path(name), (".html", *FIGURES, *NUMBERS)
    if path.suffix.lower() not in formats:
        raise HeedError(f"cannot save {path}: its name must end in one of {', '.join(formats)}")
    if not path.parent.is_dir():
        raise HeedError(f"cannot save {path}: there is no folder {path.parent}")
    return path


def save_numbers(numbers: dict[str, Any], path: Path) -> None:
    if path.suffix.lower() == ".json":
        return write(
            path, json.dumps(numbers, ensure_ascii=False, default=lambda x: x.tolist()).encode()
        )
    arrays: dict[str, Any] = {name: np.asarray(value) for name, value in numbers.items()}
    with replacing(path) as file:
        np.savez(file, **arrays)
