import json
import math
import os
import shutil

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import heed
import inspection.report
from heed import HeedError, attention
from inspection.figures import heatmaps, link_bars
from inspection.heads import watch
from inspection.maps import Pieces
from inspection.report import page_content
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
    logits = watch(lm.model, torch.tensor([ids]), last_only=False)[0]
    assert_close(logits[0], lm.logits(ids), atol=1e-4, rtol=0)
    assert_close(lm.attention("The cat sat on it", layer=1).weights, maps.weights[1:])


def test_the_vectors_reproduce_the_weights():
    lm = random_lm(context=64)
    maps = lm.attention(SENTENCE)
    mask = causal_mask(lm.model.config, len(maps.labels))
    assert_close(attention(maps.queries, maps.keys, maps.values, mask)[1], maps.weights)


def test_words_sum_to_one_and_links_equal_their_cells():
    maps = random_lm(context=64).attention(SENTENCE)
    words = maps.words()
    assert words.labels == SENTENCE.split()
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
    words = pieces.words()
    assert [words.labels(joined=False)[n] for n in words.find("متعبا")[0]] == ["متعبًا"]
    assert [words.labels()[n] for n in words.find("世界")[0]] == ["世", "界"]


@pytest.mark.parametrize(
    "words",
    [
        ["He", " didn't", " pay", " $", "3.14", " or", " 1,000", " in", " the", " U.S.A", "."],
        ["max_length", " =", " well", "-", "known", "\n", "  '", "owl", "'"],
        ["l’été", " col·lecció", " Silben\u00adtrennung"],
        ["می\u200cخواهم", " کتاب\u200cها"],
        ["كَتَبَ", " جـــدًا", "،", " ٣٫١٤"],
        ['צה"ל', " ג'ירפה"],
        ["नमस्ते", " क्\u200dषमा"],
        ["한국어", " 단어", " Привет"],
        ["コーヒー", "を", "飲", "む"],
        ["👨\u200d👩\u200d👧", " 🇸🇦", "🇪🇬"],
    ],
)
def test_words_end_at_unicodes_boundaries_and_each_can_be_found(words):
    merged = Pieces([bytes([byte]) for byte in "".join(words).encode()]).words()
    assert [word.decode() for word in merged.pieces] == words
    for index, word in enumerate(words):
        assert not word.strip() or range(index, index + 1) in merged.find(word)


def test_a_link_finds_words_as_they_are_typed():
    pieces = Pieces([character.encode() for character in "می\u200cخواهم ภาษาไทยง่าย"])
    assert pieces.words().link("ไทย", "میخواهم") == (range(5, 8), range(1))
    pieces = Pieces([b"a", b' "c', b"at", b'",', b" it", b" a"])  # tokens that hold two words
    words = pieces.words()
    assert words.link("it", "cat") == (range(3, 4), range(1, 2))
    assert words.link("a", "a") == (range(4, 5), range(1))
    assert words.link("it", "it") == (range(3, 4), range(3, 4))
    with pytest.raises(HeedError, match="not a word"):
        words.find(" ")


def test_labels_show_parts_blanks_and_control_codes():
    pieces = Pieces([b" a\n", b"\xe4", b"\xbd", b"\xa0b", b"\x1b[2J", b"\xff"])
    assert pieces.labels() == ["␣a↵", "你⋯", "⋯你⋯", "⋯你b", "\\x1b[2J", "\\xff"]
    assert Pieces(["يع".encode(), "بر".encode(), "ة".encode()]).labels(joined=True) == [
        "يع\u200d",
        "\u200dبر",
        "ة",
    ]


def test_a_prediction_may_complete_a_character():
    pieces = Pieces([b"a\xe4", b"\xbd", b"\xa0"])
    assert [pieces.label_after(n, b"\xa0") for n in (1, 2)] == ["⋯你", "\\xa0"]
    assert pieces.label_after(2, b" b") == "␣b"


@pytest.mark.parametrize(
    ("text", "right_to_left"),
    [
        ("1. قال: the quick brown fox", True),
        ("<|endoftext|>قال hello there", True),
        (f"He said {ARABIC}", False),
        ("12 + 3", False),
    ],
)
def test_the_first_strong_letter_sets_the_direction(text, right_to_left):
    assert Pieces([text.encode()]).right_to_left == right_to_left


