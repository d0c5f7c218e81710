import json
import random
import re
import textwrap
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


def parts(text):
    return text.split("\0")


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


@pytest.mark.parametrize("seed", range(40))
def test_every_short_document_that_is_trained_on_is_one_that_was_read(prepare, seed):
    """Few records or many, with lines that recur, and among long ones, which are in capitals."""
    pick = random.Random(seed)
    pool = prose(pick.choice([2000, 200_000]), seed).splitlines(keepends=True)

    def record(most):
        return "".join(pick.choices(pool, k=most // 50 + 1))[:most]

    short = [record(pick.choice([9, 80, 900, 4096])) for _ in range(pick.choice([3, 30, 300]))]
    short += [record(4096), record(4096)]  # so that none is over half of the text
    long = [record(pick.choice([4097, 9000, 150_000])).upper() for _ in range(pick.randrange(4))]
    rows = pick.sample(short + long, len(short + long))
    corpus = prepare({"a.jsonl": "\n".join(map(json.dumps, rows))})
    trained = [part for part in parts(corpus.trained) if part.strip() and not part.isupper()]
    assert Counter(trained) <= Counter(short) and len(corpus.trained) > corpus.size / 3
    assert "" not in parts(corpus.trained)


def test_a_long_item_is_never_cut(prepare):
    items = [" ".join(words(1500, seed)) for seed in range(60)]
    corpus = prepare("\n".join(items), lines=True)
    assert sorted(parts(corpus.trained) + parts(corpus.scored)) == sorted(items)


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
def test_what_training_has_a_copy_of_is_not_scored(prepare, copy, letters):
    text = prose(150_000, letters=letters)
    corpus = prepare({"a.txt": text, "b.txt": copy(text[:30_000])})
    assert leaked(corpus.scored, corpus.trained, width=32) < 0.03
    assert corpus.val_bytes > 5000 and corpus.origin.unseen


@pytest.mark.slow
def test_copies_are_found_in_a_large_text_with_no_blanks(prepare):
    text = "".join(random.Random(0).choices([chr(0x4E00 + n) for n in range(900)], k=1_200_000))
    corpus = prepare(text + text[7:300_000])
    probes = [corpus.scored[at : at + 20] for at in range(0, 12_000, 60)]
    assert corpus.val_bytes > 36_000 and sum(probe in corpus.trained for probe in probes) < 5


def test_the_lines_of_a_log_are_not_taken_for_copies(prepare):
    pick = random.Random(0)
    log = "".join(
        f"2026-03-0{1 + n // 1440} {n // 60 % 24:02}:{n % 60:02} sensor={pick.choice('ABCD')} "
        f"temp={pick.gauss(21, 1):.1f} humidity={pick.randint(38, 46)} status=ok\n"
        for n in range(12_000)
    )
    corpus = prepare(log)
    assert corpus.val_bytes > 20_000 and corpus.origin.unseen


def test_lines_of_bits_are_not_taken_for_copies_of_val(prepare):
    numbers = (f"{n:020b}" for n in random.Random(0).sample(range(2**20), 21_000))
    lines = [f"{bits} {bits[::-1]}\n" for bits in numbers]
    corpus = prepare("".join(lines[1000:]), val="".join(lines[:1000]))
    assert corpus.val_bytes > 40_000 and corpus.origin.unseen


@pytest.mark.slow
def test_text_with_no_letters_gets_an_ordinary_split(prepare):
    pick = random.Random(0)
    signs = ("".join(pick.choices(".-", k=pick.randint(1, 4))) for _ in range(280_000))
    corpus = prepare(textwrap.fill(" ".join(signs), 70, break_on_hyphens=False))
    assert 30_000 < corpus.val_bytes < 80_000 and corpus.origin.unseen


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
    + ["".join(shuffled(MORE, seed) for seed in range(20))]
    + ["".join(edited(BOOK, every) for every in range(40, 52))],
    ids=["line", "letter", "two lines", "paragraph", "shuffled", "twelve drafts"],
)
def test_text_that_only_repeats_itself_trains_and_is_not_called_unseen(prepare, text, capsys):
    corpus = prepare(text)
    assert len(corpus.train) > 0.8 * len(text) and corpus.val_bytes > 500
    assert corpus.origin.unseen is False
    assert "counts as one on training text; remove what repeats" in capsys.readouterr().err


def test_what_training_holds_of_val_is_trained_on_and_not_scored(prepare, capsys):
    new = prose(12_000, seed=1)
    val = edited(BOOK[5000:9000], 40) + new
    corpus = prepare(BOOK, val=val)
    assert corpus.trained == BOOK and corpus.origin.unseen
    assert leaked(corpus.scored, BOOK, width=32) < 0.03 and corpus.scored.endswith(new[-9000:])
    (line,) = capsys.readouterr().err.splitlines()
    assert f"{1 - len(corpus.scored) / len(val):.0%} of the held-out" in line and "new text" in line


def test_val_that_is_the_training_text_is_scored_whole_as_that(prepare):
    corpus = prepare(BOOK, val=BOOK[:9000])
    assert (corpus.trained, corpus.scored, corpus.origin.unseen) == (BOOK, BOOK[:9000], False)


def test_items_of_val_are_not_scored_however_often_training_holds_them(prepare):
    items = sorted(set(words(1000)))
    known, new = items[::2], items[1::2]
    text = "\n".join(known * 20)
    corpus = prepare(text, val="\n".join(items), lines=True)
    assert parts(corpus.scored) == new and parts(corpus.trained) == known * 20
    assert not prepare(text, val="\n".join(known), lines=True).origin.unseen


def test_a_line_with_a_small_edit_counts_as_held(prepare):
    line = "But soft, what light through yonder window breaks? It is the east."
    corpus = prepare(BOOK + line.replace(",", ""), val=f"{MORE[:60]}\n{line}", lines=True)
    assert corpus.scored == MORE[:60].strip()


def test_headings_that_recur_leave_all_of_a_book_scored(prepare, capsys):
    lines = prose(400_000).splitlines(keepends=True)
    text = "".join(line + "ROMEO:\n" * (n % 3 == 0) for n, line in enumerate(lines))
    corpus = prepare(text)
    assert len(corpus.trained + corpus.scored) == len(text) and not capsys.readouterr().err


def test_the_held_out_digest_is_of_that_text_alone(prepare):
    same = prepare(BOOK, val=MORE), prepare(BOOK[:9000], 300, val=MORE)
    assert same[0].origin.held_out == same[1].origin.held_out
    assert prepare(BOOK).origin.held_out != same[0].origin.held_out


CHANGES = {
    "same": BOOK,
    "grown": BOOK + MORE,
    "doubled": prose(30_000, seed=2) + BOOK,
    "shrunk": BOOK[4000:],
    "reordered": prose(40_000, seed=4) + shuffled(BOOK),
}


@pytest.mark.parametrize("change", CHANGES)
def test_init_scores_little_that_an_earlier_run_trained_on(prepare, change):
    first = prepare(BOOK)
    second = prepare(CHANGES[change], earlier=[first])
    third = prepare(shuffled(BOOK) + prose(60_000, seed=3), earlier=[second, first])
    for corpus in (second, third):
        assert corpus.origin.unseen and corpus.val_bytes > 300
        assert leaked(corpus.scored, first.trained + second.trained) < 0.05


def test_init_on_items_scores_only_new_ones(prepare):
    names = sorted(set(words(4000)))
    first = prepare("\n".join(names[::2]), val="other", lines=True)
    second = prepare("\n".join(names), lines=True, earlier=[first])
    held = second.scored.split("\0")
    assert len(held) > 100 and set(held) <= set(names[1::2])


def test_init_says_when_it_cannot_call_the_text_unseen(prepare, capsys):
    play = BOOK.replace("\n", "\n\nROMEO:\n")
    first = prepare(play, val=MORE)
    again = prepare(play, earlier=[first])
    assert not again.origin.unseen and again.val_bytes > 1000
    assert re.match("100% of the held-out text .* a run behind", capsys.readouterr().err)
    assert prepare(MORE, earlier=[first]).origin.unseen
    assert not prepare(MORE, earlier=[None]).origin.unseen
    assert "are gone" in capsys.readouterr().err
