"""16-bit arithmetic, on a card where there is one and always on the CPU; and refusing a card."""

import signal
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.testing import assert_close

import heed
from benchmarks.gpu import PARTS, SECONDS, report
from checkpoints.run import Run
from common.devices import describe, pick_device
from heed import HeedError
from model.formula import causal_mask, textbook
from model.kernels import causal_attention
from tests.support import TINY, VARIANTS, logged, random_config, stop_at


@pytest.fixture
def fp16(device, monkeypatch):
    """As a GPU does, a CPU here computes in the precision asked for."""
    monkeypatch.setattr("configs.plan.precision", lambda wanted, _: wanted)
    return TINY | {"device": device, "precision": "fp16", "steps": 24, "model.width": 56}


@pytest.mark.parametrize("seed", range(8))
def test_the_fast_path_equals_the_formula_in_32_and_16_bits(seed, device):
    config = random_config(seed, key_dim=28, value_dim=[28, 32][seed // 4], kv_heads=2)
    shapes = [(4, config.key_dim), (2, config.key_dim), (2, config.value_dim)]
    tensors = [torch.randn(2, n, 300, d, device=device, requires_grad=True) for n, d in shapes]
    slow, _ = textbook(config, *tensors, causal_mask(config, 300, tensors[0].device))
    fast, push = causal_attention(config, *tensors), torch.randn_like(slow)
    assert_close(fast, slow, atol=1e-3, rtol=0)
    gradients = [torch.autograd.grad(y, tensors, push) for y in (fast, slow)]
    assert_close(*gradients, atol=5e-3, rtol=1e-3)
    half = causal_attention(config, *(x.half() for x in tensors))
    assert_close(half.float(), slow, atol=0.02, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_fp16_with_the_scaler_learns_verifies_and_loads_on_a_cpu(variant, fp16, book, tmp_path):
    lm = heed.train(book, out=tmp_path, **fp16, aids=False, model=VARIANTS[variant])
    assert lm.model.device.type == fp16["device"] and logged(tmp_path, "val_loss")[24] < 5
    assert Run(tmp_path).load_state().scaler["scale"] > 1
    assert len(lm.generate(["a", "The class"], tokens=80, verify=True, ignore_end=True)) == 2
    ids = lm.encode("The class")
    assert_close(heed.load(tmp_path, device="cpu").logits(ids), lm.logits(ids), atol=0.5, rtol=0)


@pytest.mark.slow
def test_a_stopped_fp16_run_resumes_with_its_scaler(fp16, book, tmp_path, monkeypatch):
    heed.train(book, out=tmp_path / "whole", **fp16, micro_batch=4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 11, signal.SIGINT)
        heed.train(book, out=tmp_path / "parts", **fp16, micro_batch=4)
    heed.train(out=tmp_path / "parts", resume=True)
    whole, parts = (Run(tmp_path / name) for name in ("whole", "parts"))
    assert parts.load_state().scaler == whole.load_state().scaler
    assert parts.metrics()[-1]["val_loss"] == pytest.approx(whole.metrics()[-1]["val_loss"], 0.01)


@pytest.mark.slow
def test_a_users_fused_optimizer_gets_unscaled_gradients_in_fp16(fp16, book, tmp_path):
    for fused in (True, False):

        def sgd(model, fused=fused):
            return torch.optim.SGD(model.parameters(), 0.1, fused=fused)

        heed.train(book, out=tmp_path / str(fused), **fp16 | {"steps": 8}, optimizer=sgd)
    losses = [logged(tmp_path / name, "val_loss")[8] for name in ("True", "False")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-3)


@pytest.mark.parametrize(
    ("name", "capability", "processors", "megahertz", "teraflops"),  # as their maker states them
    [
        ("NVIDIA H100 80GB HBM3", (9, 0), 132, 1980, 989),
        ("NVIDIA GeForce RTX 4090", (8, 9), 128, 2520, 165),
        ("Tesla T4", (7, 5), 40, 1590, 65),
        ("NVIDIA A100-SXM4-40GB", (8, 0), 108, 1410, 312),
    ],
)
def test_a_cards_speed_follows_from_its_properties(
    name, capability, processors, megahertz, teraflops, monkeypatch
):
    card = SimpleNamespace(name=name, major=capability[0], minor=capability[1], total_memory=2**34)
    card.multi_processor_count, card.clock_rate = processors, megahertz * 1000
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    hardware = describe(torch.device("cuda"))
    assert hardware.flops == pytest.approx(teraflops * 1e12, rel=0.1)
    assert hardware.bf16 == (name != "Tesla T4")


@pytest.mark.parametrize(
    ("build", "remedy"), [(None, "this torch has no CUDA"), ("13.0", "driver.*update")]
)
def test_a_card_that_torch_cannot_use_gets_one_line(build, remedy, monkeypatch, capsys):
    monkeypatch.setattr("shutil.which", lambda name: name)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    assert pick_device("auto", small=True).type == pick_device("auto", small=True).type == "cpu"
    assert capsys.readouterr().err.count("using the CPU") == 1
    with pytest.raises(HeedError, match=remedy):
        pick_device("cuda")


@pytest.mark.parametrize(
    ("capability", "runs"), [((7, 5), False), ((8, 9), True), ((12, 0), False)]
)
def test_a_card_older_or_newer_than_torchs_kernels_is_refused(capability, runs, monkeypatch):
    answers = {"is_available": True, "get_device_capability": capability, "get_device_name": "X"}
    answers["get_arch_list"] = ["sm_80", "sm_86", "sm_90a", "compute_90"]
    for function, answer in answers.items():
        monkeypatch.setattr(torch.cuda, function, lambda answer=answer: answer)
    assert pick_device("auto").type == ("cuda" if runs else "cpu")
    if not runs:
        with pytest.raises(HeedError, match="no kernels for the X; install the build"):
            pick_device("cuda")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "printed"),
    [
        ("book", "bits per byte"),
        ("demo", "verified"),
        ("tests", "deselected"),
        ("training", "MFU"),
        ("decoding", "tokens/s"),
    ],
)
def test_each_part_of_the_gpu_check_runs_at_a_tiny_size(part, printed, tmp_path, capfd):
    PARTS[part](tmp_path / "run", tiny=True)
    assert printed in capfd.readouterr().out


@pytest.mark.slow
def test_the_gpu_report_goes_on_past_a_failure_and_a_hang(tmp_path, monkeypatch):
    assert sum(SECONDS.values()) < 600
    programs = {"fails": "1 / 0", "hangs": "import time; time.sleep(60)", "works": "print(6 * 7)"}
    monkeypatch.setattr("benchmarks.gpu.SECONDS", {"fails": 2, "hangs": 0.1, "works": 20})
    commands = {name: [sys.executable, "-Sc", program] for name, program in programs.items()}
    assert not report(commands, tmp_path / "report.md", "Tesla T4")
    text = (tmp_path / "report.md").read_text("utf-8")
    for expected in ("Tesla T4", "torch 2.", "ZeroDivisionError", "hangs: timed out", "\n42\n"):
        assert expected in text
