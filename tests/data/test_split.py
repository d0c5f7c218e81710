import json
import random
import textwrap
import unicodedata
from collections import Counter

import pytest

from common.messages import HeedError

LATIN, ARABIC = "abcdefghijklmnoprstuvw", "ابتثجحخدذرزسشصضطعغفقكلمنهوي"


def words(count, seed=0, letters=LATIN):
    pick = random.Random(seed)
    return ["".join(pick.choices(letters, k=pick.randint(2, 8))) for _ in range(count)]


def prose(size, seed=0, letters=LATIN):
    """Random words, so that any three in a row tell where they came from."""
    return textwrap.fill(" ".join(words(size // 6, seed, letters)), 70) + "\n"


def leaked(scored, trained, width=16):
    """The share of the scored text that was trained on, blanks and case aside."""
    scored, trained = ("".join(text.lower().split()) for text in (scored, trained))
    known = {trained[at : at + width] for at in range(len(trained))}
    places = range(len(scored) - width)
    return sum(scored[at : at + width] in known for at in places) / len(places)


def edited(text, every):
    return " ".join("changed" if n % every == 0 else w for n, w in enumerate(text.split(" ")))


BOOK, MORE = prose(30_000), prose(2000, seed=1)


def shuffled(text, seed=0):
    lines = text.splitlines(keepends=True)
    return "".join(random.Random(seed).sample(lines, len(lines)))


def used(corpus):
    """The share of the text that is trained on or held out."""
    return len((corpus.trained + corpus.scored).encode()) / corpus.size


def maze(pick, cells=15):
    grid = [["#"] * (2 * cells + 1) for _ in range(2 * cells + 1)]
    for y in range(1, 2 * cells, 2):
        for x in range(1, 2 * cells, 2):
            up = y > 1 and (x == 1 or pick.random() < 0.5)
            grid[y][x] = grid[y - up][x - (not up)] = "." if x == y else " "
    return "\n".join(map("".join, grid)) + "\n\n"


@pytest.mark.parametrize("size", [2000, 30_000, 600_000])
def test_the_two_parts_are_the_whole_text(prepare, size, capsys):
    text = prose(size)
    corpus = prepare(text)
    assert Counter((corpus.trained + corpus.scored).replace("\0", "")) == Counter(text)
    assert corpus.val_bytes == pytest.approx(min(size / 10, 50 * size**0.5), rel=0.6)
    assert corpus.size == len(text) and corpus.origin.unseen and not capsys.readouterr().err


def test_a_few_bytes_are_refused(prepare):
    with pytest.raises(HeedError, match="too little text"):
        prepare("Hello")


@pytest.mark.parametrize("letters", [LATIN, ARABIC], ids=["latin", "arabic"])
@pytest.mark.parametrize(
    "copy",
    [
        lambda text: text[1234:],
        lambda text: edited(text, 30),
        lambda text: textwrap.fill(text, 45, subsequent_indent="  "),
        lambda text: " ".join(text.split()),
        shuffled,
    ],
    ids=["shifted", "edited", "wrapped", "one line", "shuffled"],
)
def test_copies_never_lie_on_both_sides(prepare, copy, letters):
    text = prose(60_000, letters=letters)
    corpus = prepare({"a.txt": text, "b.txt": copy(text), "c.txt": text[:28_500]})
    assert leaked(corpus.scored, corpus.trained, width=32) < 0.06
    assert corpus.val_bytes > 5000 and used(corpus) > 0.75 and corpus.origin.unseen


def test_lines_that_come_again_shuffled_leave_training_and_are_reported(prepare, capsys):
    text = prose(95_000)
    corpus = prepare(text + shuffled(text))
    assert set(corpus.scored.splitlines()).isdisjoint(corpus.trained.splitlines())
    (line,) = capsys.readouterr().err.splitlines()
    left = int(line.split()[1].replace(",", ""))
    assert left == pytest.approx(2 * len(text) - len(corpus.trained + corpus.scored), abs=2)


@pytest.mark.slow
def test_copies_are_found_in_a_large_text_with_no_blanks(prepare):
    text = "".join(random.Random(0).choices([chr(0x4E00 + n) for n in range(900)], k=500_000))
    corpus = prepare(text + text[7:] + text[99:-99])
    probes = [corpus.scored[at : at + 20] for at in range(0, 20_000, 100)]
    assert corpus.val_bytes > 60_000 and sum(probe in corpus.trained for probe in probes) < 10


def test_a_log_keeps_its_lines(prepare):
    pick = random.Random(0)
    log = "".join(
        f"2026-03-0{1 + n // 1440} {n // 60 % 24:02}:{n % 60:02} sensor={pick.choice('ABCD')} "
        f"temp={pick.gauss(21, 1):.1f} humidity={pick.randint(38, 46)} status=ok\n"
        for n in range(12_000)
    )
    corpus = prepare(log)
    assert used(corpus) > 0.97 and corpus.val_bytes > 20_000 and corpus.origin.unseen


def test_lines_of_bits_are_not_taken_for_copies_of_val(prepare):
    numbers = (f"{n:020b}" for n in random.Random(0).sample(range(2**20), 21_000))
    lines = [f"{bits} {bits[::-1]}\n" for bits in numbers]
    corpus = prepare("".join(lines[1000:]), val="".join(lines[:1000]))
    assert len(corpus.trained) > 0.97 * corpus.size and corpus.origin.unseen


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["mazes", "morse"])
def test_text_with_no_letters_gets_an_ordinary_split(prepare, kind):
    pick = random.Random(0)
    if kind == "mazes":
        text = "".join(maze(pick) for _ in range(1000))
    else:
        signs = ("".join(pick.choices(".-", k=pick.randint(1, 4))) for _ in range(280_000))
        text = textwrap.fill(" ".join(signs), 70, break_on_hyphens=False)
    corpus = prepare(text)
    assert corpus.size == len(text) and 30_000 < corpus.val_bytes < 80_000
    assert used(corpus) > 0.9 and corpus.origin.unseen


@pytest.mark.slow
def test_short_and_long_documents_are_held_out_in_proportion_from_the_first_byte(prepare):
    short = [" ".join(words(10, seed)).upper() for seed in range(16_000)]
    long = [prose(100_000, seed) for seed in range(10)]
    corpus = prepare({"a.jsonl": "\n".join(map(json.dumps, short + long))})

    def capitals(text):
        return sum(map(str.isupper, text)) / sum(map(str.isalpha, text))

    for part in (corpus.scored, corpus.scored[:30_000]):
        assert capitals(part) == pytest.approx(capitals("".join(short + long)), abs=0.15)


def test_short_documents_are_held_out_whole(prepare):
    rows = ["\n" + prose(300, seed) for seed in range(300)]
    corpus = prepare({"a.jsonl": "\n".join(map(json.dumps, rows))})
    held, trained = corpus.scored.split("\0"), corpus.trained.split("\0")
    assert len(held) > 15 and sorted(held + trained) == sorted(rows)


def test_a_sorted_list_is_held_out_from_all_over_and_equal_items_stay_together(prepare):
    names = sorted(set(words(5000)))
    corpus = prepare("\n".join(names + names[::7]), lines=True)
    held, trained = corpus.scored.split("\0"), corpus.trained.split("\0")
    assert sorted(held + trained) == sorted(names + names[::7]) and set(held).isdisjoint(trained)
    assert len({name[0] for name in held[:100]}) > 18


@pytest.mark.parametrize(
    "text",
    ["one line, again and again\n" * 999, "a" * 30_000, "yes\nno\n" * 4000, MORE[:150] * 200]
    + ["".join(shuffled(MORE, seed) for seed in range(20))],
    ids=["line", "letter", "two lines", "paragraph", "shuffled"],
)
def test_text_that_only_repeats_itself_trains_and_is_not_called_unseen(prepare, text, capsys):
    corpus = prepare(text)
    assert len(corpus.train) > 0.8 * len(text) and corpus.val_bytes > 500
    assert corpus.origin.unseen is False
    assert "repeats itself" in capsys.readouterr().err


def test_what_val_holds_is_left_out_of_training(prepare, capsys):
    corpus = prepare(BOOK, val=edited(BOOK[5000:9000], 40) + MORE)
    assert leaked(corpus.scored, corpus.trained, width=32) < 0.05
    assert f"left {len(BOOK) - len(corpus.trained):,} bytes" in capsys.readouterr().err
    assert prepare(BOOK, val=MORE).trained == BOOK and not capsys.readouterr().err
    with pytest.raises(HeedError, match="training text itself"):
        prepare(BOOK[:9000], val=BOOK)


@pytest.mark.parametrize("lines", [False, True])
def test_short_lines_that_val_drew_are_left_out_but_stock_lines_stay(prepare, lines):
    items = sorted(set(words(1000)))
    text = "\n".join(items + ["ROMEO:"] * 9)
    corpus = prepare(text, val="\n".join([*items[::9], "ROMEO:"]), lines=lines)
    trained = corpus.trained.replace("\0", "\n").split("\n")
    assert trained == [item for item in text.split() if item not in items[::9]]


def test_a_line_with_a_small_edit_is_a_copy(prepare):
    lines = "But soft, what light through yonder window breaks?\n"
    lines += "It is the east, and Juliet is the sun.\n"
    play = BOOK.replace("\n", "\nROMEO:\n")
    assert prepare(lines.replace(",", "", 1) + play, val=f"ROMEO:\n{lines}").trained == play


def test_the_held_out_digest_is_of_that_text_alone(prepare):
    same = prepare(BOOK, val=MORE), prepare(BOOK[:9000], 300, val=MORE)
    assert same[0].origin.held_out == same[1].origin.held_out
    assert prepare(BOOK).origin.held_out != same[0].origin.held_out


CHANGES = {
    "same": BOOK,
    "grown": BOOK + MORE,
    "doubled": prose(30_000, seed=2) + BOOK,
    "shrunk": BOOK[4000:],
    "shuffled": shuffled(BOOK + prose(6000, seed=4)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_init_scores_nothing_that_an_earlier_run_trained_on(prepare, change):
    first = prepare(BOOK)
    second = prepare(CHANGES[change], earlier=[first])
    third = prepare(shuffled(BOOK + prose(9000, seed=3)), earlier=[second, first])
    for corpus in (second, third):
        assert corpus.origin.unseen and corpus.val_bytes > 300
        assert leaked(corpus.scored, first.trained + second.trained) < 0.02


def test_init_on_items_scores_only_new_ones(prepare):
    names = sorted(set(words(4000)))
    first = prepare("\n".join(names[::2]), val="other", lines=True)
    second = prepare("\n".join(names), lines=True, earlier=[first])
    held = second.scored.split("\0")
    assert len(held) > 100 and set(held) <= set(names[1::2])


def test_init_knows_text_that_the_tokenizer_has_composed(prepare):
    text = unicodedata.normalize("NFD", prose(30_000, letters="abcdéèệ"))
    first = prepare(text, 300, val=MORE)
    assert not prepare(text, first.tokenizer, earlier=[first]).origin.unseen


def test_init_says_when_it_cannot_call_the_text_unseen(prepare, capsys):
    play = BOOK.replace("\n", "\n\nROMEO:\n")
    first = prepare(play, val=MORE)
    again = prepare(play, earlier=[first])
    assert not again.origin.unseen and again.val_bytes > 1000
    assert "has trained on all of this text" in capsys.readouterr().err
    assert prepare(MORE, earlier=[first]).origin.unseen
    assert not prepare(MORE, earlier=[None]).origin.unseen
    assert "are gone" in capsys.readouterr().err
