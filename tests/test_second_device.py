"""The main job on a pretend accelerator, where a tensor left on the CPU is an error."""

import os
import signal
import subprocess
import sys

import pytest
import torch
from lightning import Callback

import heed
from tests.support import ROOT, TINY, VARIANTS, flags, logged, same_weights, stop_at

INSIDE = "HEED_PRETEND_DEVICE" in os.environ
SMALL = TINY | {"device": "auto", "steps": 3, "batch": 2, "val_tokens": 200, "vocab": 300}

if not INSIDE:

    @pytest.mark.slow
    def test_the_main_job_runs_on_a_second_device():
        """The tests below, in a process of their own."""
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", __file__]
        env = os.environ | {"HEED_PRETEND_DEVICE": "1"}
        result = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, encoding="utf-8")
        assert result.returncode == 0 and " skipped" not in result.stdout, result.stdout[-5000:]

else:
    from tests import second_device

    @pytest.fixture(scope="module", autouse=True)
    def card():
        with second_device.installed():
            yield

    @pytest.fixture(autouse=True)
    def few_snapshots(monkeypatch):
        monkeypatch.setattr("training.callbacks.SNAPSHOTS", [])

    def test_the_demo_trains_samples_and_inspects(tmp_path, cli):
        run, text = tmp_path / "demo", "A cat may look. A cat may look."
        brief = {"steps": 6, "batch": 2, "val_tokens": 200, "precision": "fp32"}
        assert "x H100" in cli("train", "--config", "demo", "--out", run, *flags(brief)).err
        assert heed.load(run).model.device.type == "card"
        assert "cache verified" in cli("sample", run, "The", "--verify", "--tokens", 8).err
        assert "previous" in cli("inspect", run).out
        assert "change in loss" in cli("inspect", run, text, "--ablate").out
        assert "rival" in cli("inspect", run, text, "--link", "look", "cat").out
        assert "bits per byte" in cli("inspect", run, "--history").out
        for name in ("a.png", "a.html", "a.npz"):
            cli("inspect", run, text, "--head", "induction", "--words", "--out", tmp_path / name)
            assert (tmp_path / name).stat().st_size > 500

    @pytest.mark.parametrize("variant", VARIANTS)
    def test_each_variant_scores_as_on_the_cpu(variant, book, tmp_path, monkeypatch):
        """At a context that takes the blocked kernel, and with the logits in parts."""
        shape = VARIANTS[variant] | {"context": 160, "kv_heads": 2, "dropout": 0.1}
        shape |= {"positions": "sinusoidal"} if variant == "sparse" else {}
        lm = heed.train(book, out=tmp_path, **SMALL, model=shape)
        options = {"tokens": 4, "verify": True, "ignore_end": True}
        assert len(lm.generate(["a", "The class"], samples=2, top_k=9, top_p=0.9, **options)) == 4
        assert lm.generate("The the", repetition_penalty=1.3, min_p=0.01, **options)
        assert lm.generate("The", tokens=2, cache=False, ignore_end=True)
        assert lm.logits([1, 2]).is_cpu and lm.attention("The class").weights.is_cpu
        expected = heed.load(tmp_path, device="cpu").evaluate(book, max_bytes=900).loss
        assert lm.evaluate(book, max_bytes=900).loss == pytest.approx(expected, rel=1e-4)
        monkeypatch.setattr("inspection.scoring.MOST_LOGITS", 300 * 70)
        assert lm.evaluate(book, max_bytes=900).loss == pytest.approx(expected, rel=1e-4)

    def test_the_attention_layer_works_alone():
        layer = heed.Attention(heed.ModelConfig()).to("card")
        second_device.uploads.clear()
        assert layer(torch.ones(1, 5, 64, device="card"), causal=False).device.type == "card"
        assert not second_device.uploads

    def test_lines_then_a_fine_tune_then_an_export(tmp_path, cli):
        sums = "\n".join(f"{a}+{b}={a + b}" for a in range(30) for b in range(30))
        (tmp_path / "sums.txt").write_text(sums, "utf-8")
        settings = SMALL | {"vocab": None, "tokenizer": "bytes"}
        heed.train(tmp_path / "sums.txt", out=tmp_path / "a", lines=True, **settings)
        settings = SMALL | {"vocab": None, "init": tmp_path / "a"}
        lm = heed.train(tmp_path / "sums.txt", out=tmp_path / "b", **settings)
        assert len(lm.generate("1+2=", samples=2, tokens=3, verify=True)) == 2
        assert heed.load(tmp_path / "b", int8=True).generate("1+", tokens=2, ignore_end=True)
        cli("export", tmp_path / "b", tmp_path / "b.gguf")
        assert (tmp_path / "b.gguf").exists()

    def test_a_resume_is_exact_and_the_cpu_learns_the_same(book, tmp_path, monkeypatch):
        settings = SMALL | {"steps": 6, "micro_batch": 1, "aids": False}
        heed.train(book, out=tmp_path / "whole", **settings)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            stop_at(patch, 3, signal.SIGINT)
            heed.train(book, out=tmp_path / "parts", **settings)
        heed.train(out=tmp_path / "parts", resume=True)
        assert same_weights(tmp_path / "whole", tmp_path / "parts")
        heed.train(book, out=tmp_path / "cpu", **settings | {"device": "cpu"})
        losses = [logged(tmp_path / name, "loss")[6] for name in ("whole", "cpu")]
        assert losses[0] == pytest.approx(losses[1], abs=1e-3)  # though its head is not padded

    @pytest.mark.parametrize("variant", VARIANTS)
    def test_a_step_that_logs_nothing_never_makes_the_host_wait(variant, book, tmp_path):
        before = []

        class Count(Callback):
            def on_train_batch_start(self, *_):
                before.append(len(second_device.waits))

        settings = SMALL | {"steps": 11, "eval_every": 99, "micro_batch": 1, "bpe_dropout": 0.1}
        heed.train(book, out=tmp_path, callbacks=Count(), **settings, model=VARIANTS[variant])
        assert not second_device.waits[before[1] : before[9]]
        assert before[10] > before[9]  # the tenth step reads its loss
