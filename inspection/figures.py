"""Figures for a paper or a slide: heatmaps, a link, and the heads' history."""

from pathlib import Path

import numpy as np
import torch.nn.functional as F
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.font_manager import findfont, fontManager, get_font

from common.files import replacing
from inspection.heads import CUT_OFF, ROLES, Head, History, dotted, ranked, role
from inspection.maps import Maps, Words

DPI = 150
MOST_NUMBERS = 24  # tokens up to which a cell has room for its value
SMALLEST_LABEL = 6  # points
LONGEST_LABEL = 40  # characters
LINK_HEADS = 4
LINK_WORDS = 14
SHADES = colormaps["Blues"].with_extremes(under="0.82")  # masked cells are set to -1
# DejaVu Sans comes with matplotlib and has Arabic; Chinese and most emoji need another font.
FAMILIES = [
    "DejaVu Sans",
    "Noto Sans CJK SC",
    "Noto Sans CJK JP",
    "PingFang SC",
    "Microsoft YaHei",
    "WenQuanYi Zen Hei",
    "Noto Sans Devanagari",
    "Arial Unicode MS",
    "Noto Emoji",
    "Segoe UI Emoji",
]
FONTS = [name for name in FAMILIES if name in fontManager.get_font_names()]
GLYPHS = {code for name in FONTS for code in get_font(findfont(name)).get_charmap()}
# Users' text may contain $, and journals refuse Type 3 fonts.
styled = rc_context({"font.family": FONTS, "text.parse_math": False, "pdf.fonttype": 42})


@styled
def save_figure(figure: Figure, path: Path, name: str, step: int | None) -> None:
    origin = drawn(name)
    if step is not None:
        origin += f", step {step}"
    figure.text(0.5, 1, origin, ha="center", va="bottom")
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=DPI, bbox_inches="tight")


def drawn(text: str) -> str:
    """A user's text, isolated so that its direction does not spill into the words around it."""
    shown = (c if ord(c) in GLYPHS else f"U+{ord(c):04X}" for c in text[:LONGEST_LABEL])
    return f"\u2068{''.join(shown)}\u2069"


@styled
def heatmaps(maps: Maps, head: Head | None) -> Figure:
    """One head's map, or a grid of all of them with a row for each layer."""
    rows, columns, count, _ = maps.weights.shape
    scores = maps.lm.heads()
    heads = maps.heads
    side = 2.2 if len(heads) <= 64 else 1.2  # of a panel, in inches
    if head:
        heads = {head: heads[head]}
        rows = columns = 1
        side = np.clip(0.42 * count, 3.5, 10)
    label_size = min(10, 56 * side / count)
    labels = list(map(drawn, maps.pieces.labels()))
    blocks = min(count, int(side * DPI / 2))  # so that each is about two pixels wide
    edge = count - 0.5
    mirrored = maps.pieces.right_to_left

    # Fixed spacing: a layout engine takes minutes over hundreds of heads.
    width = columns * side + 1
    height = rows * (side + 0.3)
    figure = Figure((width, height))
    figure.subplots_adjust(0, 0, 1, top=1 - 0.4 / height, wspace=0.08)
    for index, each in enumerate(heads):
        axes = figure.add_subplot(rows, columns, index + 1)
        axes.set_xlabel("Keys")
        axes.set_ylabel("Queries")
        title = f"Head {dotted(each)} {role(scores, each)}"
        axes.set_title(title, size=min(12, 5 * side), y=1)
        # Each block shows its largest weight, so that thin diagonals survive.
        cells = F.adaptive_max_pool2d(heads[each].where(maps.mask, -1)[None], blocks)
        image = axes.imshow(
            cells[0].numpy(),
            SHADES,
            vmin=0,
            vmax=1,
            interpolation="nearest",
            extent=(-0.5, edge, edge, -0.5),
        )
        if label_size >= SMALLEST_LABEL:
            axes.set_xticks(range(count), labels, rotation=90, size=label_size)
            axes.set_yticks(range(count), labels, size=label_size)
        if mirrored:
            axes.invert_xaxis()
            axes.yaxis.set(ticks_position="right", label_position="right")
        axes.label_outer(remove_inner_ticks=True)
    if head and count <= MOST_NUMBERS:
        for query, key in maps.mask.nonzero().tolist():
            weight = heads[head][query, key]
            ink = "white" if weight > 0.65 else "black"
            axes.text(
                key,
                query,
                f"{weight:.2f}",
                color=ink,
                size=8,
                ha="center",
                va="center",
            )
    figure.colorbar(
        image,
        ax=figure.axes,
        label="Weight (grey: masked)",
        location="left" if mirrored else "right",
        fraction=0.8 / width,
        shrink=1 / rows,
    )
    return figure


@styled
def link_bars(maps: Maps, link: Words, head: Head | None) -> Figure:
    """For the best few heads or for one, how much the link's query reads each word."""
    scores = maps.lm.heads()
    reading, keys = maps.reading(*link)
    best = [found[:2] for found in maps.link(*link)]
    heads = [head] if head else best[:LINK_HEADS]
    most = np.max([reading[head] for head in heads], 0)
    words = sorted({*keys, *most.argsort()[-LINK_WORDS:]})
    labels = maps.pieces.words().labels()
    names = [f"\u200e{drawn(labels[word])} ({word})" for word in words]
    colours = ["C1" if word in keys else "C0" for word in words]

    figure = Figure((1.5 + 2.5 * len(heads), 1.6 + 0.3 * len(words)), layout="constrained")
    figure.suptitle(f"\u200e\u201c{drawn(link[0])}\u201d reads \u201c{drawn(link[1])}\u201d")
    for index, head in enumerate(heads):
        weights = reading[head].numpy()
        axes = figure.add_subplot(1, len(heads), index + 1, xlim=(0, 1))
        axes.set_title(f"Head {dotted(head)}: {weights[keys].sum():.2f}\n{role(scores, head)}")
        bars = axes.barh(names, weights[words], color=colours)
        axes.bar_label(bars, fmt="%.2f")
        axes.invert_yaxis()
        axes.label_outer()
    return figure


def history_plot(history: History) -> Figure:
    """The held-out loss over each pattern's scores, with the three best heads in colour."""
    figure = Figure((7, 9), layout="constrained")
    top, *panels = figure.subplots(1 + len(ROLES), sharex=True)
    top.plot(*np.reshape(history.validations, (-1, 2)).T, "k.-")
    top.set_ylabel("held-out bits per byte")
    for axes, pattern in zip(panels, ROLES, strict=True):
        scores = history.scores[pattern]
        axes.plot(history.steps, scores.flatten(1), "0.85")
        for layer, head in ranked(scores[-1])[:3]:
            axes.plot(history.steps, scores[:, layer, head], ".-", label=f"{layer}.{head}")
        axes.axhline(CUT_OFF, color="0.5", linestyle=":")
        axes.set_ylabel(ROLES[pattern])
        axes.set_ylim(0, 1.05)
        axes.legend(title="head")
    figure.supxlabel("step")
    return figure
