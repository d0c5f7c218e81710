import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest

import heed
from common.options import fields, flag
from configs import Loading, Sampling, Settings
from heed import HeedError
from tests.kernel import complaints, printed, started
from tests.support import TINY, flags


@pytest.mark.parametrize(
    ("written", "shown"),
    [
        ("add --resume, or choose another --out", "add resume=True, or choose another out="),
        ("--verify cannot go with --no-cache", "verify=True cannot go with cache=False"),
        ("lower --model.context", 'lower model={"context": ...}'),
        ("--model.heads 4; change it", 'model={"heads": 4}; change it'),
        ("needs --model.attention window", 'needs model={"attention": "window"}'),
        ("--vocab applies only to --tokenizer bpe", 'vocab= applies only to tokenizer="bpe"'),
        ("give --devices 2 or --micro-batch 8", "give devices=2 or micro_batch=8"),
        ("see --help", "see `heed COMMAND --help`"),
        ("it's in 'a --out b'; use --column", "it's in 'a --out b'; use column="),
    ],
)
def test_a_python_caller_is_given_keywords(written, shown):
    error = HeedError(written)
    assert str(error) == str(pickle.loads(pickle.dumps(error))) == shown


@pytest.mark.parametrize(
    "message",
    [
        "cannot read runs/a--out, --out.txt, /my --out/book.txt or my --old notes.txt",
        """expected text and found ['use --resume here', "it's --steps 5"]""",
        "go on with: heed train --resume --out runs/book",
        "go on with: python train.py --resume --out runs/book",
    ],
)
def test_paths_quoted_text_and_commands_stay_as_they_are(message):
    assert str(HeedError(message)) == message


def test_every_setting_has_its_keyword():
    for name in fields(Settings) | fields(Loading) | fields(Sampling):
        if name != "sources":  # which has no flag
            message = str(HeedError(f"change {flag(name)}"))
            assert "--" not in message and name.removeprefix("model.") in message


def test_one_mistake_names_flags_in_the_shell_and_keywords_in_python(book, run, cli):
    with pytest.raises(HeedError, match="--resume.*--out"):
        cli("train", book, "--out", run, *flags(TINY))
    with pytest.raises(HeedError, match="resume=True.*out="):
        heed.train(book, out=run, **TINY)


STOP_DURING_IMPORT = """
import signal, sys
import heed

class StopButton:
    def find_spec(self, name, *_):
        if name == {module!r}:
            sys.meta_path.remove(self)
            signal.raise_signal(signal.SIGINT)

sys.meta_path.insert(0, StopButton())
"""


@pytest.mark.slow
def test_a_notebook_outlives_stopped_imports_and_shows_training_with_nothing_in_red(book, tmp_path):
    endless = TINY | {"steps": 10**6}
    training = f"heed.train({str(book)!r}, **{endless!r})"
    with started(tmp_path) as kernel:
        for module, call in ("torch.nn", "heed.GPT"), ("lightning.pytorch.trainer", training):
            outputs = kernel.run(STOP_DURING_IMPORT.format(module=module) + call)
            assert complaints(outputs) == ["KeyboardInterrupt"]
        outputs = kernel.run(training, stop_at="training: step")  # which only the bar says
    assert complaints(outputs) == ["KeyboardInterrupt"]
    assert "plan:" in printed(outputs) and "heed train --resume --out" in printed(outputs)
    assert not any(output.get("data") for output in outputs)  # the bar is gone


def test_a_thread_can_load_a_model(run):
    with ThreadPoolExecutor() as pool:
        assert pool.submit(heed.load, run).result().generate("The", tokens=3, ignore_end=True)
