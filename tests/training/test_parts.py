"""What a researcher brings: a network, an optimizer, callbacks and a logger."""

import csv
import json
import math
import signal

import pytest
import torch
import torch.nn.functional as F
from lightning import Callback
from lightning.pytorch.callbacks import EarlyStopping, EMAWeightAveraging, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch import nn

import heed
from checkpoints.run import Run
from heed import HeedError
from tests.support import TINY, logged, same_weights, stop_at

pytestmark = pytest.mark.slow


class Capped(heed.GPT):
    """Logits within 0.01 of zero can hardly beat guessing."""

    def forward(self, *arguments, **options):
        return 0.01 * super().forward(*arguments, **options).tanh()


class Extended(heed.GPT):
    def __init__(self, config):
        super().__init__(config)
        self.blocks[0].unused = nn.Linear(config.width, config.width, bias=False)
        self.blocks[1].feed_forward.up.requires_grad_(False)
        self.register_buffer("bias", torch.randn(config.vocab))
        self.register_buffer("scale", torch.tensor(0.5), persistent=False)

    def forward(self, *arguments, **options):
        return super().forward(*arguments, **options) * self.scale + self.bias


def test_an_edit_to_forward_is_trained_validated_scored_ablated_and_sampled(book, tmp_path):
    lm = heed.train(book, out=tmp_path, network=Capped, **TINY | {"steps": 30})
    losses = [logged(tmp_path, key)[30] for key in ("loss", "val_loss")]
    losses += [lm.evaluate(book).loss, lm.ablate("The class is a class")[0]]
    assert losses == pytest.approx([math.log(400)] * 4, abs=0.021)
    assert lm.generate("The", tokens=5, verify=True, ignore_end=True)
    assert heed.check(network=Capped) < 1e-4


def test_buffers_and_frozen_and_unused_parameters_are_kept_and_counted(book, tmp_path, capsys):
    last = heed.train(book, out=tmp_path, network=Extended, **TINY).model
    count = sum(weight.numel() for weight in last.parameters())
    assert json.loads((tmp_path / "summary.json").read_bytes())["parameters"] == count
    said = capsys.readouterr().err
    assert f"{count:,} parameters" in said and "changed" not in said
    first = heed.load(tmp_path, step=0, network=Extended).model.state_dict()
    same = {name for name, x in last.state_dict().items() if torch.equal(x, first[name])}
    assert same == {"bias", "blocks.0.unused.weight", "blocks.1.feed_forward.up.weight"}
    assert torch.equal(last.bias, Run(tmp_path).load_state().model["bias"])

    for refused in (
        lambda: heed.load(tmp_path),
        lambda: heed.train(out=tmp_path, resume=True),
        lambda: heed.train(book, init=tmp_path, out=tmp_path / "tuned"),
    ):
        with pytest.raises(HeedError, match="Extended.* network="):
            refused()
    heed.train(out=tmp_path, resume=True, steps=14, network=Extended)
    assert max(logged(tmp_path, "loss")) == 14


def test_the_schedule_scales_a_users_optimizer_which_resumes(book, tmp_path):
    class Stop(EarlyStopping):
        def on_train_batch_end(self, trainer, *_):
            trainer.should_stop |= trainer.global_step == 17

    def adamw(model):
        return torch.optim.AdamW(model.parameters(), 3e-3)

    settings = TINY | {"steps": 30, "optimizer": adamw}
    heed.train(book, out=tmp_path / "whole", **settings)
    rates = logged(tmp_path / "whole", "lr")
    assert max(rates.values()) == 3e-3 and rates[30] < 3e-4
    heed.train(book, out=tmp_path / "parts", callbacks=[Stop("val_loss")], **settings)
    with pytest.raises(HeedError, match="optimizer="):
        heed.train(out=tmp_path / "parts", resume=True)
    heed.train(out=tmp_path / "parts", resume=True, optimizer=adamw)
    assert 17 in logged(tmp_path / "parts", "val_loss")
    assert same_weights(tmp_path / "whole", tmp_path / "parts")


def test_lightnings_callbacks_and_loggers_work_and_leave_a_whole_run(run, book, tmp_path):
    callbacks = [
        EarlyStopping("val_loss", min_delta=9, patience=1),
        ModelCheckpoint(tmp_path / "theirs"),
    ]
    logger, out = CSVLogger(tmp_path / "logs"), tmp_path / "run"
    settings = TINY | {"steps": 500, "eval_every": 10, "micro_batch": 4}
    heed.train(book, out=out, callbacks=callbacks, logger=logger, **settings)
    assert json.loads((out / "summary.json").read_bytes())["steps"] == 20
    assert {path.name for path in out.iterdir()} == {path.name for path in run.iterdir()}
    assert "step-000020" in Run(out).checkpoints() and list((tmp_path / "theirs").iterdir())
    with open(f"{logger.log_dir}/metrics.csv", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    for key in ("loss", "val_loss"):
        theirs = {int(row["step"]): float(row[key]) for row in rows if row[key]}
        assert theirs == pytest.approx(logged(out, key)) and {10, 20} <= theirs.keys()


class Broken(heed.GPT):
    def forward(self, *arguments, **options):
        assert not self.training, "a bug"
        return super().forward(*arguments, **options)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"network": "Mine"}, "subclass of heed.GPT"),
        ({"network": Broken}, "a bug"),
        ({"optimizer": torch.optim.AdamW}, "lambda model"),
        ({"optimizer": lambda _: torch.optim.SGD(nn.Linear(1, 1).parameters())}, "the weights"),
        ({"optimizer": lambda model: torch.optim.SGD(model.parameters()), "lr": 0.1}, "Muon's"),
        ({"callbacks": [EarlyStopping]}, "instances of Lightning's Callback"),
        ({"logger": True}, "instances of Lightning's Logger"),
    ],
)
def test_a_mistake_is_named_and_leaves_the_folder_free(mistake, message, book, tmp_path):
    with pytest.raises((HeedError, AssertionError), match=message):
        heed.train(book, out=tmp_path / "run", **TINY | mistake)
    assert not list(tmp_path.iterdir())


