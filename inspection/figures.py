"""Figures for a paper or a slide: a heatmap, a grid of heads, a link, and the heads' history."""

import functools
import math
import textwrap
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager, get_font

from common.files import replacing
from inspection.heads import CUT_OFF, ROLES, Head, History, Scores, dotted, role
from inspection.maps import Maps

MOST_NUMBERS = 24  # tokens up to which a cell has room for its value
MOST_LABELS = 80
LINK_HEADS, LINK_WORDS = 4, 14
BLUE, ORANGE = "#2171b5", "#b3400a"
SHADES = matplotlib.colormaps["Blues"].with_extremes(bad="0.82")
SCALE = "Weight (grey: masked)"
# DejaVu Sans comes with matplotlib and has Arabic; Chinese and most emoji need one of these.
FALLBACKS = ["Noto Sans CJK SC", "Noto Sans CJK JP", "PingFang SC", "Microsoft YaHei"]
FALLBACKS += ["WenQuanYi Zen Hei", "Noto Sans Devanagari", "Arial Unicode MS", "Noto Emoji"]
FALLBACKS += ["Segoe UI Emoji", "Symbola"]


def save_figure(figure: Figure, path: Path, name: str, step: int | None) -> None:
    origin = isolated(name) + ("" if step is None else f", step {step}")
    figure.text(0.5, 1, origin, ha="center", va="bottom", color="0.3", **user_text(10))
    with replacing(path) as file, matplotlib.rc_context({"pdf.fonttype": 42}):  # not Type 3
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150, bbox_inches="tight")


@functools.cache
def fonts() -> list[str]:
    installed = {font.name for font in fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in FALLBACKS if name in installed)]


@functools.cache
def drawable(character: str) -> str:
    """The character, or its number if no font has it."""
    faces = (get_font(fontManager.findfont(name)) for name in fonts())
    found = any(face.get_char_index(ord(character)) for face in faces)
    return character if found else f"U+{ord(character):04X}"


def isolated(text: str) -> str:
    """A user's text, whose direction must not spill into the words around it."""
    return f"\u2068{''.join(map(drawable, text))}\u2069"


def user_text(size: float) -> dict[str, Any]:
    return {"fontsize": size, "fontfamily": fonts(), "parse_math": False}


def drawn_labels(labels: list[str]) -> list[str]:
    short = (label if len(label) <= 40 else label[:39] + "\u2026" for label in labels)
    return ["".join(map(drawable, label)) for label in short]


def draw_map(axes: Axes, maps: Maps, head: Head, pixels: int, label_size: float) -> None:
    count = len(maps.mask)
    shrink = math.ceil(count / pixels)  # by each block's maximum, so that thin diagonals survive
    image = F.max_pool2d(maps.map(head).where(maps.mask, -1)[None], shrink, ceil_mode=True)[0]
    edge = len(image) * shrink - 0.5
    cells, extent = np.ma.masked_less(image.numpy(), 0), (-0.5, edge, edge, -0.5)
    axes.imshow(cells, SHADES, vmin=0, vmax=1, interpolation="nearest", extent=extent)
    axes.set(xlim=(-0.5, count - 0.5), ylim=(count - 0.5, -0.5))
    if label_size:
        labels = drawn_labels(maps.pieces.labels(joined=True))
        axes.set_xticks(range(count), labels, rotation=90, **user_text(label_size))
        axes.set_yticks(range(count), labels, **user_text(label_size))
    if maps.pieces.right_to_left:
        axes.invert_xaxis()
        axes.yaxis.tick_right()
        axes.yaxis.set_label_position("right")


def heatmap(maps: Maps, scores: Scores, head: Head) -> Figure:
    count = len(maps.mask)
    side = min(12, max(4.5, 2 + 0.42 * count)) if count <= MOST_LABELS else 8
    figure = Figure((side + 1, side), layout="compressed")
    axes = figure.subplots()
    draw_map(axes, maps, head, 900, min(11, 560 / count) if count <= MOST_LABELS else 0)
    title = f"Layer {head[0]}, head {head[1]}: {role(scores, *head)}".removesuffix(": ")
    axes.set(xlabel="Keys", ylabel="Queries", title=title)
    side_of_bar = "left" if maps.pieces.right_to_left else "right"
    figure.colorbar(axes.images[0], label=SCALE, shrink=0.7, location=side_of_bar)
    centred: dict[str, Any] = {"ha": "center", "va": "center", "size": 8, "in_layout": False}
    for row, column in maps.mask.nonzero().tolist() if count <= MOST_NUMBERS else ():
        value = maps.map(head)[row, column].item()
        axes.text(column, row, f"{value:.2f}", c="white" if value > 0.65 else "black", **centred)
    return figure


