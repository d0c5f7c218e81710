import errno
import json
import logging
import os
import random
import re
import shutil
import signal
import time
from dataclasses import replace

import numpy as np
import pytest
import torch

import heed
import train
from checkpoints.record import read_record, write_record
from checkpoints.run import Run, claim
from configs import PRESETS
from heed import HeedError
from tests.support import TINY, VARIANTS, flags, logged, same_weights, stop_at
from training.job import DECAY
from training.start import read_config

pytestmark = pytest.mark.slow


def test_training_learns(run):
    scores = logged(run, "bits_per_byte")
    assert scores[120] < scores[80] < scores[40] < 4


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_goes_through_every_command(variant, book, tmp_path, cli):
    shape = VARIANTS[variant] | {"kv_heads": 2, "value_dim": 6, "context": 96}
    cli(
        "train", book, "--out", tmp_path, *flags(TINY | {f"model.{k}": v for k, v in shape.items()})
    )
    assert "cache verified" in cli("sample", tmp_path, "The", "--verify", "--tokens", 110).err
    assert json.loads(cli("eval", tmp_path, book, "--json").out)["loss"] < 5.7
    assert len(re.findall(r"^ *[01]\.[0-3] .* \d\.\d\d", cli("inspect", tmp_path).out, re.M)) == 8


def test_the_seed_fixes_the_weights_and_evaluation_does_not_touch_them(book, tmp_path):
    changes = {"a": {}, "b": {"eval_every": 1, "save_every": 5}, "c": {"seed": 1}}
    for name, change in changes.items():
        heed.train(book, out=tmp_path / name, **TINY | {"model.dropout": 0.1} | change)
    assert same_weights(tmp_path / "a", tmp_path / "b")
    assert not same_weights(tmp_path / "a", tmp_path / "c")


def test_accumulation_changes_neither_the_losses_nor_the_steps(book, tmp_path):
    for micro in (8, 2):
        heed.train(
            book,
            out=tmp_path / str(micro),
            **TINY | {"steps": 30},
            micro_batch=micro,
            eval_every=10,
        )
    assert list(logged(tmp_path / "2", "val_loss")) == [10, 20, 30]
    assert logged(tmp_path / "2", "loss") == pytest.approx(logged(tmp_path / "8", "loss"), abs=1e-3)


@pytest.mark.parametrize(
    ("number", "raised"), [(signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)]
)
def test_a_stopped_run_resumes_to_the_same_bits(number, raised, book, tmp_path, monkeypatch, cli):
    settings = TINY | {"steps": 40, "micro_batch": 4, "model.dropout": 0.1}
    settings |= {"bpe_dropout": 0.2, "echo": 0.2, "copying": True}
    heed.train(book, out=tmp_path / "whole", **settings)
    before = signal.getsignal(number)
    with monkeypatch.context() as patch, pytest.raises(raised):
        stop_at(patch, 17, number)
        heed.train(book, out=tmp_path / "parts", **settings)
    assert signal.getsignal(number) == before
    assert "resuming at step 17" in cli("train", "--resume", "--out", tmp_path / "parts").err
    assert same_weights(tmp_path / "whole", tmp_path / "parts")


def test_a_job_script_can_always_pass_resume(book, tmp_path, cli):
    command = ["train", book, "--out", tmp_path, "--resume", *flags(TINY)]
    assert "resuming" not in cli(*command).err
    assert "resuming at step 12, the end" in cli(*command).err
    assert max(logged(tmp_path, "loss")) == 12
    halfway = Run(tmp_path).settings().lr * 0.5 / DECAY
    assert f"learning rate {halfway:.2g}" in cli(*command, "--steps", 24).err
    assert list(logged(tmp_path, "val_loss"))[-1] == 24


def test_resuming_finds_the_run_its_tokens_and_its_device(book, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 5, signal.SIGINT)
        heed.train(book, out="~/run", **TINY)
    before = read_record(tmp_path / "run")
    monkeypatch.setattr("data.tokenizer.BytePairs.trained", None)
    heed.train(book, out="~/run", resume=True, steps=5)  # ends it where it stands
    assert read_record(tmp_path / "run").tokens == before.tokens
    assert list(logged(tmp_path / "run", "val_loss")) == [5]