def test_a_run_of_a_variant_that_is_not_registered_is_not_called_damaged(
    book, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setitem(heed.VARIANTS, "mine", heed.Variant())
        heed.train(book, out=tmp_path, **TINY | {"steps": 1, "model.attention": "mine"})
    with pytest.raises(HeedError, match=r"config.yaml: .*not 'mine'.*heed.VARIANTS"):
        heed.load(tmp_path)


def test_a_callback_gets_torchs_own_functions_and_second_derivatives(book, tmp_path):
    found = []

    def curvature(model):
        x = torch.linspace(-1, 1, 96).view(1, 3, 32).requires_grad_()
        loss = model.blocks[0].feed_forward.up(x).tanh().sum()
        (slope,) = torch.autograd.grad(loss, x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), model.blocks[0].feed_forward.up.weight)[0]

    class Probe(Callback):
        def on_train_end(self, trainer, module):
            found.extend([F.linear, curvature(module.model)])

    heed.train(book, out=tmp_path, callbacks=Probe(), **TINY | {"steps": 2})
    assert found[0] is F.linear
    plain = heed.GPT(Run(tmp_path).settings().model)
    plain.load_state_dict(Run(tmp_path).load_state().model)
    torch.testing.assert_close(found[1], curvature(plain), rtol=1e-3, atol=1e-4)


class Passing(heed.GPT):
    def initialise(self):
        super().initialise()

    def forward(self, *arguments, **options):
        return super().forward(*arguments, **options)


def test_a_subclass_that_changes_nothing_learns_what_the_plain_model_does(book, tmp_path, capsys):
    for network in Passing, None:
        heed.train(
            book, out=tmp_path / str(bool(network)), network=network, **TINY | {"vocab": 2100}
        )
        assert "aids:  bigram start; sampled softmax\n" in capsys.readouterr().err
    assert same_weights(tmp_path / "True", tmp_path / "False")


def test_averaged_weights_are_scored_saved_and_resumed(book, tmp_path, monkeypatch):
    settings = TINY | {"steps": 20, "eval_every": 5, "val": tmp_path / "val.txt"}
    settings["val"].write_text("A cat may look at a class, and call it a function.", "utf-8")
    heed.train(book, out=tmp_path / "plain", **settings)
    lm = heed.train(
        book, out=tmp_path / "whole", callbacks=EMAWeightAveraging(decay=0.8), **settings
    )
    scores = logged(tmp_path / "whole", "bits_per_byte")
    assert lm.evaluate(settings["val"]).bits_per_byte == pytest.approx(min(scores.values()))
    assert scores[20] != logged(tmp_path / "plain", "bits_per_byte")[20]
    assert logged(tmp_path / "whole", "loss") == logged(tmp_path / "plain", "loss")

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        stop_at(patch, 10, signal.SIGINT)
        heed.train(
            book, out=tmp_path / "parts", callbacks=EMAWeightAveraging(decay=0.8), **settings
        )
    heed.train(out=tmp_path / "parts", resume=True, callbacks=EMAWeightAveraging(decay=0.8))
    assert same_weights(tmp_path / "whole", tmp_path / "parts")


class Counter(Callback):
    def __init__(self):
        self.steps = []

    def setup(self, trainer, module, stage):
        self.width = module.model.config.width

    def on_train_batch_end(self, trainer, *_):
        self.steps.append(trainer.global_step)

    def state_dict(self):
        return {"steps": self.steps}

    def load_state_dict(self, state):
        self.steps = state["steps"]


def test_a_callbacks_state_comes_back_unless_it_would_need_pickle(book, tmp_path, capsys):
    class Pickled(Counter):
        def state_dict(self):
            return {"steps": self.steps, "path": tmp_path}

    heed.train(book, out=tmp_path, callbacks=[Counter(), Pickled()], **TINY)
    assert capsys.readouterr().err.count("Pickled will not resume") == 1
    plain, pickled = Counter(), Pickled()
    heed.train(out=tmp_path, resume=True, steps=14, callbacks=[plain, pickled])
    assert plain.steps == list(range(1, 15)) and pickled.steps == [13, 14] and plain.width == 32
    assert torch.load(tmp_path / "state.pt", weights_only=True)["step"] == 14
