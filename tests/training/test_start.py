"""A new run, a fine-tune and a resume, as a researcher would try them."""

import shutil
import unicodedata

import pytest
from lightning import Callback

import heed
from checkpoints.run import Run
from heed import HeedError
from model.gpt import FeedForward
from tests.support import TINY, flags, logged, same_weights

pytestmark = pytest.mark.slow
PLANNED = TINY | {"bpe_dropout": None, "model.dropout": None, "copying": None}


@pytest.fixture
def copy(run, tmp_path):
    return shutil.copytree(run, tmp_path / "copy")


def edit_the_network(monkeypatch):
    monkeypatch.setattr(FeedForward, "forward", lambda m, x: m.down(m.gate(x).relu() * m.up(x)))


def decays(folder):
    return [group["weight_decay"] for group in Run(folder).load_state().optimizer["param_groups"]]


@pytest.mark.parametrize("own", [{}, {"weight_decay": 0.01, "bpe_dropout": 0.05}])
def test_a_longer_budget_is_regularised_as_a_fresh_run_would_be(own, book, tmp_path, capsys):
    settings = PLANNED | {"max_bytes": 4000, "vocab": 300, "batch": 4} | own
    heed.train(book, out=tmp_path / "fresh", **settings | {"steps": 400})
    heed.train(book, out=tmp_path / "longer", **settings | {"steps": 10})
    before = decays(tmp_path / "longer")
    capsys.readouterr()
    heed.train(out=tmp_path / "longer", resume=True, steps=400)
    said = capsys.readouterr().err
    fresh, longer = (Run(tmp_path / name).settings() for name in ("fresh", "longer"))
    assert longer == fresh and longer.model.dropout and longer.bpe_dropout
    assert decays(tmp_path / "longer") == pytest.approx(decays(tmp_path / "fresh"))
    assert own or before != decays(tmp_path / "longer")
    assert all(getattr(longer, name) == value for name, value in own.items())
    assert "planned again" in said and ("bpe_dropout" in said) != bool(own)


def test_a_longer_budget_keeps_its_decay_over_a_crash_before_its_first_save(book, tmp_path):
    class Crash(Callback):
        def on_train_batch_start(self, *_):
            raise ZeroDivisionError

    whole, crashed = tmp_path / "whole", tmp_path / "crashed"
    heed.train(book, out=whole, **TINY)
    shutil.copytree(whole, crashed)
    heed.train(out=whole, resume=True, steps=40)
    with pytest.raises(ZeroDivisionError):
        heed.train(out=crashed, resume=True, steps=40, callbacks=Crash())
    heed.train(out=crashed, resume=True)
    assert decays(crashed) == decays(whole) and same_weights(whole, crashed)


def test_a_network_whose_state_a_callback_sets_can_be_resumed(book, tmp_path):
    class Annealed(heed.GPT):
        gain = 1.0

        def forward(self, *arguments, **options):
            return self.gain * super().forward(*arguments, **options)

    class Anneal(Callback):
        def on_train_batch_start(self, trainer, module, *_):
            module.model.gain = 1 + trainer.global_step / 10

    parts = {"out": tmp_path, "network": Annealed, "callbacks": Anneal()}
    heed.train(book, **parts, **TINY)
    heed.train(resume=True, steps=14, **parts)
    assert max(logged(tmp_path, "loss")) == 14


def test_config_run_with_another_width_is_the_first_command_with_that_width(book, tmp_path):
    settings, wider = TINY | {"steps": 1}, {"model.width": 128}
    heed.train(book, out=tmp_path / "a", **settings)
    again = heed.train(config=tmp_path / "a", out=tmp_path / "b", **wider)
    fresh = heed.train(book, out=tmp_path / "c", **settings | wider)
    assert again.run.settings() == fresh.run.settings()


def test_an_edited_network_is_not_resumed_but_can_be_fine_tuned(copy, run, book, monkeypatch):
    edit_the_network(monkeypatch)
    with pytest.raises(HeedError, match="code has changed.*init"):
        heed.train(out=copy, resume=True, steps=130)
    for name in "config.yaml", "state.pt":
        assert (copy / name).read_bytes() == (run / name).read_bytes()
    assert heed.train(book, init=copy, out=copy.with_name("tuned"), steps=2).step is not None


def test_compare_tells_an_edited_network_from_another_seed(book, tmp_path, monkeypatch):
    for seed in range(3):
        if seed == 2:
            edit_the_network(monkeypatch)
        heed.train(book, out=tmp_path / str(seed), seed=seed, **TINY | {"steps": 2})
    rows = heed.compare(sorted(tmp_path.iterdir()))
    found = sorted((row["seeds"], row["settings"]) for row in rows)
    assert found == [([0, 1], {"code": 1}), ([2], {"code": 2})]


def test_compare_tells_a_replaced_text_or_base_from_another_seed(book, tmp_path):
    text, val, base = tmp_path / "text.txt", tmp_path / "val.txt", tmp_path / "base"
    val.write_bytes(book.read_bytes()[-2000:])
    for seed in range(2):
        text.write_bytes(book.read_bytes()[20_000 * seed :][:20_000])
        heed.train(text, val=val, out=tmp_path / f"new{seed}", seed=seed, **TINY | {"steps": 2})
    for seed in range(2):
        shutil.copytree(tmp_path / f"new{seed}", base, dirs_exist_ok=True)
        heed.train(text, val=val, init=base, out=tmp_path / f"tuned{seed}", seed=seed, steps=2)
    for runs, column in ("new*", "text"), ("tuned*", "base model"):
        rows = heed.compare(sorted(tmp_path.glob(runs)))
        assert [row["held_out"] for row in rows] == [1, 1] and column in rows[0]["settings"]


