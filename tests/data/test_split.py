import hashlib
import itertools
import json
import random
import re
import shutil
import textwrap

import pytest

from common.messages import HeedError
from configs.stored import read_record
from data.corpus import digest, kept_corpus
from data.tokenizer import read_tokenizer
from tests.support import ROOT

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


@pytest.mark.parametrize("size", [2000, 30_000, 600_000])
def test_the_two_parts_are_the_whole_text_in_long_passages(prepare, size):
    text = prose(size)
    corpus = prepare(text)
    assert sorted((corpus.trained + corpus.scored).split()) == sorted(text.split())
    assert corpus.val_bytes == pytest.approx(min(size / 10, 50 * size**0.5), rel=0.2)
    assert corpus.size == len(text) and corpus.distinct_tokens == len(corpus.train)
    lines = corpus.scored.splitlines()
    jumps = sum(f"{one}\n{two}" not in text for one, two in zip(lines, lines[1:], strict=False))
    assert jumps <= size / 20_000 + 2


@pytest.mark.parametrize("letters", [LATIN, ARABIC], ids=["latin", "arabic"])
@pytest.mark.parametrize(
    "copy",
    [
        lambda text: text[:24_000],
        lambda text: text[1234:],
        lambda text: edited(text, 12),
        lambda text: textwrap.fill(text, 45, subsequent_indent="  ").replace("\n", "\r\n"),
        lambda text: "\n".join(reversed(text.splitlines())).upper(),
    ],
    ids=["part", "shifted", "edited", "wrapped", "reordered"],
)
def test_copies_never_lie_on_both_sides_and_count_once(prepare, copy, letters):
    text = prose(30_000, letters=letters)
    corpus = prepare({"a.txt": text, "b.txt": copy(text), "c.txt": text[:28_500]})
    size = len(text.encode())
    assert leaked(corpus.scored, corpus.trained) < 0.03
    assert size / 15 < corpus.val_bytes and len(corpus.train) > 2.3 * size
    assert 0.95 * size < corpus.size < 1.6 * size and corpus.distinct_tokens < corpus.size


def test_an_edition_with_vowel_marks_is_a_copy(prepare):
    text, pick = prose(30_000, letters=ARABIC), random.Random(0)
    vowelled = re.sub(r"\w", lambda letter: letter[0] + pick.choice("\u064e\u064f\u0652"), text)
    corpus = prepare({"a.txt": text, "b.txt": vowelled.replace("\n", "،\n").replace("ا", "أ")})
    parts = corpus.scored, corpus.trained
    scored, trained = (re.sub(r"\W", "", part).replace("أ", "ا") for part in parts)
    assert leaked(scored, trained) < 0.03 and corpus.val_bytes > 3000


def test_copies_are_found_in_a_text_with_no_blanks_and_in_a_sample_of_a_large_one(prepare):
    text = "".join(random.Random(0).choices([chr(0x4E00 + n) for n in range(900)], k=500_000))
    corpus = prepare(text + text[7:] + text[99:-99])
    assert corpus.val_bytes > 50_000 and corpus.size == pytest.approx(1.5e6, rel=0.03)
    assert not any(corpus.scored[at : at + 20] in corpus.trained for at in range(0, 16_000, 97))


def test_rows_are_held_out_whole_and_take_their_near_copies_along(prepare):
    rows = [" ".join(words(9, seed)) for seed in range(1500)]
    again = [row.capitalize() + "!" for row in rows] + [row + " please" for row in rows]
    corpus = prepare({"a.jsonl": "\n".join(map(json.dumps, rows + again))})
    held, trained = corpus.scored.split("\0"), corpus.trained.split("\0")
    assert len(held) > 100 and {*held, *trained} <= {*rows, *again}
    assert {row.lower()[:20] for row in held}.isdisjoint(row.lower()[:20] for row in trained)
    assert len(trained) > 0.8 * 4500


def test_a_sorted_list_is_held_out_from_all_over(prepare):
    names = sorted(set(words(5000)))
    corpus = prepare("\n".join(names + names[::7]), lines=True)
    held, trained = corpus.scored.split("\0"), corpus.trained.split("\0")
    assert sorted({*held, *trained}) == names and set(held).isdisjoint(trained)
    assert {name[0] for name in held} == set(LATIN)
    assert sum(map(len, held)) / len(held) < 1.1 * sum(map(len, names)) / len(names)
    assert len({name[0] for name in trained[:100]}) > 15  # no item gives away the next
    running = prepare("\n".join(names))
    assert len({name[0] for name in running.scored.split()}) > 6
    assert {name[0] for name in running.trained.split()} == set(LATIN)


