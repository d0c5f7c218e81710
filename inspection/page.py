"""The self-contained page: page.html, with its style, its script and the maps packed into it."""

import base64
import json
import zlib
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from common.messages import listing, notice
from inspection.heads import CUT_OFF, Scores
from inspection.history import History
from inspection.maps import Maps

MAX_CELLS = 24_000_000  # weights on one page: 45 heads at 1,024 tokens


def packed(weights: Tensor) -> str:
    """The lower triangle, a byte a cell. The square root keeps a diffuse row's small weights."""
    levels = (255 * weights.sqrt()).round().to(torch.uint8).numpy()
    # Runs and Huffman codes only: searching for longer matches is slow and finds none.
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)
    content = (
        deflater.compress(levels[np.tri(len(levels), dtype=bool)].tobytes()) + deflater.flush()
    )
    return base64.b64encode(content).decode()


def page(
    maps: Maps,
    roles: list[list[str]],
    scores: Scores,
    history: History | None,
    first: tuple[int, int] | None,
) -> str:
    _, count, length, _ = maps.weights.shape
    heads = [(layer, head) for layer in maps.layers for head in range(count)]
    worth = {"": 1, "sink": 2, "dead": 3}  # heads with a pattern to show are kept first
    ranked = sorted(heads, key=lambda at: (at != first, worth.get(roles[at[0]][at[1]], 0)))
    room = max(1, MAX_CELLS // (length * (length + 1) // 2))
    left_out = [f"{layer}.{head}" for layer, head in sorted(ranked[room:])]
    if left_out:
        notice(f"a page holds {room} heads at {length:,} tokens; left out {listing(left_out)}")
    pieces, words = maps.pieces, maps.pieces.words()
    content = {
        "heads": [
            {
                "layer": layer,
                "head": head,
                "role": roles[layer][head],
                "scores": {
                    name: round(value[layer, head].item(), 3) for name, value in scores.items()
                },
                "packed": packed(maps.weights[maps.layers.index(layer), head]),
            }
            for layer, head in sorted(ranked[:room])
        ],
        "first": "{}.{}".format(*ranked[0]),
        "leftOut": left_out,
        "pieces": {"labels": pieces.labels(joined=True), "text": pieces.running()},
        "words": {"labels": words.labels(joined=True), "text": words.running()},
        "wordOfPiece": pieces.word_of_piece(),
        "rightToLeft": pieces.right_to_left,
        "history": history.numbers() if history else None,
        "cutOff": CUT_OFF,
    }
    frame, style, script = (
        Path(__file__).with_suffix(suffix).read_text("utf-8") for suffix in (".html", ".css", ".js")
    )
    data = json.dumps(content, ensure_ascii=False, separators=(",", ":")).replace("<", "\\u003c")
    return frame.replace("/*STYLE*/", style).replace("/*SCRIPT*/", script).replace("/*DATA*/", data)
