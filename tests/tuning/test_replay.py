"""What replaying a step must not change. Each test runs on a card, and in some form without one.

On a CPU, torch's cudagraphs back end traces the training step and runs the trace, and a graph
of the decoding step is imitated by `PretendGraph`.
"""

import contextlib
import gc
import signal
import warnings

import pytest
import torch
from lightning import Callback
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import heed
from model.gpt import Block
from tests.support import TINY, VARIANTS, logged, random_lm, same_weights, stop_at
from tuning.decoding import PLAIN_STEPS, Replayed

pytestmark = pytest.mark.slow
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


@pytest.fixture(params=DEVICES)
def train(request, book, tmp_path, monkeypatch):
    """Trains a small run, replayed unless it is told otherwise, and returns its folder."""
    monkeypatch.setattr("configs.plan.precision", lambda wanted, _: wanted)
    torch._dynamo.reset()
    counters.clear()

    def call(name, replay=True, text=book, **more):
        monkeypatch.setattr("train.replays", lambda *_: replay)
        small = TINY | {"device": request.param, "steps": 24, "model.layers": 1, "val_tokens": 512}
        small |= {"bpe_dropout": 0.2, "model.dropout": 0.1}
        heed.train(text, out=tmp_path / name, **small | more)
        return tmp_path / name

    return call


def compilations():
    return counters["stats"]["unique_graphs"]


class Clipping(Callback):
    def on_before_optimizer_step(self, trainer, module, optimizer):
        torch.nn.utils.clip_grad_norm_(module.parameters(), 0.1)


class Scaled(heed.GPT):
    scale = 1.0

    def forward(self, *arguments, **options):
        return super().forward(*arguments, **options) * (self.scale if self.training else 1)


class Rescaling(Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.model.scale = 1.0 if trainer.global_step < 10 else 0.3


CASES = {
    "bf16": {"precision": "bf16"},
    "fp16": {"precision": "fp16"},
    "clipped": {
        "optimizer": lambda m: torch.optim.SGD(m.parameters(), 0.5),
        "callbacks": Clipping(),
    },
    "python state": {"network": Scaled, "callbacks": Rescaling()},
}


@pytest.mark.parametrize("case", CASES)
def test_a_replayed_run_scores_what_an_eager_one_does(case, train):
    replayed, eager = (train(str(replay), replay, **CASES[case]) for replay in (True, False))
    assert 1 <= compilations() <= (3 if case == "python state" else 1)
    rounding = 2e-2 if "precision" in CASES[case] else 1e-4
    for key in "loss", "val_loss":
        assert logged(replayed, key) == pytest.approx(logged(eager, key), abs=rounding)


@pytest.mark.parametrize("kind", ["register_forward_hook", "register_full_backward_hook"])
def test_a_hook_that_is_added_later_is_called_at_every_later_step(kind, train):
    calls = []

    class Watch(Callback):
        def on_train_batch_end(self, trainer, module, *_):
            if trainer.global_step == 10:
                register = getattr(module.model.blocks[0].feed_forward, kind)
                register(lambda layer, *_: calls.append(layer.training))

    train("run", callbacks=Watch())
    assert sum(calls) == 14 and compilations() == 1


def test_a_replayed_run_with_the_drill_resumes_to_the_same_weights(train, monkeypatch):
    whole = train("whole", copying=True)
    assert compilations() == 1  # the drill's shape runs eagerly
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 17, signal.SIGINT)
        train("parts", copying=True)
    assert same_weights(whole, train("parts", copying=True, resume=True))


def test_ten_shapes_in_one_process_are_all_compiled_in_flat_memory(train):
    for width in range(16, 176, 16):
        train(str(width), steps=3, **{"model.width": width, "model.context": 32})
    assert compilations() == 10 and torch.cuda.memory_reserved() < 2**29


class Shapes(Callback):
    def __init__(self):
        self.seen = set()

    def on_train_batch_start(self, trainer, module, batch, index):
        self.seen |= {tuple(inputs.shape) for inputs, _ in batch.parts}