def test_a_run_and_its_fine_tune_are_ranked_together_on_text_that_is_not_nfc(book, tmp_path):
    val = tmp_path / "val.txt"
    val.write_text(unicodedata.normalize("NFD", "Un café très réputé, près de la forêt."), "utf-8")
    heed.train(book, val=val, out=tmp_path / "a", **TINY | {"steps": 2})
    heed.train(book, val=val, out=tmp_path / "b", init=tmp_path / "a", steps=2)
    assert [row["held_out"] for row in heed.compare(tmp_path / "a", tmp_path / "b")] == [1, 1]


def test_config_run_keeps_what_was_chosen_also_for_other_sources(book, tmp_path):
    settings = TINY | {"steps": 2, "val_tokens": 100, "lines": True, "eval_every": 1}
    first = heed.train(book, out=tmp_path / "a", **settings).run.settings()
    assert heed.train(config=tmp_path / "a", out=tmp_path / "b").run.settings() == first
    assert same_weights(tmp_path / "a", tmp_path / "b")
    (tmp_path / "other.txt").write_bytes(book.read_bytes()[:30_000])
    other = heed.train(tmp_path / "other.txt", config=tmp_path / "b", out=tmp_path / "c")
    assert other.run.settings().lines and other.run.settings().val_tokens == 100


@pytest.mark.parametrize("flag", ["--no-aids", "--no-copying"])
def test_the_demos_drill_can_be_turned_off(flag, book, tmp_path, cli):
    """The weights are those of a run that never had a drill."""
    small = flags(TINY | {"weight_decay": 0.3, "lr": 0.03})
    small.remove("--no-copying")
    said = cli("train", book, "--config", "demo", flag, "--out", tmp_path / "a", *small).err
    cli("train", book, flag, "--out", tmp_path / "b", *small)
    assert "drill" not in said and same_weights(tmp_path / "a", tmp_path / "b")


def test_a_mistyped_run_is_not_resumed_as_the_demo(tmp_path, cli):
    with pytest.raises(HeedError, match="no run to resume"):
        cli("train", "--resume", "--out", tmp_path / "typo", "--steps", 5000)
    assert not list(tmp_path.iterdir())


def test_files_that_the_shell_lists_after_val_are_held_out(book, tmp_path, cli):
    held = [tmp_path / f"{name}.txt" for name in "abc"]
    for path in held:
        path.write_text(f"This is the file called {path.stem}.", "utf-8")
    cli("train", book, "--val", *held, "--out", tmp_path / "run", *flags(TINY | {"steps": 1}))
    settings = Run(tmp_path / "run").settings()
    assert (settings.sources, settings.val) == ((str(book),), tuple(map(str, held)))
    with pytest.raises(HeedError, match="sources before it"):
        cli("train", "--val", *held, book, "--out", tmp_path / "other")


def test_a_resume_says_when_the_files_have_changed_and_keeps_its_text(book, tmp_path, cli):
    (texts := tmp_path / "texts").mkdir()
    shutil.copy(book, texts)
    command = ["train", texts, "--resume", "--out", tmp_path / "run", *flags(TINY)]
    cli(*command)
    assert "old text" not in cli(*command, "--steps", 13).err
    tokens = Run(tmp_path / "run").record.tokens
    (texts / "more.txt").write_text("Some more text.", "utf-8")
    assert cli(*command, "--steps", 14).err.count("going on with the old text") == 1
    assert "old text" in cli("train", "--resume", "--out", tmp_path / "run", "--steps", 15).err
    assert Run(tmp_path / "run").record.tokens == tokens


def test_a_resume_without_its_tokens_makes_them_again(book, tmp_path):
    heed.train(book, out=tmp_path / "run", data_dir=tmp_path / "data", **TINY)
    shutil.rmtree(tmp_path / "data")
    record = heed.train(out=tmp_path / "run", resume=True, steps=14).run.record
    assert record.unseen and max(logged(tmp_path / "run", "val_loss")) == 14


def test_a_fine_tune_resumed_on_another_machine_still_scores_held_out_text(
    run, book, tmp_path, cli
):
    cli("train", book, "--init", run, "--out", tmp_path / "run", "--steps", 2)
    said = cli("train", "--resume", "--out", tmp_path / "run", "--data-dir", tmp_path / "empty")
    assert "training text" not in said.err and "on held-out text" in said.out


def test_a_fine_tune_that_never_beats_its_start_says_so(run, book, tmp_path, cli):
    said = cli("train", book, "--init", run, "--out", tmp_path, "--steps", 2, "--lr", 0.3)
    assert "`best` is the base model" in said.err.splitlines()[-1] and "at step 0" in said.out


def test_a_run_stopped_before_its_plan_resumes_with_its_config(run, tmp_path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("training.start.prepare", interrupt)
        heed.train(config=run, out=tmp_path, steps=3)
    record = heed.train(out=tmp_path, resume=True).run.record
    assert record.vocabulary == Run(run).record.vocabulary and record.settings.steps == 3
