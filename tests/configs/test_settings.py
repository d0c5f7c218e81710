import dataclasses

import numpy as np
import pytest

import heed
from configs import ModelConfig
from configs.commands import Command, sample_flags, train_flags
from heed import HeedError
from training.start import read_config, wanted_by


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--step 5", "unknown flag --step; did you mean --steps"),
        ("--layers 5", "did you mean --model.layers"),
        ("--steps 0", "--steps should be greater than or equal to 1"),
        ("--steps many", "--steps"),
        ("--lr nan", "--lr should be"),
        ("--steps 5 --minutes 1", "not both"),
        ("--model.attention flash", "one of full, window"),
        (
            "--model.attention window --model.stride 4",
            "--model.stride needs --model.attention sparse",
        ),
        ("--model.window 4", "needs --model.attention window"),
        ("--model.width 30 --model.heads 4", "not a multiple"),
        ("--model.heads 4 --model.kv_heads 3", "must divide"),
        ("--model.key_dim 5", "even"),
        ("--model.width 65536 --model.layers 1000", "GB .* lower --model.width"),
        ("--model.context 16000000 --model.layers 99", "lower --model.context"),
        ("--batch 5 --devices 2 --device cpu", "multiple of the 2 devices"),
        ("--nodes 2", "torchrun or srun"),
        ("--device tpu", "not available"),
        ("--tokenizer gpt9", "one of bpe, bytes"),
        ("--tokenizer bytes --vocab 500", "only to --tokenizer bpe"),
        ("--config absent", "presets are demo"),
    ],
)
def test_a_mistake_is_reported_before_any_text_is_read(arguments, message, cli, tmp_path):
    with pytest.raises(HeedError, match=message):
        cli("train", tmp_path / "absent.txt", "--out", tmp_path / "run", *arguments.split())
    assert not list(tmp_path.iterdir())


def test_an_empty_path_is_not_the_working_folder(cli, tmp_path):
    with pytest.raises(HeedError, match="a path is empty"):
        cli("train", "", "--out", tmp_path / "run")


def test_val_may_be_repeated_beside_a_config_in_either_spelling():
    command = train_flags(["--config", "demo", "--val=a", "--val=b", "--val", "c"])["command"]
    assert command.flags["val"] == ("a", "b", "c")


def test_flags_override_a_file(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_bytes(
        "\ufefflr: 6e-4\r\nsteps: 5\r\nmodel: {layers: 3, attention: window, window: 8}".encode()
    )
    command = Command({"minutes": 1.0, "model.attention": "linear"}, config=file)
    assert wanted_by(command).chosen == {
        "lr": 6e-4,
        "minutes": 1.0,
        "model.layers": 3,
        "model.attention": "linear",
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"model: {layer: 3}", "did you mean model.layers"),
        (b"steps: 1.5", "integer"),
        (b"a: 1\nb: ]", "line 2"),
        (b"- 1", "name: value"),
    ],
)
def test_a_mistake_in_a_file_is_named(content, message, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(content)
    with pytest.raises(HeedError, match=f"mine.yaml.*{message}"):
        read_config(str(tmp_path / "mine.yaml"))


@pytest.mark.slow
def test_python_takes_a_model_config_numpy_integers_and_lists_of_paths(book, tmp_path):
    shape = ModelConfig(layers=1, width=16, heads=2, context=16, attention="sparse")
    lm = heed.train([book], out=tmp_path, model=shape, steps=np.int64(2), lr=np.float32(0.5))
    assert lm.model.config == dataclasses.replace(shape, vocab=lm.tokenizer.size)
    assert (lm.run.settings().steps, lm.run.settings().lr) == (2, 0.5)


def test_a_stop_string_is_read_as_people_type_it_in_a_shell():
    options = sample_flags(["run", "--stop", r"\n", "--stop", r"a\\n\q", "--top-k", "0"])["options"]
    assert options.stop == ("\n", r"a\n\q") and options.top_k == 0
