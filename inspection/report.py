"""Maps together with what is known of their model, and the files that they are saved as."""

import base64
import html
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

from common.files import replacing, write
from common.messages import HeedError, notice
from configs.stored import is_run
from inspection.heads import CUT_OFF, Head, History, Scores, dotted, role, rounded
from inspection.maps import Maps

FIGURES = (".png", ".svg", ".pdf")
NUMBERS = (".json", ".npz")
# Those of a run's or a Hugging Face model's files that have a suffix we save with.
RUN_FILES = re.compile(r"(vocabulary|summary)\.json|loss\.png", re.IGNORECASE)
MODEL_FILES = re.compile(
    r"(.*[._])?(config|tokenizer|vocab|tokens(_map)?|index)\.json", re.IGNORECASE
)

PAGE = Path(__file__).with_name("page")
SCRIPTS = ("drawing", "weights", "state", "text", "heatmap", "heads", "training", "main")
PAGE_CELLS = 24_000_000  # weights on one page: 45 heads at 1,024 tokens
EXACT_CELLS = 2_000_000  # on a page with more, weights under 0.01 keep one byte of their two
RANKED = 10  # heads in a link's ranking

Words = tuple[str, str]  # a link's query and key


@dataclass(repr=False)
class Report(Maps):
    """What `lm.attention` returns. The functions are called only if their results are shown."""

    name: str
    step: int | None
    scores: Callable[[], Scores]
    reference: Callable[[], str]  # which text the scores come from
    history: Callable[[], History | None]
    other_steps: Callable[[], list[Callable[[], "Report"]]]  # this text in the other snapshots

    def __repr__(self) -> str:
        return f"<attention maps {list(self.weights.shape)}: layer, head, query, key>"

    def _repr_html_(self) -> str:
        # A frame keeps two pages in one notebook apart.
        frame = 'sandbox="allow-scripts" style="width:100%;height:860px;border:0"'
        return f'<iframe {frame} srcdoc="{html.escape(self.html())}"></iframe>'

    def html(self, head: Head | None = None, link: Words | None = None) -> str:
        content = page_content(self.unmerged or self, head, link, words=bool(self.unmerged))
        data = json.dumps(content, ensure_ascii=False, separators=(",", ":"))
        script = "\n".join((PAGE / f"{name}.js").read_text("utf-8") for name in SCRIPTS)
        page = (
            (PAGE / "index.html").read_text("utf-8").replace("/*SCRIPT*/", f'"use strict";{script}')
        )
        page = page.replace("/*STYLE*/", (PAGE / "style.css").read_text("utf-8"))
        return page.replace("/*DATA*/", data.replace("<", "\\u003c"))

    def save(
        self, path: str | os.PathLike[str], head: Head | None = None, link: Words | None = None
    ) -> None:
        """The suffix picks the format. `head` is (layer, head), and `link` is (query, key)."""
        if isinstance(head, str | int):
            raise HeedError(f"head= takes (layer, head), such as (0, 1), not {head!r}")
        path, head = checked_path(path), head and (head[0], head[1])
        if head and head not in self.heads:
            raise HeedError(f"these maps have no head {dotted(head)}")
        if path.suffix.lower() == ".html":
            return write(path, self.html(head, link).encode())
        if path.suffix.lower() in NUMBERS:
            which = {"head": head} if head else {"layers": self.layers}
            weights = self.map(head) if head else self.weights
            numbers = {
                "labels": self.labels,
                **which,
                "weights": weights,
                "surprise": self.surprise,
            }
            if link:
                reading, keys = self.reading(*link)
                numbers["link"] = reading[:, keys].sum(-1).view(len(self.layers), -1)
            return save_numbers(numbers, path, self.name, self.step)
        from inspection.figures import grid, heatmap, link_lines, save_figure  # matplotlib is slow

        if link:
            figure = link_lines(self, self.scores(), link, head)
        else:
            figure = heatmap(self, self.scores(), head) if head else grid(self, self.scores())
        save_figure(figure, path, self.name, self.step)


