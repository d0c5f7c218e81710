"""The GPU's code. `device` is a card where there is one, and always the CPU with tuning/ off."""

import signal
import sys
import threading
from types import SimpleNamespace

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounter
from torch._functorch.compilers import nop
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import heed
from benchmarks.gpu import SECONDS, report
from checkpoints.run import Run
from common.devices import describe, pick_device
from configs.plan import Tokens, expected_seconds, plan
from configs.resolve import Request, read_request
from configs.stored import read_config
from heed import GPT, HeedError, ModelConfig
from model.formula import causal_mask, textbook
from model.kernels import causal_attention, kernel_for
from sampling.verify import randomise
from tests.support import TINY, VARIANTS, logged, random_config, stop_at
from train import next_token_loss
from training.prepare import prepare_machine
from training.trainer import Parts, strategy_for
from tuning.graphs import Captured, Compiled

VERIFIED = {"tokens": 80, "verify": True, "ignore_end": True, "seed": 0}


@pytest.fixture
def settings(device, monkeypatch):
    """As a GPU does, a CPU here computes in the precision asked for, and scores every token."""
    monkeypatch.setattr("train.samples_softmax", lambda *_: False)
    monkeypatch.setattr("configs.plan.precision", lambda wanted, _: wanted)
    return TINY | {"device": device, "precision": "fp16", "steps": 24, "model.width": 56}