def test_a_timed_run_goes_on_with_the_time_it_has_left(book, tmp_path, monkeypatch):
    """On a clock that moves one second for each batch."""
    clock, loss = [0], train.next_token_loss

    def slow(*arguments):
        clock[0] += 1
        return loss(*arguments)

    monkeypatch.setattr(train, "next_token_loss", slow)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 20, signal.SIGINT)
        heed.train(book, out=tmp_path, **TINY | {"steps": None, "minutes": 1})
    clock[0] += 1000
    for _ in range(2):
        heed.train(out=tmp_path, resume=True)
        assert 55 <= clock[0] - 1000 <= 60
    assert min(logged(tmp_path, "lr").values()) < 0.002


def test_a_slow_first_step_does_not_end_a_timed_run(book, tmp_path, monkeypatch):
    clock, loss = [0], train.next_token_loss

    def warming_up(*arguments):
        clock[0] += 1 if clock[0] else 25
        return loss(*arguments)

    monkeypatch.setattr(train, "next_token_loss", warming_up)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    heed.train(book, out=tmp_path, **TINY | {"steps": None, "minutes": 1})
    assert 55 <= clock[0] <= 60


def test_a_timed_fine_tune_leaves_time_for_slow_saves(run, book, tmp_path, monkeypatch):
    """A step takes a second, and writing any file of weights three."""
    clock, loss, fsync = [0], train.next_token_loss, os.fsync

    def step(*arguments):
        clock[0] += 1
        return loss(*arguments)

    def slow_disk(file):
        clock[0] += 3 * (os.fstat(file).st_size > 100_000)
        fsync(file)

    monkeypatch.setattr(train, "next_token_loss", step)
    monkeypatch.setattr(os, "fsync", slow_disk)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    monkeypatch.setattr("training.callbacks.LARGE", 0)
    heed.train(book, init=run, out=tmp_path, minutes=1, batch=1, eval_every=999, val_tokens=64)
    assert 54 <= clock[0] <= 60
    assert set(Run(tmp_path).checkpoints()) == {"best", "last"}


def test_a_slow_run_saves_within_five_minutes(book, tmp_path, monkeypatch):
    saves, save = [], Run.save_state
    monkeypatch.setattr(
        Run, "save_state", lambda run, state: saves.append(state.step) or save(run, state)
    )
    monkeypatch.setattr("training.job.Schedule.now", lambda schedule: 30.0 * schedule.step)
    heed.train(book, out=tmp_path, **TINY | {"steps": 50, "eval_every": 50})
    assert (
        max(later - earlier for earlier, later in zip(saves, saves[1:], strict=False)) * 30 <= 300
    )


def test_a_validation_may_score_a_part_of_the_held_out_text(book, tmp_path):
    (val := tmp_path / "val.txt").write_bytes(b"first part. " * 10 + b"second part" * 10)
    lm = heed.train(
        book,
        val=val,
        out=tmp_path / "run",
        **TINY | {"vocab": None},
        tokenizer="bytes",
        val_tokens=120,
    )
    assert min(logged(tmp_path / "run", "bits_per_byte").values()) == pytest.approx(
        lm.evaluate(val, max_bytes=120).bits_per_byte
    )


def test_a_budget_that_the_text_cannot_use_ends_early(book, tmp_path, cli):
    said = cli("train", book, "--out", tmp_path, "--minutes", 60, "--max-bytes", 3000).err
    assert "ended early" in said


