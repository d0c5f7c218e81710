import json

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from heed import HeedError, attention
from inspection.figures import heatmap
from inspection.heads import watch
from inspection.labels import Pieces
from model.formula import causal_mask
from tests.support import ARABIC, VARIANTS, random_lm

SENTENCE = "The animal didn't cross the street because it was too tired"


@pytest.mark.parametrize("variant", VARIANTS)
def test_maps_follow_the_mask_and_the_fast_path(variant):
    lm = random_lm(kv_heads=2, **VARIANTS[variant])
    maps, ids = lm.attention("The cat sat on it"), lm.encode("The cat sat on it")
    assert maps.weights.shape == (2, 4, 17, 17) and len(maps.labels) == 17
    assert torch.equal(maps.weights > 0, causal_mask(lm.model.config, 17).expand_as(maps.weights))
    assert_close(maps.weights.sum(-1), torch.ones(2, 4, 17))
    features = watch(lm.model, torch.tensor([ids]), lambda *_: None)
    assert_close(lm.model.head(features)[0], lm.logits(ids), atol=1e-4, rtol=0)
    assert_close(lm.attention("The cat sat on it", layer=1).weights, maps.weights[1:])


def test_the_vectors_reproduce_the_weights(lm):
    maps = lm.attention(SENTENCE)
    mask = causal_mask(lm.model.config, len(maps.labels))
    assert_close(attention(maps.queries, maps.keys, maps.values, mask)[1], maps.weights)


def test_words_sum_to_one_and_links_equal_their_cells(lm):
    maps = lm.attention(SENTENCE)
    words = maps.words()
    assert [label.lstrip("␣") for label in words.labels] == SENTENCE.split()
    assert_close(words.weights.sum(-1), torch.ones(2, 4, 11))
    links = maps.link("IT", "Animal")
    assert links[0].weight == pytest.approx(words.weights[:, :, 7, 1].max().item())
    row = words.weights[links[0].layer, links[0].head, 7].index_fill(0, torch.tensor(1), 0)
    assert links[0].rival == SENTENCE.split()[row.argmax()]
    with pytest.raises(HeedError, match="causal mask"):
        maps.link("animal", "it")
    with pytest.raises(HeedError, match="its words are: The, animal"):
        maps.link("it", "anim")


def test_words_match_without_vowel_marks_and_without_spaces():
    pieces = Pieces([character.encode() for character in f"{ARABIC} 你好世界"])
    assert "".join(pieces.text[n] for n in pieces.find("متعبا")[0]) == "متعبًا"
    assert "".join(pieces.text[n] for n in pieces.find("世界")[0]) == "世界"


def test_labels_show_parts_blanks_and_control_codes():
    pieces = Pieces([b" a\n", b"\xe4", b"\xbd", b"\xa0b", b"\x1b[2J", b"\xff"])
    assert pieces.labels() == ["␣a↵", "你⋯", "⋯你⋯", "⋯你b", "\\x1b[2J", "\\xff"]
    assert Pieces(["يع".encode(), "بر".encode(), "ة".encode()]).labels(joined=True) == [
        "يع\u200d",
        "\u200dبر",
        "ة",
    ]


def test_the_heatmap_is_labelled_and_mirrored_for_arabic():
    lm = random_lm()
    axes = heatmap(lm.attention("a $x$"), 0, 1, "").axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel(), axes.images[0].cmap.name) == (
        "Keys",
        "Queries",
        "Blues",
    )
    assert [label.get_text() for label in axes.get_xticklabels()] == list("a␣$x$")
    assert (
        len(axes.texts) == 15 and axes.texts[0].get_text() == "1.00" and not axes.xaxis_inverted()
    )
    assert heatmap(lm.attention("مرحبا"), 0, 1, "").axes[0].xaxis_inverted()


@pytest.mark.parametrize(
    ("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
def test_figures_are_saved(suffix, start, run, tmp_path, cli):
    text = r"$\bad{$ مرحبا"
    choice = {
        "png": [text, "--words"],
        "svg": [text, "--head", "1.2", "--words"],
        "pdf": ["--history"],
    }
    cli("inspect", run, *choice[suffix], "--out", tmp_path / f"a.{suffix}")
    assert (tmp_path / f"a.{suffix}").read_bytes().startswith(start)


def test_numbers_are_saved_exactly(run, lm, tmp_path, cli):
    cli("inspect", run, "The", "--generate", 5, "--out", tmp_path / "a.npz", "--device", "cpu")
    cli("inspect", run, "The", "--generate", 5, "--out", tmp_path / "a.json", "--step", 0)
    maps, arrays = (
        lm.attention("The" + lm.generate("The", tokens=5, temperature=0)),
        np.load(tmp_path / "a.npz"),
    )
    assert "".join(arrays["labels"]) == "".join(maps.labels)
    assert np.array_equal(arrays["weights"], lm.attention("The", generate=5).weights)
    assert not np.allclose(
        json.loads((tmp_path / "a.json").read_bytes())["weights"], arrays["weights"]
    )


def test_tables_keep_text_as_text(run, cli):
    out = cli("inspect", run, "[bold]x[/bold] \x1b[2J", "--head", "0.0", "--words").out
    assert "\x1b" not in out and "\\x1b" in out and out.count("bold") >= 2
    assert "none found" in cli("inspect", run, "--step", 0).out
    assert cli("inspect", run, SENTENCE, "--link", "it", "animal").out.count("\n") == 2 + 8
    assert cli("inspect", run, SENTENCE, "--ablate").out.count("\n") == 4 + 8


def test_limits_are_named(run, cli):
    assert "never occurred" in cli("inspect", run, "مرحبا").err
    mistakes = {
        "context is 64": ["word " * 99],
        "0.0 to 1.3": ["a", "--head", "2.0"],
        "png": ["a", "--out", "a.gif"],
    }
    for message, arguments in mistakes.items():
        with pytest.raises(HeedError, match=message):
            cli("inspect", run, *arguments)