def grid(maps: Maps, scores: Scores) -> Figure:
    layers, heads, count, _ = maps.weights.shape
    labelled, mirrored = count <= 20 and layers * heads <= 64, maps.pieces.right_to_left
    side = 2.2 if labelled else 1.4
    figure = Figure((heads * side, layers * side * 1.15))
    # Fixed spacing: a layout engine takes minutes over hundreds of heads.
    edges = {"left": 0, "right": 1, "bottom": 0, "top": 1 - 0.45 / figure.get_figheight()}
    spacing = edges | {"wspace": 0.08, "hspace": 0.3}
    panels = figure.subplots(layers, heads, squeeze=False, gridspec_kw=spacing)
    for axes, head in zip(panels.flat, maps.heads, strict=True):
        bottom, outer = head[0] == maps.layers[-1], head[1] == (heads - 1 if mirrored else 0)
        draw_map(axes, maps, head, int(side * 110), 7 if labelled and (bottom or outer) else 0)
        title = textwrap.fill(f"{dotted(head)} {role(scores, *head)}", 20)
        axes.set_title(title, size=8, y=1, pad=3)
        for axis, name, at_edge in ((axes.xaxis, "Keys", bottom), (axes.yaxis, "Queries", outer)):
            axis.set_label_text(name if at_edge else "")
            if not (labelled and at_edge):
                axis.set_ticks([])
    bar = panels[0, 0 if mirrored else -1].inset_axes((-0.14 if mirrored else 1.08, 0, 0.06, 1))
    location = "left" if mirrored else "right"
    figure.colorbar(panels[0, 0].images[0], bar, label=SCALE, location=location)
    return figure


def link_lines(maps: Maps, scores: Scores, link: tuple[str, str], head: Head | None) -> Figure:
    """For the best few heads or for one, lines from the query to the words that it reads."""
    reading, keys = maps.reading(*link)
    heads = [head] if head else [found[:2] for found in maps.link(*link)[:LINK_HEADS]]
    reading = reading[[maps.heads.index(head) for head in heads]]
    words = sorted({*keys, *reading.amax(0).argsort(descending=True)[:LINK_WORDS].tolist()})
    labels = drawn_labels(maps.pieces.words().labels(joined=True))
    if len(words) < reading.size(1):  # some are left out, so say where these stand
        labels = [f"\u2068{label}\u2069 ({position})" for position, label in enumerate(labels)]
    query, key = map(isolated, link)
    near, far = ("left", "right") if maps.pieces.right_to_left else ("right", "left")
    figure = Figure((max(4.5, 3.2 * len(heads)), 1.6 + 0.36 * len(words)), layout="constrained")
    figure.suptitle(f"\u200e\u201c{query}\u201d reads \u201c{key}\u201d", **user_text(16))
    panels = figure.subplots(1, len(heads), squeeze=False)[0]
    for axes, head, weights in zip(panels, heads, reading, strict=True):
        middle = (len(words) - 1) / 2
        axes.text(-0.1, middle, query, ha=near, va="center", **user_text(13))
        for row, word in enumerate(words):
            weight, colour = weights[word].item(), ORANGE if word in keys else BLUE
            line: dict[str, Any] = {"linewidth": 12 * weight, "alpha": min(1, 0.3 + weight)}
            axes.plot([0, 1], [middle, row], color=colour, solid_capstyle="round", **line)
            text = {"ha": far, "va": "center", "color": ORANGE if word in keys else "black"}
            axes.text(1.08, row, f"{weight:.2f}", **text | user_text(10))
            axes.text(1.58, row, labels[word], **text | user_text(12))
        title = f"Head {dotted(head)}: {weights[keys].sum():.2f}\n{role(scores, *head)}"
        axes.set(xlim=(-0.4, 2.4), ylim=(len(words) - 0.5, -0.5), title=title)
        axes.xaxis.set_inverted(maps.pieces.right_to_left)
        axes.set_axis_off()
    return figure


def history_plot(history: History) -> Figure:
    figure = Figure((7, 9), layout="constrained")
    top, *panels = figure.subplots(1 + len(ROLES), sharex=True)
    bits = dict(history.validations)
    top.plot(bits.keys(), bits.values(), "k.-")
    top.set_ylabel("held-out bits per byte")
    for axes, (pattern, name) in zip(panels, ROLES.items(), strict=True):
        scores = history.scores[pattern].flatten(1)
        axes.plot(history.steps, scores.numpy(), color="0.85", linewidth=1)
        for index in scores[-1].argsort(descending=True)[:3].tolist():
            label = dotted(divmod(index, history.scores[pattern].size(2)))
            axes.plot(history.steps, scores[:, index].numpy(), ".-", label=label)
        axes.axhline(CUT_OFF, color="0.5", linestyle=":")
        axes.set(ylabel=name, ylim=(0, 1.05))
        axes.legend(title="head", ncols=3, fontsize=8, title_fontsize=8)
    panels[-1].set_xlabel("step")
    return figure