@pytest.mark.parametrize(
    ("change", "named"),
    [({"model.width": 64}, '"width"'), ({"tokenizer": "bytes"}, "tokenizer="),
     ({"max_bytes": 9000}, "corpus.*init="), ({"steps": 5}, "at step 120.*give more")],
)  # fmt: skip
def test_a_resume_that_would_change_the_run_is_refused(change, named, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    with pytest.raises(HeedError, match=named):
        heed.train(out=copy, resume=True, **change)
    assert (copy / "config.yaml").read_bytes() == (run / "config.yaml").read_bytes()


def test_nothing_is_overwritten(run, book, tmp_path):
    (tmp_path / "config.yaml").write_bytes(b"mine: 1")
    before = {path: path.read_bytes() for path in run.rglob("*.*")}
    for settings in ({"out": run}, {"out": run, "init": run}, {"out": tmp_path}, {"out": book}):
        with pytest.raises(HeedError, match="another out="):
            heed.train(book, **settings)
    with pytest.raises(HeedError, match="no run to resume"):
        heed.train(out=tmp_path / "typo", resume=True)
    assert before == {path: path.read_bytes() for path in run.rglob("*.*")}
    assert [path.name for path in tmp_path.iterdir()] == ["config.yaml"]


def test_two_commands_cannot_write_one_run(book, tmp_path):
    with claim(tmp_path, resume=False), pytest.raises(HeedError, match="another command"):
        heed.train(book, out=tmp_path, **TINY)


@pytest.mark.parametrize("size", [0, 40])
def test_too_little_text_gets_one_line_and_leaves_nothing(size, book, tmp_path):
    (tmp_path / "short.txt").write_bytes(book.read_bytes()[:size])
    with pytest.raises(HeedError, match="no text in|too little text"):
        heed.train(tmp_path / "short.txt", out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_full_disk_leaves_the_last_checkpoint_whole(book, tmp_path, monkeypatch):
    def fsync(_):
        if (tmp_path / "state.pt").exists() and Run(tmp_path).load_state().step == 4:
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(HeedError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        heed.train(book, out=tmp_path, **TINY, save_every=4)
    assert Run(tmp_path).load_state().step == 4 and not list(tmp_path.rglob("*partial"))
    heed.train(out=tmp_path, resume=True)
    assert list(logged(tmp_path, "loss")) == [1, 2, 3, 4, 6, 8, 10, 12]


def test_running_out_of_memory_names_the_setting(book, tmp_path, monkeypatch):
    monkeypatch.setattr(train, "next_token_loss", lambda *_: torch.empty(2**58))
    with pytest.raises(HeedError, match="out of memory.*micro_batch="):
        heed.train(book, out=tmp_path, **TINY)


def test_config_run_is_a_controlled_experiment(run, tmp_path):
    heed.train(config=run, out=tmp_path, model={"heads": 2}, device="cpu")
    first, second = (read_record(folder) for folder in (run, tmp_path))
    assert first.corpus == second.corpus
    assert (run / "vocabulary.json").read_bytes() == (tmp_path / "vocabulary.json").read_bytes()
    changed = dict(second.values.items() - first.values.items())
    heads = {"model.heads": 2, "model.kv_heads": 2, "model.key_dim": 16, "model.value_dim": 16}
    assert changed == heads


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_every_preset_takes_a_step(preset, book, tmp_path):
    smaller = {"layers": 1, "context": min(512, read_config(preset).get("model.context", 64))}
    lm = heed.train(
        book, config=preset, out=tmp_path, steps=1, batch=1, tokenizer="bytes", model=smaller
    )
    assert lm.model.config.heads == read_config(preset)["model.heads"]
    assert list(logged(tmp_path, "loss")) == [1]


def test_a_cpu_without_bf16_is_given_no_bf16_product(book, tmp_path, monkeypatch):
    monkeypatch.setattr("common.devices.native_bf16", lambda device: False)
    with torch.profiler.profile(record_shapes=True) as profile:
        heed.train(book, out=tmp_path, **TINY | {"steps": 1, "precision": "bf16"})
    types = {
        kind
        for event in profile.events()
        if event.name.endswith("mm")
        for kind in event.input_dtypes
    }
    assert "float" in types and not any("BFloat16" in kind for kind in types)


@pytest.mark.parametrize("variant", VARIANTS)
def test_bf16_training_follows_fp32(variant, book, tmp_path, monkeypatch):
    monkeypatch.setattr("common.devices.native_bf16", lambda device: True)
    for precision in ("fp32", "bf16"):
        settings = TINY | {"precision": precision, "steps": 4, "model.qk_norm": True}
        heed.train(book, out=tmp_path / precision, **settings, model=VARIANTS[variant])
    low, full = logged(tmp_path / "bf16", "val_loss"), logged(tmp_path / "fp32", "val_loss")
    assert low == pytest.approx(full, abs=0.05) and low != full


def test_a_run_without_its_state_is_not_started_again(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "state.pt").unlink()
    before = {path: path.read_bytes() for path in copy.rglob("*.*")}
    with pytest.raises(HeedError, match="state.pt is gone.*init="):
        heed.train(out=copy, resume=True)
    assert before == {path: path.read_bytes() for path in copy.rglob("*.*")}


def test_a_budget_that_is_already_spent_is_refused(run, tmp_path):
    copy = Run(shutil.copytree(run, tmp_path / "copy"))
    copy.save_state(replace(copy.load_state(), seconds=107.0))
    with pytest.raises(HeedError, match="after 1.8 minutes.*minutes="):
        heed.train(out=copy.folder, resume=True, minutes=1)
    assert copy.settings().minutes is None


def test_training_leaves_the_callers_random_state_and_log_levels(book, tmp_path):
    def state():
        levels = [logging.getLogger(f"lightning.{name}").level for name in ("pytorch", "fabric")]
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            random.getstate(),
            levels,
        )

    torch.manual_seed(123)
    before = state()
    heed.train(book, out=tmp_path, **TINY | {"model.dropout": 0.1})
    assert state() == before


def test_divergence_stops_and_keeps_finite_weights(book, tmp_path):
    with pytest.raises(HeedError, match=r"diverged at step \d+"):
        heed.train(book, out=tmp_path, **TINY, lr=1e4)
    assert heed.load(tmp_path).logits([1, 2, 3]).isfinite().all()


def test_the_rate_follows_the_clock_wherever_the_host_waits(book, tmp_path, monkeypatch):
    """As on a GPU: launching a step takes no time, and reading the loss takes ten steps' time."""
    clock, log = [0], Run.log

    def waiting(run, line):
        clock[0] += 2 * ("loss" in line)
        log(run, line)

    monkeypatch.setattr(Run, "log", waiting)
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])
    heed.train(book, out=tmp_path, **TINY | {"steps": None, "minutes": 1, "batch": 1, "lr": 0.03})
    seconds, rates = logged(tmp_path, "seconds"), logged(tmp_path, "lr")
    late = min(rates, key=lambda step: abs(seconds[step] - 0.8 * max(seconds.values())))
    assert rates[late] / 0.03 == pytest.approx(0.2, abs=0.07)


def test_training_on_the_cpu_starts_no_card(book, tmp_path, monkeypatch):
    """As with a driver too old for torch, which still counts the cards."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert heed.train(book, out=tmp_path, **TINY | {"steps": 1}).model.device.type == "cpu"


def test_a_score_on_text_that_only_repeats_itself_is_called_so(tmp_path, cli):
    (tmp_path / "a.txt").write_text("the same line, again and again\n" * 1000, "utf-8")
    said = cli("train", tmp_path / "a.txt", "--out", tmp_path / "run", *flags(TINY))
    assert "on training text" in said.out and "on held-out text" not in said.out + said.err
    assert json.loads((tmp_path / "run/summary.json").read_bytes())["scored_on"] == "training text"


def test_a_run_from_a_gpu_resumes_on_a_machine_without_one(run, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    copy = shutil.copytree(run, tmp_path / "copy")
    record = read_record(copy)
    chosen = {"device": "cuda:1", "devices": 4, "compile": True}
    record = replace(record, values=record.values | chosen, chosen=[*record.chosen, *chosen])
    write_record(copy, replace(record, hardware="H100"))
    heed.train(out=copy, resume=True, steps=122)
    assert max(logged(copy, "loss")) == 122 and not Run(copy).settings().compile