@pytest.mark.parametrize("seed", range(8))
def test_the_fast_path_equals_the_formula_in_32_and_16_bits(seed, device):
    config = random_config(seed, key_dim=28, value_dim=[28, 32][seed // 4], kv_heads=2)
    shapes = [(4, config.key_dim), (2, config.key_dim), (2, config.value_dim)]
    tensors = [
        torch.randn(2, n, 300, size, device=device, requires_grad=True) for n, size in shapes
    ]
    slow, _ = textbook(config, *tensors, causal_mask(config, 300, tensors[0].device))
    fast, push = causal_attention(config, *tensors), torch.randn_like(slow)
    assert_close(fast, slow, atol=1e-3, rtol=0)
    assert_close(
        *(torch.autograd.grad(y, tensors, push) for y in (fast, slow)), atol=5e-3, rtol=1e-3
    )
    half = causal_attention(config, *(x.half() for x in tensors))
    assert_close(half.float(), slow, atol=0.02, rtol=0)


@pytest.mark.parametrize("variant", VARIANTS)
def test_fp16_with_the_scaler_learns_verifies_and_loads_on_a_cpu(variant, settings, book, tmp_path):
    lm = heed.train(book, out=tmp_path, **settings, model=VARIANTS[variant])
    assert lm.model.device.type == settings["device"] and logged(tmp_path, "val_loss")[24] < 5
    assert Run(tmp_path).load_state()["scaler"]["scale"] > 1
    assert len(lm.generate(["a", "The class"], **VERIFIED)) == 2
    ids = lm.encode("The class")
    assert_close(heed.load(tmp_path, device="cpu").logits(ids), lm.logits(ids), atol=0.5, rtol=0)
    assert lm.attention("The class").html() and lm.ablate("The class is")[1].any()


def test_a_stopped_fp16_run_resumes_with_its_scaler(settings, book, tmp_path, monkeypatch):
    heed.train(book, out=tmp_path / "whole", **settings, micro_batch=4)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 11, signal.SIGINT)
        heed.train(book, out=tmp_path / "parts", **settings, micro_batch=4)
    heed.train(out=tmp_path / "parts", resume=True)
    whole, parts = (Run(tmp_path / name) for name in ("whole", "parts"))
    assert parts.load_state()["scaler"] == whole.load_state()["scaler"]
    assert parts.metrics()[-1]["val_loss"] == pytest.approx(
        whole.metrics()[-1]["val_loss"], abs=0.05
    )


def test_compiled_training_follows_uncompiled(settings, book, tmp_path, capsys):
    small = settings | {"precision": "fp32", "steps": 10, "model.layers": 1, "model.context": 18}
    for name in (True, False):
        heed.train(book, out=tmp_path / str(name), **small, compile=name)
    said = capsys.readouterr().err
    assert "fp32, compiled" in said and "uncompiled" not in said
    assert logged(tmp_path / "True", "loss") == pytest.approx(
        logged(tmp_path / "False", "loss"), abs=0.02
    )


@pytest.fixture
def compiler(monkeypatch):
    """Sets what torch.compile compiles with, in place of the slow generator of kernels."""
    real = torch.compile

    def use(backend):
        torch._dynamo.reset()
        monkeypatch.setattr(
            torch, "compile", lambda f, **o: real(f, backend=backend, fullgraph=True, **o)
        )

    return use


@pytest.mark.parametrize("variant", VARIANTS)
def test_the_loss_is_one_graph_compiled_once(variant, compiler, device):
    compiler(counter := CompileCounter())
    model = GPT(ModelConfig(layers=1, kv_heads=2, dropout=0.1, **VARIANTS[variant])).to(device)
    loss = Compiled(next_token_loss)
    for _ in range(3):
        loss(model, *torch.randint(256, (2, 2, 200), device=device)).backward()
    assert counter.frame_count == 1 and loss.loss is not next_token_loss


def test_compiled_linear_attention_keeps_its_backward_pass_in_fp32(compiler, device):
    compiler("aot_eager")
    model = randomise(GPT(ModelConfig(layers=1, width=32, attention="linear"))).to(device)
    batch, grads = torch.randint(256, (2, 1, 1024), device=device), []
    for loss in (next_token_loss, Compiled(next_token_loss)):
        with torch.autocast(device, torch.float16):
            value = loss(model, *batch)
        (grad,) = torch.autograd.grad(value * 64, model.blocks[0].attention.query_key_value.weight)
        grads.append(grad[:32])  # the queries'
    assert (grads[1] - grads[0]).norm() < 0.01 * grads[0].norm()


@pytest.mark.parametrize("half", ["fw_compiler", "bw_compiler"])
def test_a_failed_compile_falls_back(half, compiler, device, capsys):
    compiler(aot_autograd(**{"fw_compiler": nop, "bw_compiler": nop, half: lambda *_: 1 / 0}))
    model, batch = (
        GPT(ModelConfig(layers=1)).to(device),
        torch.randint(256, (2, 1, 8), device=device),
    )
    assert Compiled(next_token_loss)(model, *batch) == next_token_loss(model, *batch)
    assert "runs uncompiled" in capsys.readouterr().err


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_captured_step_has_the_plain_loss_and_gradients(variant, device, monkeypatch, capsys):
    captures = []
    if device == "cpu":  # it has no graphs, so this tests only what surrounds them
        monkeypatch.setattr("tuning.graphs.can_capture", lambda _: True)
        monkeypatch.setattr(
            torch.cuda, "make_graphed_callables", lambda f, *_, **__: captures.append(f) or f
        )
    model = randomise(GPT(ModelConfig(layers=1, **VARIANTS[variant]))).to(device)
    captured, weights = Captured(next_token_loss), list(model.parameters())
    for _ in range(3):
        batch, results = torch.randint(256, (2, 2, 160), device=device), []
        for loss in (captured, next_token_loss):
            with torch.autocast(device, torch.float16):
                value = loss(model, *batch)
            results.append([value, *(x.clone() for x in torch.autograd.grad(value, weights))])
        assert_close(*results, atol=1e-3, rtol=0.01)
        weights[-1].data.mul_(1.5)  # a replay must read the weights afresh
    assert len(captured.graphs) == 1 and len(captures) <= 1 and not capsys.readouterr().err


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("positions", ["rope", "sinusoidal"])
def test_a_step_reads_no_value_from_the_device(variant, positions):
    """Fake tensors have no values to read."""
    config = ModelConfig(layers=1, positions=positions, **VARIANTS[variant])
    model, ids = GPT(config), torch.zeros(2, 200, dtype=torch.long)
    kernel_for(config, config.variant, 200, ids.device)  # once, before the steps
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        assert next_token_loss(model, ids, ids).fake_mode


# Name, compute capability, multiprocessors, MHz, GB, and the maker's dense 16-bit TFLOP/s.
CARDS = {
    "H100": ("NVIDIA H100 80GB HBM3", (9, 0), 132, 1980, 80, 989),
    "4090": ("NVIDIA GeForce RTX 4090", (8, 9), 128, 2520, 24, 165),
    "T4": ("Tesla T4", (7, 5), 40, 1590, 15, 65),
    "A100": ("NVIDIA A100-SXM4-40GB", (8, 0), 108, 1410, 40, 312),
    "B200": ("NVIDIA B200", (10, 0), 148, 1965, 180, 2250),
}


@pytest.fixture
def card(monkeypatch):
    def install(key, count=1, built=("sm_75", "sm_90a")):
        name, (major, minor), processors, megahertz, memory, _ = CARDS[key]
        properties = SimpleNamespace(
            name=name, major=major, minor=minor, total_memory=memory * 2**30
        )
        properties.multi_processor_count, properties.clock_rate = processors, megahertz * 1000
        answers = {"is_available": True, "device_count": count, "get_arch_list": built}
        answers |= {"get_device_properties": properties, "get_device_capability": (major, minor)}
        for function, answer in (answers | {"get_device_name": name}).items():
            monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
        return describe(torch.device("cuda"))

    return install


@pytest.mark.parametrize("key", CARDS)
def test_a_cards_speed_follows_from_its_properties(key, card):
    assert card(key).peak == pytest.approx(CARDS[key][-1] * 1e12, rel=0.1)


@pytest.mark.parametrize("key", ["H100", "4090", "T4"])
@pytest.mark.parametrize("size", [10**6, 10**9, 10**10])
def test_a_bare_run_on_a_gpu_plans_half_an_hour_at_most(key, size, card):
    hardware = card(key)
    settings = plan({"model.vocab": 8192}, hardware, Tokens(size, 8192, size // 4, 10**5))
    assert (1200 if size == 10**10 else 0) < expected_seconds(settings, hardware) < 1900
    assert settings.model.key_dim % 8 == 0
    assert settings.precision == ("fp16" if key == "T4" else "bf16")


def test_bf16_is_not_emulated_on_a_t4(card):
    assert plan({"precision": "bf16"}, card("T4"), Tokens()).precision == "fp16"


def test_an_apple_gpu_is_planned_as_one_and_only_for_a_model_that_repays_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 11 * 2**30)
    assert prepare_machine(Request({}, {}), None)[1].type == "cpu"
    assert prepare_machine(Request({"device": "mps"}, {}), None)[1].type == "mps"
    choices = read_config("tinystories") | {"model.vocab": 4096}
    _, device, hardware = prepare_machine(Request(choices, {}), None)
    assert device.type == "mps" and 8 <= plan(choices, hardware, Tokens()).micro_batch <= 32
    with pytest.raises(HeedError, match="lower --model.context"):  # its attention is quadratic
        plan(choices | {"model.context": 8192}, hardware, Tokens())


@pytest.mark.parametrize(
    ("build", "remedy"), [(None, "this torch has no CUDA"), ("13.0", "driver.*update")]
)
def test_a_card_that_torch_cannot_use_gets_one_line(build, remedy, monkeypatch, capsys):
    monkeypatch.setattr("common.devices.has_nvidia_card", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.version, "cuda", build)
    assert pick_device("auto", small=True).type == pick_device("auto", small=True).type == "cpu"
    assert capsys.readouterr().err.count("using the CPU") == 1
    with pytest.raises(HeedError, match=remedy):
        pick_device("cuda")


def test_a_card_older_than_torchs_kernels_is_refused(card):
    card("T4", built=["sm_80", "sm_90a", "compute_90"])
    with pytest.raises(HeedError, match="no kernels for the Tesla T4"):
        pick_device("cuda")


@pytest.mark.parametrize(("visible", "indices"), [(1, [0, 0, 0, 0]), (4, [0, 1, 2, 3])])
def test_srun_may_show_each_task_its_own_gpu_or_all(visible, indices, card, monkeypatch):
    card("H100", count=visible)
    variables = {
        "STEP_NUM_TASKS": 8,
        "STEP_NUM_NODES": 2,
        "NTASKS": 8,
        "PROCID": 0,
        "NTASKS_PER_NODE": 4,
    }
    for name, value in variables.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    monkeypatch.setattr("training.trainer.LAUNCHED", threading.Event())
    request, device, hardware = prepare_machine(read_request({}, None, None, False), None)
    settings = plan(request.choices, hardware, Tokens())
    strategy = strategy_for(settings, device, Parts())
    assert (settings.devices, settings.nodes) == (4, 2)
    assert [each.index for each in strategy.parallel_devices] == indices
    assert strategy.cluster_environment.creates_processes_externally


def test_torchrun_may_not_put_two_ranks_on_one_card(card, monkeypatch):
    hardware = card("H100")
    for name, value in {"LOCAL_WORLD_SIZE": "2", "WORLD_SIZE": "2", "RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("training.trainer.LAUNCHED", threading.Event())
    with pytest.raises(HeedError, match="need a GPU each"):
        strategy_for(plan({"devices": 2}, hardware, Tokens()), torch.device("cuda"), Parts())


def test_the_gpu_report_goes_on_past_a_failure_and_a_hang(card, tmp_path, monkeypatch):
    card("T4")
    programs = {"fails": "1 / 0", "hangs": "import time; time.sleep(60)", "works": "print(6 * 7)"}
    monkeypatch.setattr("benchmarks.gpu.SECONDS", {"fails": 2, "hangs": 0.1, "works": 20})
    commands = {name: [sys.executable, "-Sc", program] for name, program in programs.items()}
    assert not report(commands, tmp_path / "report.md")
    text = (tmp_path / "report.md").read_text("utf-8")
    for expected in ("Tesla T4", "torch 2.", "ZeroDivisionError", "hangs: timed out", "\n42\n"):
        assert expected in text
    assert sum(SECONDS.values()) < 600