def page_content(report: Report, head: Head | None, link: Words | None, words: bool) -> dict:
    """What the page's scripts read: as many heads as fit, and then as many snapshots."""
    pieces, cells = report.pieces, len(report.mask) * (len(report.mask) + 1) // 2
    asked = [head] if head else []
    asked += [found[:2] for found in report.link(*link)[:RANKED]] if link else []
    ranked = list(dict.fromkeys(asked + by_links_won(report)))[: max(1, PAGE_CELLS // cells)]
    heads, others = sorted(ranked), report.other_steps()
    room = min(len(others), max(0, PAGE_CELLS // (cells * len(heads)) - 1))
    chosen = [others[len(others) * (2 * n + 1) // (2 * room)] for n in range(room)]  # evenly spread
    notes = []
    if len(heads) < len(report.heads):
        notes.append(f"At this length the page holds {len(heads)} of {len(report.heads)} heads.")
    if room < len(others):
        notes.append(f"At this length the page holds {room + 1} of {len(others) + 1} snapshots.")
    for note in notes:
        notice(note)

    def snapshot(maps: Report) -> dict[str, Any]:
        scores = maps.scores()
        return {
            "step": maps.step,
            "maps": packed(map(maps.map, heads), cells * len(heads) * (room + 1) <= EXACT_CELLS),
            "roles": [role(scores, *head) for head in heads],
            "scores": rounded(scores),
            "surprise": maps.surprise.nan_to_num().double().round(decimals=4).tolist(),
            "likeliest": [[(text, round(p, 5)) for text, p in row] for row in maps.likeliest],
        }

    start = f"step={report.step}&head={dotted(ranked[0])}{'&words' if words else ''}"
    if link:
        start += "&picked=" + ",".join(f"{end[0]}-{end[-1]}" for end in pieces.link(*link))
    snapshots = [snapshot(report), *(snapshot(load()) for load in chosen)]
    history, merged = report.history(), pieces.words()
    return {
        "name": report.name,
        "start": start,
        "heads": [dotted(head) for head in heads],
        "allHeads": len(report.heads),
        "headsPerLayer": report.weights.size(1),
        "snapshots": sorted(snapshots, key=lambda content: content["step"]),
        "mask": packed([report.mask.float()], exact=True),
        "pieces": {"labels": pieces.labels(joined=True), "text": pieces.running()},
        "words": {"labels": merged.labels(joined=True), "text": merged.running()},
        "wordOfPiece": pieces.word_of_piece,
        "rightToLeft": pieces.right_to_left,
        "history": history and history.numbers(),
        "reference": f"Sink, entropy and share are measured on {report.reference()}.",
        "cutOff": CUT_OFF,
        "notes": notes,
    }


def by_links_won(maps: Maps) -> list[Head]:
    """First the heads that top the ranking of most strong links in this text, sinks aside."""
    heads, (most, winner) = maps.heads, maps.weights.flatten(0, 1).max(0)
    most[:, 0] = 0
    won = winner.flatten().bincount(most.flatten().square(), minlength=len(heads))
    return [heads[index] for index in won.argsort(descending=True, stable=True)]


def packed(maps: Iterable[Tensor], exact: bool) -> str:
    """Lower triangles, as the weights' square roots, which keep a diffuse row's small weights."""
    # Runs and Huffman codes only: searching for longer matches is slow and finds none.
    deflater, parts = zlib.compressobj(strategy=zlib.Z_RLE), []
    for weights in maps:
        roots = np.sqrt(weights.numpy()[np.tri(len(weights), dtype=bool)])
        levels = (65535 * roots + 0.5).astype(np.uint16)
        if not exact:
            levels = np.where(roots < 0.1, (levels + 128) & 0xFF00, levels)
        parts += [deflater.compress(half.astype(np.uint8).data) for half in np.divmod(levels, 256)]
    return base64.b64encode(b"".join([*parts, deflater.flush()])).decode()


def save_numbers(numbers: dict[str, Any], path: Path, name: str, step: int | None) -> None:
    numbers = {"model": name} | ({} if step is None else {"step": step}) | numbers
    if path.suffix.lower() == ".npz":
        with replacing(path) as file:
            return np.savez(file, **numbers)

    def listed(tensor: Tensor) -> list:  # JSON has no NaN
        return np.where(tensor.isnan().numpy(), np.array(None), tensor.numpy()).tolist()

    write(path, json.dumps(numbers, ensure_ascii=False, default=listed).encode())


def is_model_file(path: Path) -> bool:
    if is_run(path.parent):
        return bool(RUN_FILES.fullmatch(path.name))
    return bool(MODEL_FILES.fullmatch(path.name) and any(path.parent.glob("*.safetensors")))


def checked_path(name: str | os.PathLike[str], inputs: Iterable[Path] = ()) -> Path:
    """A file that we can write, and that is, by any path or link, no input and no model's own."""
    path, formats = Path(name).expanduser(), (".html", *FIGURES, *NUMBERS)
    if path.suffix.lower() not in formats:
        raise HeedError(f"cannot save {path}: its name must end in one of {', '.join(formats)}")
    if not path.parent.is_dir():
        raise HeedError(f"cannot save {path}: there is no folder {path.parent}")
    is_input = path.exists() and any(other.exists() and path.samefile(other) for other in inputs)
    if is_input or is_model_file(path) or is_model_file(Path(os.path.realpath(path))):
        raise HeedError(
            f"cannot save {path}: it is an input, or a model's own; choose another name"
        )
    return path
