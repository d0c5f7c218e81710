"""The files that maps are saved as: the page, a figure, or numbers."""

import base64
import html
import json
import math
import re
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from torch import Tensor

from common.files import replacing, write
from common.messages import HeedError, notice
from inspection.heads import CUT_OFF, Head, dotted, ranked, role, rounded
from inspection.maps import Maps, Words

PICTURES = (".html", ".png", ".svg", ".pdf")
NUMBERS = (".json", ".npz")
# Those of a run's or a Hugging Face model's files that have a suffix we save with.
MODEL_FILES = re.compile(
    r"(?i)loss\.png|(.*[._])?(config|tokenizer|vocab|vocabulary|summary|tokens(_map)?|index)\.json"
)

# In index.html, {main} stands for main.js, and so on.
PAGE = {path.stem: path.read_text("utf-8") for path in Path(__file__).parent.glob("page/[a-z]*")}
PAGE_CELLS = 24_000_000  # weights on one page: 45 heads at 1,024 tokens
SMALL = 0.001  # weights under this keep one byte of their two
RANKED = 10  # heads in a link's ranking


class Report(Maps):
    """What `lm.attention` returns. Scores and snapshots are fetched only when they are shown."""

    def __repr__(self) -> str:
        return f"<attention maps {list(self.weights.shape)}: layer, head, query, key>"

    def _repr_html_(self) -> str:
        return PAGE["notebook"].format(page=html.escape(self.html()))

    def html(self, head: Head | None = None, link: Words | None = None) -> str:
        data = json.dumps(page_content(self, head, link), default=listed)
        return PAGE["index"].format(data=data.replace("<", "\\u003c"), **PAGE)

    def save(self, path: str | Path, head: Head | None = None, link: Words | None = None) -> None:
        """The suffix picks the format. `head` is (layer, head), and `link` is (query, key)."""
        path = checked_path(path)
        if head not in (None, *self.heads):
            example = min(self.heads)
            raise HeedError(f"these maps have no head {head!r}; give a tuple such as {example}")
        suffix = path.suffix.lower()
        if suffix == ".html":
            write(path, self.html(head, link).encode())
        elif suffix in PICTURES:
            from inspection.figures import heatmaps, link_bars, save_figure  # slow to import

            figure = link_bars(self, link, head) if link else heatmaps(self, head)
            save_figure(figure, path, self.lm.name, self.lm.step)
        else:
            numbers: dict = {"labels": self.labels, "surprise": self.surprise}
            if head:
                numbers.update(head=head, weights=self.heads[head])
            else:
                numbers.update(layers=self.layers, weights=self.weights)
            if link:
                weights = [found.weight for found in sorted(self.link(*link))]
                numbers["link"] = np.reshape(weights, (len(self.layers), -1))
            save_numbers(numbers, path, self.lm.name, self.lm.step)


def page_content(report: Report, head: Head | None, link: Words | None) -> dict:
    """What the page's scripts read: as many heads as fit, and then as many snapshots."""
    maps = report.unmerged or report  # the page merges words itself
    lm = maps.lm
    pieces = maps.pieces
    words = pieces.words()
    wanted = [head] if head else []
    ends = []
    if link:
        wanted += [found[:2] for found in maps.link(*link)[:RANKED]]
        ends = [list(end) for end in words.link(*link)]
    # Then the heads that rank first for the most strong links, leaving out the sink.
    most, winner = maps.weights.flatten(0, 1)[..., 1:].max(0)
    every = list(maps.heads)
    won = winner.flatten().bincount(most.flatten() ** 2, len(every))
    wanted += [every[index] for (index,) in ranked(won)]

    cells = math.comb(len(maps.ids) + 1, 2)  # in a map's lower triangle
    room = max(1, PAGE_CELLS // cells)  # in maps
    heads = sorted(list(dict.fromkeys(wanted))[:room])
    others = lm.other_snapshots()
    more = min(len(others), room // len(heads) - 1)
    held = []
    if room < len(every):
        held.append(f"{room} of {len(every)} heads")
    if more < len(others):
        held.append(f"{more + 1} of {len(others) + 1} snapshots")
    note = ""
    if held:
        note = f"At this length the page holds {' and '.join(held)}."
        notice(note)

    def snapshot(maps: Maps) -> dict:
        scores = maps.lm.heads()
        return {
            "step": maps.lm.step,
            "maps": packed(map(maps.heads.get, heads)),
            "roles": [role(scores, head) for head in heads],
            "scores": rounded(scores),
            "surprise": maps.surprise,
            "likeliest": maps.likeliest,
        }

    snapshots = [snapshot(maps)]
    for index in range(more):  # evenly spread
        other = lm.snapshot(others[index * len(others) // more])
        snapshots.append(snapshot(Maps(other, maps.ids, maps.only_layer)))
    history = lm.history()
    return {
        "name": lm.name,
        "start": f"step={lm.step}&head={dotted(wanted[0])}{'&words' if report.unmerged else ''}",
        "link": ends,
        "heads": list(map(dotted, heads)),
        "allHeads": len(every),
        "headsPerLayer": maps.weights.size(1),
        "snapshots": snapshots,
        "mask": packed([maps.mask]),
        "pieces": {"labels": pieces.labels(), "text": list(pieces.spelled())},
        "words": {"labels": words.labels(), "text": list(words.spelled())},
        "wordOfPiece": pieces.word_of_piece,
        "rightToLeft": pieces.right_to_left,
        "history": history and history.numbers(),
        "reference": f"Sink, entropy and share are measured on {lm.reference[1]}.",
        "cutOff": CUT_OFF,
        "note": note,
    }


def packed(maps: Iterable) -> str:
    """Lower triangles, as the weights' square roots, which keep a diffuse row's small weights."""
    # Runs and Huffman codes only: searching for longer matches is slow and finds none.
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)
    content = b""
    for square in maps:
        weights = square.numpy()[np.tri(len(square), dtype=bool)]
        levels = np.rint(0xFFFF * weights**0.5).astype(np.uint16)
        levels = np.where(weights < SMALL, (levels + 0x80) & 0xFF00, levels)
        # All the high bytes, and then all the low ones.
        halves = np.array(np.divmod(levels, 256), np.uint8)
        content += deflater.compress(halves.data)
    return base64.b64encode(content + deflater.flush()).decode()


def save_numbers(numbers: dict, path: Path, name: str, step: int | None) -> None:
    numbers = {"model": name} | numbers
    if step is not None:
        numbers["step"] = step
    with replacing(path) as file:
        if path.suffix.lower() == ".npz":
            np.savez(file, **numbers)
        else:
            file.write(json.dumps(numbers, ensure_ascii=False, default=listed).encode())


def listed(tensor: Tensor) -> list:
    """JSON has no NaN, and a masked array lists its gaps as None."""
    return np.ma.masked_invalid(tensor).tolist()


def checked_path(name: str | Path) -> Path:
    """A file that we can write. Saving replaces a link, so what it points to needs no check."""
    path = Path(name).expanduser()
    formats = PICTURES + NUMBERS
    if path.suffix.lower() not in formats:
        raise HeedError(f"cannot save {path}: its name must end in one of {', '.join(formats)}")
    if not path.parent.is_dir():
        raise HeedError(f"cannot save {path}: there is no folder {path.parent}")
    if MODEL_FILES.fullmatch(path.name) and any(path.parent.glob("*.safetensors")):
        raise HeedError(f"cannot save {path}: it belongs to a model; choose another name")
    return path