def test_surprise_and_predictions_are_those_of_the_logits():
    lm = random_lm(context=64)
    maps, ids = lm.attention(SENTENCE), lm.encode(SENTENCE)
    chances = lm.logits(ids).softmax(-1)
    assert maps.surprise[0].isnan()
    assert_close(
        maps.surprise[1:], -chances[range(len(ids) - 1), ids[1:]].log2(), atol=1e-3, rtol=0
    )
    assert [p for _, p in maps.likeliest[3]] == pytest.approx(
        chances[3].topk(5)[0].tolist(), abs=1e-4
    )
    words, animal = maps.words(), range(3, 10)
    assert words.surprise[1].item() == pytest.approx(maps.surprise[list(animal)].sum().item())
    assert words.likeliest[1] == maps.likeliest[animal[-1]]


@pytest.mark.slow
@pytest.mark.parametrize("text", ["The clas", "the cat likes the ", "The class", "a", ""])
def test_generation_gives_the_text_that_greedy_sampling_gives(text, lm):
    shown = lm.attention(text, generate=3).pieces.text
    assert shown.endswith(text + lm.generate(text, tokens=3, temperature=0))


def test_generation_may_fill_the_context_and_no_more():
    lm = random_lm(context=8)
    assert len(lm.attention("abc", generate=5).labels) == 8
    with pytest.raises(HeedError, match="makes 9 tokens"):
        lm.attention("abc", generate=6)


def test_the_heatmap_is_labelled_and_mirrored_for_arabic():
    lm = random_lm()
    axes = heatmaps(lm.attention("a $x$"), (0, 1)).axes[0]
    assert (axes.get_xlabel(), axes.get_ylabel()) == ("Keys", "Queries")
    assert [label.get_text()[1:-1] for label in axes.get_xticklabels()] == list("a␣$x$")
    assert len(axes.texts) == 15 and axes.texts[0].get_text() == "1.00"
    assert not axes.xaxis_inverted()
    assert heatmaps(lm.attention("مرحبا"), (0, 1)).axes[0].xaxis_inverted()


def test_masked_cells_look_different_from_small_weights():
    lm = random_lm(attention="window", window=3)
    maps = lm.attention("abcdefgh")
    maps.weights[0, 0, 7, 6] = 0
    for figure in (heatmaps(maps, (0, 0)), heatmaps(maps, None)):
        image = figure.axes[0].images[0]
        colours = image.to_rgba(image.get_array())
        assert (colours[7, 0] == colours[0, 7]).all() and colours[7, 0, 3] == 1
        assert abs(colours[7, 0] - colours[7, 6]).max() > 0.1


def test_a_links_figure_has_the_best_heads_and_a_bar_for_each_word():
    lm = random_lm(context=64)
    maps = lm.attention(SENTENCE)
    links = maps.link("it", "animal")
    panels = link_bars(maps, ("it", "animal"), None).axes
    assert len(panels) == 4
    for axes, link in zip(panels, links, strict=False):
        assert axes.get_title().startswith(f"Head {link.layer}.{link.head}: {link.weight:.2f}")
        widths = torch.tensor([bar.get_width() for bar in axes.patches]).float()
        assert_close(widths, maps.words().weights[link.layer, link.head, 7, :8])


def test_a_long_page_prefers_heads_that_link_words_to_sinks():
    maps = random_lm().attention("abcdefgh")
    maps.weights.zero_()[..., 0] = 1
    maps.weights[1, 2, 7] = torch.eye(8)[3]
    assert "head=1.2" in page_content(maps, None, None)["start"]


@pytest.mark.slow
def test_a_page_holds_as_many_snapshots_as_fit(lm, monkeypatch, capsys):
    maps = lm.attention(SENTENCE)
    snapshots = len(lm.other_snapshots()) + 1
    cells = 8 * math.comb(len(maps.labels) + 1, 2)
    for room in (1, 3, snapshots):
        monkeypatch.setattr(inspection.report, "PAGE_CELLS", room * cells)
        steps = [each["step"] for each in page_content(maps, None, None)["snapshots"]]
        assert len(set(steps)) == room and lm.step in steps
        assert ("snapshots" in capsys.readouterr().err) == (room < snapshots)


@pytest.mark.parametrize(
    ("suffix", "start"), [("png", b"\x89PNG"), ("svg", b"<?xml"), ("pdf", b"%PDF")]
)
@pytest.mark.slow
def test_figures_are_saved(suffix, start, run, tmp_path, cli):
    text = r"$\bad{$ مرحبا"
    choice = {
        "png": [text, "--words"],
        "svg": [text, "--head", "1.2", "--link", "مرحبا", "bad", "--step", 0],
        "pdf": ["--history"],
    }
    cli("inspect", run, *choice[suffix], "--out", tmp_path / f"a.{suffix}")
    assert (tmp_path / f"a.{suffix}").read_bytes().startswith(start)
    assert suffix != "svg" or "book\u2069, step 0" in (tmp_path / "a.svg").read_text("utf-8")


