import dataclasses
import json
import math
import shutil
import statistics
import subprocess
import sys

import pytest

import heed
from checkpoints.record import Record, write_record
from common.options import flatten
from configs import settings_from
from heed import HeedError
from tests.support import ROOT


@pytest.fixture
def fake(tmp_path):
    """A run folder with only what compare reads. It scores `size` held-out bytes."""

    def make(name, bits, at=20, held_out="a", size=3000, record=None, **choices):
        (folder := tmp_path / name).mkdir()
        planned = {"steps": 20, "batch": 4, "val_tokens": 1000, "lr": 0.03, "eval_every": 10}
        settings = settings_from(
            planned
            | {"micro_batch": 4, "weight_decay": 0.1, "bpe_dropout": 0, "copying": False}
            | choices
        )
        entries = {"corpus": held_out, "held_out": held_out, "parameters": 5000}
        entries |= {"held_out_tokens": settings.val_tokens, "step_tokens": 4 * 128} | (record or {})
        write_record(folder, Record(flatten(dataclasses.asdict(settings)), **entries))
        nats_per_bit = size * math.log(2) / entries.get("held_out_tokens", settings.val_tokens)
        lines = [{"step": 0, "seconds": 7}] + [
            {
                "step": step,
                "seconds": 7 + step / 2,
                "bits_per_byte": x,
                "val_loss": x * nats_per_bit,
            }
            for step, x in {10: bits, 20: bits + 0.5}.items()
            if step <= at
        ]
        (folder / "metrics.jsonl").write_bytes(
            "".join(json.dumps(line) + "\n" for line in lines).encode() + b'{"step": 2'
        )
        if at == settings.steps:
            (folder / "summary.json").write_bytes(json.dumps({"steps": at}).encode())
        return folder

    return make


def test_seeds_become_one_row_with_mean_and_spread(fake, cli):
    scores = [2.0, 2.1, 2.4]
    runs = [fake(f"a{seed}", bits, seed=seed) for seed, bits in enumerate(scores)]
    runs.append(fake("b", 1.9, lr=0.01))
    best, seeds = heed.compare(runs)
    assert best["settings"] == {"lr": 0.01} and best["spread"] is None
    assert seeds["bits_per_byte"] == pytest.approx(statistics.mean(scores))
    assert seeds["spread"] == pytest.approx(statistics.stdev(scores))
    assert (seeds["seeds"], seeds["tokens"], seeds["seconds"]) == ([0, 1, 2], 20 * 4 * 128, 10)
    assert json.loads(cli("compare", *runs, "--json").out) == [best, seeds]
    assert "2.167 ± 0.208" in cli("compare", *runs).out.splitlines()[2]


def test_a_small_spread_gets_enough_digits(fake, cli):
    runs = fake("a", 2.1230), fake("b", 2.1234, seed=1)
    assert "2.12320 ± 0.00028" in cli("compare", *runs).out


