"""Figures for a paper: one head's heatmap, a grid of heads, and the heads' history."""

import functools
import math
from pathlib import Path
from typing import Any

import matplotlib
import torch.nn.functional as F
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import fontManager, get_font
from torch import Tensor

from common.files import replacing
from inspection.heads import CUT_OFF, PATTERNS, ROLE_NAMES
from inspection.history import History
from inspection.labels import Pieces
from inspection.maps import Maps

MOST_NUMBERS = 24  # tokens up to which a cell has room for its value
MOST_LABELS = 80
# DejaVu Sans comes with matplotlib and has Arabic; Chinese and most emoji need one of these.
FALLBACKS = [
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "PingFang SC",
    "Microsoft YaHei",
    "WenQuanYi Zen Hei",
]
FALLBACKS += ["Noto Sans Devanagari", "Arial Unicode MS", "Noto Emoji", "Segoe UI Emoji", "Symbola"]


def save_figure(figure: Figure, path: Path) -> None:
    with replacing(path) as file, matplotlib.rc_context({"pdf.fonttype": 42}):  # not Type 3
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)


@functools.cache
def fonts() -> list[str]:
    installed = {font.name for font in fontManager.ttflist}
    return ["DejaVu Sans", *(name for name in FALLBACKS if name in installed)]


@functools.cache
def drawable(character: str) -> str:
    """The character, or its number if no font has it."""
    found = any(
        get_font(fontManager.findfont(name)).get_char_index(ord(character)) for name in fonts()
    )
    return character if found else f"U+{ord(character):04X}"


def draw_map(axes: Axes, weights: Tensor, pieces: Pieces, pixels: int, label_size: float) -> None:
    count = len(weights)
    shrink = math.ceil(count / pixels)  # by each block's maximum, so that thin diagonals survive
    image = F.max_pool2d(weights[None], shrink, ceil_mode=True)[0]
    edge = len(image) * shrink - 0.5
    axes.imshow(
        image.numpy(),
        "Blues",
        vmin=0,
        vmax=1,
        interpolation="nearest",
        extent=(-0.5, edge, edge, -0.5),
    )
    axes.set(xlim=(-0.5, count - 0.5), ylim=(count - 0.5, -0.5))
    if label_size:
        style: dict[str, Any] = {"fontsize": label_size, "fontfamily": fonts(), "parse_math": False}
        labels = [
            label if len(label) <= 24 else label[:23] + "\u2026"
            for label in pieces.labels(joined=True)
        ]
        labels = ["".join(map(drawable, label)) for label in labels]
        axes.set_xticks(range(count), labels, rotation=90, **style)
        axes.set_yticks(range(count), labels, **style)
    if pieces.right_to_left:
        axes.invert_xaxis()
        axes.yaxis.tick_right()
        axes.yaxis.set_label_position("right")


def heatmap(maps: Maps, layer: int, head: int, title: str) -> Figure:
    weights = maps.weights[maps.layers.index(layer), head]
    count = len(weights)
    side = min(12, max(4.5, 2 + 0.42 * count)) if count <= MOST_LABELS else 8
    figure = Figure((side + 1, side), layout="compressed")
    axes = figure.subplots()
    draw_map(axes, weights, maps.pieces, 900, min(11, 560 / count) if count <= MOST_LABELS else 0)
    axes.set(xlabel="Keys", ylabel="Queries", title=title)
    side_of_bar = "left" if maps.pieces.right_to_left else "right"
    figure.colorbar(axes.images[0], label="Attention weight", shrink=0.7, location=side_of_bar)
    if count <= MOST_NUMBERS:
        for row, column in weights.nonzero().tolist():
            value = weights[row, column].item()
            colour = "white" if value > 0.55 else "black"
            axes.text(
                column,
                row,
                f"{value:.2f}",
                ha="center",
                va="center",
                size=8,
                c=colour,
                in_layout=False,
            )
    return figure


def grid(maps: Maps, roles: list[list[str]]) -> Figure:
    layers, heads, count, _ = maps.weights.shape
    labelled = count <= 20 and layers * heads <= 64
    side, margin = (2.2, 1.3) if labelled else (1.3, 0.6)
    width, height = heads * side + 2 * margin, layers * side + margin + 0.4
    figure = Figure((width, height))
    # Fixed margins: a layout engine takes minutes over hundreds of heads.
    spacing = {"left": margin / width, "right": 1 - margin / width, "wspace": 0.08, "hspace": 0.25}
    spacing |= {"bottom": margin / height, "top": 1 - 0.4 / height}
    panels = figure.subplots(layers, heads, squeeze=False, gridspec_kw=spacing)
    mirrored = maps.pieces.right_to_left
    for row, layer in enumerate(maps.layers):
        for head in range(heads):
            axes, bottom, outer = (
                panels[row, head],
                row == layers - 1,
                head == (heads - 1 if mirrored else 0),
            )
            draw_map(
                axes,
                maps.weights[row, head],
                maps.pieces,
                int(side * 110),
                7 * (labelled and (bottom or outer)),
            )
            axes.set_title(f"{layer}.{head} {roles[layer][head]}", size=9, y=1, pad=3)
            axes.set(xlabel="Keys" * bottom, ylabel="Queries" * outer)
            for axis, at_edge in ((axes.xaxis, bottom), (axes.yaxis, outer)):
                if not (labelled and at_edge):
                    axis.set_ticks([])
    bar = figure.add_axes(
        ((0.1 if mirrored else width - margin + 0.12) / width, 0.4, 0.1 / width, 0.3)
    )
    figure.colorbar(panels[0, 0].images[0], bar).ax.tick_params(labelsize=7)
    return figure


def history_plot(history: History) -> Figure:
    figure = Figure((7, 9), layout="constrained")
    top, *panels = figure.subplots(1 + len(PATTERNS), sharex=True)
    top.plot(
        [step for step, _ in history.validations], [bits for _, bits in history.validations], "ko-"
    )
    top.set_ylabel("held-out bits per byte")
    for axes, pattern in zip(panels, PATTERNS, strict=True):
        scores = history.scores[pattern]
        axes.plot(history.steps, scores.flatten(1).numpy(), color="0.85", linewidth=1)
        for index in scores[-1].flatten().argsort(descending=True)[:3].tolist():
            layer, head = divmod(index, scores.size(2))
            axes.plot(history.steps, scores[:, layer, head].numpy(), ".-", label=f"{layer}.{head}")
        axes.axhline(CUT_OFF, color="0.5", linestyle=":")
        axes.set(ylabel=ROLE_NAMES.get(pattern, pattern), ylim=(0, 1))
        axes.legend(title="head", loc="upper left", ncols=3, fontsize=8, title_fontsize=8)
    panels[-1].set_xlabel("step")
    return figure