@pytest.mark.slow
def test_numbers_are_saved_exactly(run, lm, tmp_path, cli):
    cli("inspect", run, "The", "--generate", 5, "--out", tmp_path / "a.npz", "--device", "cpu")
    cli("inspect", run, "The a", "--link", "a", "The", "--out", tmp_path / "a.json", "--step", 0)
    maps, arrays = lm.attention("The", generate=5), np.load(tmp_path / "a.npz")
    assert arrays["labels"].tolist() == maps.labels and arrays["step"] == lm.step
    assert np.array_equal(arrays["weights"], maps.weights)
    assert np.array_equal(arrays["surprise"], maps.surprise, equal_nan=True)
    numbers = json.loads((tmp_path / "a.json").read_bytes(), parse_constant=pytest.fail)
    assert numbers["step"] == 0 and numbers["surprise"][0] is None and numbers["surprise"][1] > 0
    assert np.shape(numbers["link"]) == (2, 4)


@pytest.mark.slow
def test_out_replaces_no_input_and_no_file_of_a_model(run, lm, tmp_path, cli):
    copy = shutil.copytree(run, tmp_path / "run")
    text = tmp_path / "text.json"
    text.write_bytes(b"The class")
    (tmp_path / "folder").symlink_to(copy)
    (tmp_path / "input.html").symlink_to(text)
    (tmp_path / "soft.json").symlink_to(copy / "vocabulary.json")
    os.link(copy / "loss.png", tmp_path / "hard.png")
    (copy / "summary.json").unlink()  # as in a run that has yet to write it
    before = {path: path.read_bytes() for path in [text, *copy.rglob("*.*")]}
    own = ["run/loss.png", "run/weights/../summary.json", "folder/vocabulary.json"]
    for name in [*own, "text.json", "input.html"]:
        with pytest.raises(HeedError, match="choose another name"):
            cli("inspect", copy, "--file", text, "--out", tmp_path / name)
    for name in own:
        with pytest.raises(HeedError, match="choose another name"):
            lm.attention("a").save(tmp_path / name)
    for name in ("soft.json", "hard.png"):  # the link is replaced, and not what it points to
        lm.attention("a").save(tmp_path / name, head=(0, 0))
    assert before == {path: path.read_bytes() for path in [text, *copy.rglob("*.*")]}
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).touch()
    with pytest.raises(HeedError, match="choose another name"):
        cli("inspect", tmp_path, "a", "--out", tmp_path / "config.json")
    for _ in range(2):
        cli("inspect", copy, "a", "--out", copy / "attention.json")


@pytest.mark.slow
def test_the_tables_give_surprise_and_only_the_best_links(run, lm, cli, monkeypatch):
    bits = f"{lm.attention(SENTENCE).surprise[1]:.2f}"
    for flags in ([], ["--head", "0.1"]):
        assert bits in cli("inspect", run, SENTENCE, *flags).out.splitlines()[3].split()
    monkeypatch.setattr("inspect_attention.RANKED", 3)
    out = cli("inspect", run, SENTENCE, "--link", "it", "animal").out
    assert out.count("\n") == 2 + 3 + 2 and "3 of 8" in out


@pytest.mark.slow
def test_tables_keep_text_as_text(run, cli):
    out = cli("inspect", run, "[bold]x[/bold] \x1b[2J", "--head", "0.0", "--words").out
    assert "\x1b" not in out and "\\x1b" in out and out.count("bold") >= 2
    assert cli("inspect", run, SENTENCE, "--link", "it", "animal").out.count("\n") == 3 + 8
    assert cli("inspect", run, SENTENCE, "--ablate").out.count("\n") == 5 + 8


@pytest.mark.slow
def test_every_snapshot_takes_the_chosen_context_and_says_so_once(run, cli, tmp_path):
    text = "word " * 70
    printed = cli("inspect", run, text, "--context", 400, "--out", tmp_path / "a.html")
    assert printed.err.count("--context") == 1
    lm = heed.load(run, device="cpu", context=8)
    first = page_content(lm.attention("a"), None, None)["snapshots"][1]
    expected = heed.load(run, first["step"], device="cpu", context=8).heads()
    assert first["step"] != lm.step
    assert_close(torch.tensor(first["scores"]["entropy"]), expected["entropy"], atol=1e-3, rtol=0)


def test_a_short_text_costs_nothing_for_a_long_context():
    lm = random_lm(context=2**24)  # anything of this length squared would not fit in memory
    assert "short" in lm.attention("a short text").html()
    assert lm.ablate("a short text")[1].any()


@pytest.mark.slow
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