def test_a_run_of_a_variant_that_this_process_lacks_is_compared(fake, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(heed.VARIANTS, "mine", heed.Variant())
        runs = fake("a", 2, **{"model.attention": "mine"}), fake("b", 3)
    assert heed.compare(runs)[0]["settings"] == {"model.attention": "mine"}


def test_runs_are_averaged_only_if_finished_and_of_different_seeds(fake):
    runs = [fake("a", 2), fake("edited", 3), fake("stopped", 4, at=10, seed=1)]
    rows = heed.compare(*runs, runs[0])
    assert [(row["bits_per_byte"], row["finished"]) for row in rows] == [
        (2, True),
        (3, True),
        (4, False),
    ]


def test_runs_that_a_callback_ended_early_are_finished(fake):
    runs = [fake(f"early{seed}", 2, at=10, seed=seed) for seed in range(2)]
    for folder in runs:
        (folder / "summary.json").write_text('{"steps": 10}')
    assert [(row["seeds"], row["finished"]) for row in heed.compare(runs)] == [([0, 1], True)]


def test_scores_of_different_texts_are_never_ranked_together(fake, cli):
    runs = [fake("a", 3), fake("other", 2, held_out="b"), fake("part", 2.5, size=2000, lr=0.1)]
    runs.append(fake("vocabulary", 1, val_tokens=700))  # the same bytes in fewer tokens
    ranked = [(row["held_out"], row["bits_per_byte"]) for row in heed.compare(runs)]
    assert ranked == [(1, 1), (1, 3), (2, 2), (3, 2.5)]
    printed = cli("compare", *runs)
    assert "held-out text 3" in printed.out and "--val" in printed.err
    whole = fake("whole", 2, val_tokens=10**6, record={"held_out_tokens": 800})
    assert not cli("compare", runs[0], runs[3], whole).err


@pytest.mark.slow
def test_real_runs_of_all_formats_agree_with_their_summaries(run):
    runs = [run, *sorted(ROOT.glob("tests/format-*/run"))]
    for folder, row in zip(runs, heed.compare(runs), strict=True):
        summary = json.loads((folder / "summary.json").read_bytes())
        assert row["finished"]
        for name in ("parameters", "tokens", "bits_per_byte"):
            assert row[name] == pytest.approx(summary[name])


@pytest.mark.slow
def test_runs_with_no_score_come_last(fake, tmp_path, cli):
    (tmp_path / "waiting").mkdir()
    write_record(tmp_path / "waiting", Record({"model.width": 32}))
    runs = [tmp_path / "waiting", fake("new", 0, at=0), fake("a", 2)]
    (fake("planned", 0, at=0) / "metrics.jsonl").unlink()
    assert heed.compare(tmp_path / "planned")[0]["tokens"] == 0
    assert [row["bits_per_byte"] for row in heed.compare(runs)] == [2, None, None]
    assert cli("compare", *runs, "--out", tmp_path / "x/a.png").out.count("(unfinished)") == 2
    with pytest.raises(HeedError, match="no curves"):
        cli("compare", runs[0], "--out", tmp_path / "b.png")


@pytest.mark.slow
def test_names_stay_text_in_the_table_and_the_picture(fake, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = [fake(r"_$x^$", 2).name, fake("b", 3, sources=("\x1b[2J\n.txt",), held_out="b").name]
    printed = cli("compare", *names, "--out", "curves.svg").out
    assert r"\x1b[2J\n.txt" in printed and "\x1b" not in printed
    assert names[0].encode() in (tmp_path / "curves.svg").read_bytes()


def test_a_picture_does_not_replace_a_runs_own(tmp_path, cli):
    run = shutil.copytree(ROOT / "tests/format-1/run", tmp_path / "run")
    for name in ("loss.png", "config.yaml"):
        with pytest.raises(HeedError, match="--out"):
            cli("compare", run, "--out", run / name)


@pytest.mark.slow
def test_comparing_imports_nothing_heavy(fake):
    code = "import sys, heed; heed.dispatch(sys.argv[1:]); "
    code += "assert not {'torch', 'matplotlib', 'numpy'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code, "compare", fake("a", 2)], cwd=ROOT, check=True)


def test_every_setting_that_differs_and_bears_on_learning_gets_a_column(fake):
    def columns(name, **changes):
        return list(heed.compare(base, fake(name, 2, **changes))[0]["settings"])

    base = fake("base", 2)
    assert columns("cadence", micro_batch=2, eval_every=5) == []
    assert columns("two", batch=8, lr=0.02) == ["batch", "lr"]
    assert "model.feed_forward" in columns("wide", **{"model.width": 128})
    assert columns("own", record={"network": "Mine", "aids": ["x"]}) == ["network", "aids in use"]


def test_a_score_on_training_text_is_ranked_with_no_held_out_score(fake, cli):
    runs = fake("a", 3), fake("seen", 1, record={"unseen": False}, seed=1)
    assert [row["scored_on"] for row in heed.compare(runs)] == ["held-out text", "training text"]
    assert "training text 2" in cli("compare", *runs).out