def test_a_compiled_run_has_equal_parts_and_items_of_few_lengths(train, monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    settings = {"compile": True, "batch": 10, "micro_batch": 4, "lines": True, "steps": 60}
    train("run", callbacks=(shapes := Shapes()), **settings)
    assert shapes.seen and shapes.seen <= {(2, 32), (2, 64)}


class PretendGraph(TorchDispatchMode):
    """As on a card: it knows tensors by their memory, skips Python, and records without running."""

    def __init__(self):
        super().__init__()
        self.calls = []
        self.overwritten = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert not gc.isenabled()
        if op._schema.is_mutable:
            self.overwritten.append((args[0], args[0].clone()))
        result = op(*args, **kwargs or {})
        self.calls.append((op, args, kwargs or {}, result))
        return result

    @contextlib.contextmanager
    def recording(self, stream):
        with self:
            yield
        for tensor, before in reversed(self.overwritten):
            tensor.copy_(before)

    def replay(self):
        for op, args, kwargs, result in self.calls:
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


class Waits(TorchDispatchMode):
    """As torch's debug mode: warns where the host would wait for a card."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op in (torch.ops.aten.item.default, torch.ops.aten._local_scalar_dense.default):
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        return op(*args, **kwargs or {})


@pytest.fixture(params=DEVICES)
def opened(request, monkeypatch):
    """Opens a model whose decoding is replayed. `opened.replays` counts how often it was."""

    def call(loading=None, **shape):
        return random_lm({"device": request.param} | (loading or {}), context=64, **shape)

    if request.param == "cpu":
        waits = Waits()
        modes = {"warn": waits.__enter__, "default": lambda: waits.__exit__(None, None, None)}
        monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: modes[mode]())
        monkeypatch.setattr(torch.cuda, "CUDAGraph", PretendGraph)
        monkeypatch.setattr(torch.cuda, "graph", PretendGraph.recording)
        monkeypatch.setattr("tuning.decoding.capture_stream", lambda device: None)
        monkeypatch.setattr("sample.accelerated", lambda step, *_: Replayed(step))
    replay = torch.cuda.CUDAGraph.replay
    call.replays = []
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: call.replays.append(replay(g)))
    return call


SHAPES = [*VARIANTS.values(), {"kv_heads": 2}, {"positions": "sinusoidal"}]


@pytest.mark.parametrize(
    ("loading", "shape"),
    [*(({}, shape) for shape in SHAPES), ({"precision": "fp32"}, {}), ({"int8": True}, {})],
)
def test_a_replayed_batch_gives_the_same_text_also_past_the_context(
    loading, shape, opened, monkeypatch
):
    lm = opened(loading, **shape)
    options = {"tokens": 75, "seed": 1, "ignore_end": True, "verify": True}
    replayed = lm.generate(["a", "The cat"], **options)
    assert len(opened.replays) > 60
    monkeypatch.setattr("sample.accelerated", lambda step, *_: step)
    assert lm.generate(["a", "The cat"], **options) == replayed


def test_many_requests_take_flat_memory_and_two_streams_do_not_mix(opened):
    lm, memory = opened(layers=1), []
    for count in range(120):
        lm.generate("a", tokens=PLAIN_STEPS + 4 + count % 7, ignore_end=True)
        memory.append(torch.cuda.memory_reserved())
    assert len(opened.replays) > 120 and max(memory[60:]) < 2**27 + max(memory[:60])
    options = {"tokens": 40, "seed": 0, "ignore_end": True}
    in_turn = zip(*(lm.stream(prompt, **options) for prompt in "ab"), strict=False)
    for prompt, pieces in zip("ab", zip(*in_turn, strict=True), strict=True):
        assert len(pieces) > PLAIN_STEPS
        assert lm.generate(prompt, **options).startswith("".join(pieces))
    assert gc.isenabled()


def test_a_block_that_reads_a_tensor_runs_at_every_step(opened, monkeypatch):
    forward, seen = Block.forward, []

    def reading(block, x, *rest):
        seen.append(x.sum().item())
        return forward(block, x, *rest)

    monkeypatch.setattr(Block, "forward", reading)
    assert len(opened(layers=1).extend([1], tokens=30, ignore_end=True)) == len(seen) == 30
    assert not opened.replays


@pytest.mark.cuda
def test_a_hook_is_called_at_every_step_of_decoding_on_a_card():
    lm, calls = random_lm({"device": "cuda"}), []
    lm.model.blocks[0].register_forward_hook(lambda *_: calls.append(1))
    assert len(lm.extend([1], tokens=30, ignore_end=True)) == len(calls)