def test_repeated_items_do_not_make_copies_of_their_neighbours(prepare):
    names = sorted(set(words(8000)))
    first = prepare("\n".join(sorted(names[::2] + names[::10])), lines=True)
    assert first.size == pytest.approx(len("\n".join(names[::2])), rel=0.05)
    shutil.rmtree(first.folder.parent)
    grown = prepare("\n".join(names), lines=True, parent=first.run)
    assert set(grown.scored.split("\0")).isdisjoint(first.trained.split("\0"))


@pytest.mark.parametrize("line", ["the same line, again and again\n", "a", "...\n", MORE[:150]])
def test_one_line_repeated_still_trains_and_the_score_is_called_what_it_is(prepare, line, capsys):
    corpus = prepare(line * (30_000 // len(line)))
    assert len(corpus.train) > 25_000 and corpus.val_bytes > 10 and corpus.distinct_tokens > 10_000
    assert "repeats itself" in capsys.readouterr().err


def test_a_log_keeps_its_lines(prepare):
    pick, agent = random.Random(0), "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36 like Gecko"
    log = "".join(f"{pick.getrandbits(40)} GET /{word} 200 {agent}\n" for word in words(3000))
    corpus = prepare(log)
    assert len(corpus.train) > 0.85 * len(log) and corpus.val_bytes > 5000


def test_what_val_holds_is_left_out_of_training(prepare, capsys):
    corpus = prepare(BOOK, val=edited(BOOK[5000:9000], 20) + MORE)
    assert leaked(corpus.scored, corpus.trained) < 0.01
    assert len(BOOK) - len(corpus.trained) == pytest.approx(4000, abs=200)
    assert f"left {len(BOOK) - len(corpus.trained):,} bytes out" in capsys.readouterr().err
    assert prepare(BOOK, val=MORE).trained == BOOK and not capsys.readouterr().err
    for text in (BOOK, BOOK[:9000]):
        with pytest.raises(HeedError, match="training text itself"):
            prepare(text, val=BOOK)


@pytest.mark.parametrize("letters", [LATIN, ARABIC], ids=["latin", "arabic"])
def test_short_lines_that_val_drew_from_the_sources_are_left_out(prepare, letters, capsys):
    lines = sorted({" ".join(words(1 + seed % 12, seed, letters)) for seed in range(1000)})
    drawn = random.Random(0).sample(lines, 100)
    trained = prepare("\n".join(lines), val="\n".join(drawn)).trained.split("\n")
    assert set(trained).isdisjoint(drawn) and len(set(trained) & set(lines)) > 850
    assert "bytes out of training" in capsys.readouterr().err
    assert prepare(f"{BOOK}ROMEO:\n", val=f"ROMEO:\n{MORE}").trained == f"{BOOK}ROMEO:\n"


def test_items_that_val_drew_leave_the_others_whole_and_shuffled(prepare):
    items = sorted(set(words(1000)))
    corpus = prepare("\n".join(items), val="\n".join(items[::9] + items[-1:]), lines=True)
    trained = corpus.tokenizer.decode(corpus.train).split("<|endoftext|>")[1:]
    assert sorted(trained) == sorted(set(items[:-1]) - set(items[::9]))
    assert sum(a < b for a, b in itertools.pairwise(trained)) < 0.6 * len(trained)


def test_the_split_stays_what_runs_have_stored(prepare):
    """A run whose tokens are gone resumes only if its text is split in the same way again."""
    corpus = prepare({"a.txt": BOOK, "b.txt": edited(BOOK, 12), "c.txt": MORE})
    assert corpus.record["corpus"] == "174cf1cb396a7873dc6fda54"


def test_the_held_out_digest_is_of_the_text_alone(prepare):
    same = prepare(BOOK, val=MORE), prepare(BOOK[:9000], 300, val=MORE)
    assert same[0].record["held_out"] == same[1].record["held_out"]
    assert prepare(BOOK).record["held_out"] != same[0].record["held_out"]


CHANGES = {
    "same": BOOK,
    "grown": BOOK + MORE,
    "doubled": prose(30_000, seed=2) + BOOK,
    "shrunk": BOOK[4000:],
    "reordered": BOOK[15_000:] + BOOK[:15_000],
}


@pytest.mark.parametrize("tokens", ["kept", "gone"])
@pytest.mark.parametrize("change", CHANGES)
def test_init_holds_out_nothing_that_was_trained_on(prepare, change, tokens, capsys):
    first = prepare(BOOK)
    if tokens == "gone":
        shutil.rmtree(first.folder.parent)
    second = prepare(CHANGES[change], parent=first.run)
    assert leaked(second.scored, first.trained + second.trained) < 0.02 and second.val_bytes > 1000
    if tokens == "gone":
        shutil.rmtree(first.folder.parent)
    third = prepare(BOOK + MORE + prose(3000, seed=3), parent=second.run)
    assert leaked(third.scored, first.trained + second.trained) < 0.02 and third.val_bytes > 700
    assert not capsys.readouterr().err
    shutil.rmtree(first.folder.parent)
    assert prepare(CHANGES[change], resumed=second.run).record == second.record


def test_init_from_a_run_that_had_val(prepare, capsys):
    first = prepare(BOOK, val=prose(2000, seed=5))
    grown = prepare(BOOK + MORE, parent=first.run)
    assert leaked(grown.scored, BOOK) < 0.05 and 200 < grown.val_bytes < 1000
    assert prepare(prose(30_000, seed=6), parent=first.run).val_bytes > 2400
    assert not capsys.readouterr().err
    assert prepare(BOOK, parent=first.run).val_bytes > 2400
    assert "has trained on all of this text" in capsys.readouterr().err
    prepare(MORE, val=BOOK[:3000], parent=first.run)
    assert "has trained on 3,0" in capsys.readouterr().err
    shutil.rmtree(first.folder.parent)
    prepare(BOOK + MORE, parent=first.run)
    assert "may have trained" in capsys.readouterr().err


def test_a_run_of_format_1_keeps_its_split(prepare, tmp_path):
    run, text = ROOT / "tests/format-1/run", (ROOT / "tests/format-1/text.txt").read_text("utf-8")
    record, tokenizer = read_record(run), read_tokenizer(run / "vocabulary.json")
    assert prepare(text, parent=record).scored in text[-200:]
    old = prepare(text, tokenizer, resumed=record)
    assert old.record["corpus"] == record["corpus"] and "split" not in old.record
    assert old.trained + old.scored == text and len(old.val) - 1 == record["settings"]["val_tokens"]
    with pytest.raises(HeedError, match="not the corpus.*--init"):
        prepare(text + "more", resumed=record)

    stored = json.loads((old.folder / "corpus.json").read_bytes())
    del stored["held_out"], stored["distinct"]
    (old.folder / "corpus.json").write_text(json.dumps(stored), "utf-8")
    assert kept_corpus(old.run).record == {"corpus": record["corpus"], "tokens": old.folder.name}
    assert leaked(prepare(text + MORE, parent=old.run).scored, old.trained) < 0.05


@pytest.mark.parametrize("tokens", ["kept", "gone"])
@pytest.mark.parametrize(
    ("text", "added"),
    [(BOOK[:-9], ""), (BOOK[:-9], MORE), (BOOK + BOOK[:9000], ""), (prose(400_000), MORE)],
    ids=["same", "grown", "with a copy", "long"],
)
def test_init_from_format_1_holds_out_nothing_trained_on(prepare, text, added, tokens, capsys):
    first = prepare(text, resumed={"corpus": digest(hashlib.sha256(text.encode()).hexdigest())})
    if tokens == "gone":
        shutil.rmtree(first.folder.parent)
    second = prepare(text + added, parent=first.run)
    assert leaked(second.scored, first.trained) < 0.02 and second.val_bytes > 1000
    assert "--init" not in capsys.readouterr().err
    shutil.rmtree(first.folder.parent)
    assert prepare(text + added, resumed=second.run).record == second.record


def test_a_folder_of_format_1_is_read_as_it_was(prepare):
    files = {".gitignore": "a.txt", "a.txt": MORE, "b.bak": "backup", "c.csv": 'n,text\n1, "x"\n'}
    corpus = prepare(files, resumed={"corpus": "bc9f5fe84e1ba8f12af5c933"})  # from 0.1.0
    assert corpus.trained + corpus.scored == MORE + '\0backup\0 "x"'
