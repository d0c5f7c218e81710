import dataclasses

import numpy as np
import pytest

import heed
from common.machine import Hardware
from common.options import flatten
from configs.commands import sample_flags
from configs.plan import LARGE_GPU, Tokens, parameters, plan, vocabulary
from configs.resolve import read_request
from configs.settings import ModelConfig
from configs.stored import PRESETS, read_config
from heed import HeedError
from tests.support import random_config


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--step 5", "unknown flag --step; did you mean --steps"),
        ("--layers 5", "did you mean --model.layers"),
        ("--steps 0", "--steps must be at least 1"),
        ("--steps many", "--steps"),
        ("--lr nan", "--lr must be"),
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


def test_flags_override_a_file(tmp_path):
    file = tmp_path / "mine.yaml"
    file.write_bytes(
        "\ufefflr: 6e-4\r\nsteps: 5\r\nmodel: {layers: 3, attention: window, window: 8}".encode()
    )
    request = read_request({"minutes": 1.0, "model.attention": "linear"}, str(file), None, False)
    assert request.choices == {
        "lr": 6e-4,
        "minutes": 1.0,
        "model.layers": 3,
        "model.attention": "linear",
    }


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"model: {layer: 3}", "did you mean model.layers"),
        (b"steps: 1.5", "whole"),
        (b"a: 1\nb: ]", "line 2"),
        (b"- 1", "name: value"),
    ],
)
def test_a_mistake_in_a_file_is_named(content, message, tmp_path):
    (tmp_path / "mine.yaml").write_bytes(content)
    with pytest.raises(HeedError, match=f"mine.yaml.*{message}"):
        read_config(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize("seed", range(8))
def test_the_plan_counts_parameters_as_the_model_does(seed):
    config = random_config(seed)
    assert parameters(config) == sum(weight.numel() for weight in heed.GPT(config).parameters())


@pytest.mark.parametrize("hardware", [Hardware(), Hardware(cores=16, bf16=True), LARGE_GPU])
def test_more_text_or_time_never_plans_a_smaller_model(hardware):
    sizes, budgets = (5e4, 1e6, 4e7, 1e10), (0.15, 1.0, 10.0, 600.0)
    plans = [
        [plan({"minutes": m}, hardware, Tokens(int(s), 256, int(s / 3), 5000)) for m in budgets]
        for s in sizes
    ]
    counts = [[parameters(settings.model) for settings in row] for row in plans]
    assert all(list(line) == sorted(line) for line in [*counts, *zip(*counts, strict=True)])
    assert counts[0][0] < counts[-1][-1]
    for model in (settings.model for row in plans for settings in row):
        assert model.layers >= 2 and model.heads >= 2 and model.context >= 128


@pytest.mark.parametrize(
    "choice", [{"heads": 6}, {"heads": 3}, {"kv_heads": 3}, {"width": 100}, {"width": 384}]
)
def test_the_plan_fits_itself_around_one_choice(choice):
    model = plan(
        {f"model.{name}": value for name, value in choice.items()}, Hardware(), Tokens()
    ).model
    assert all(getattr(model, name) == value for name, value in choice.items())


def test_a_large_alphabet_gets_a_larger_vocabulary():
    assert vocabulary({}, Hardware(), 10**6, 2500) > vocabulary({}, Hardware(), 10**6, 60)


def test_precision_follows_the_hardware():
    machines = [
        Hardware(),
        Hardware(bf16=True),
        LARGE_GPU,
        Hardware("cuda", cores=40),
        Hardware("mps"),
    ]
    assert [plan({}, machine, Tokens()).precision for machine in machines] == [
        "fp32",
        "bf16",
        "bf16",
        "fp16",
        "fp32",
    ]


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_every_preset_has_a_plan_at_full_size(preset):
    settings = plan(
        read_config(preset) | {"model.vocab": 50257}, LARGE_GPU, Tokens(10**10, 50257, 10**9, 10**5)
    )
    wanted = read_config(preset)
    assert all(flatten(vars(settings))[name] == value for name, value in wanted.items())
    logits = 4 * settings.micro_batch * settings.model.context * 50257
    assert logits + 16 * parameters(settings.model) < LARGE_GPU.memory
    if preset == "fineweb-124m":
        assert parameters(settings.model) == pytest.approx(124e6, rel=0.01) and settings.compile
        assert settings.micro_batch < settings.batch


def test_nanogpts_shape_has_nanogpts_size():
    assert parameters(ModelConfig(6, 384, 6, vocab=257)) == pytest.approx(10.7e6, rel=0.05)


def test_python_takes_a_model_config_numpy_integers_and_lists_of_paths(book, tmp_path):
    shape = ModelConfig(layers=1, width=16, heads=2, context=16, attention="sparse")
    lm = heed.train([book], out=tmp_path, model=shape, steps=np.int64(2), lr=np.float32(0.5))
    assert lm.model.config == dataclasses.replace(shape, vocab=lm.tokenizer.size)
    assert (lm.run.settings().steps, lm.run.settings().lr) == (2, 0.5)


def test_a_stop_string_is_read_as_people_type_it_in_a_shell():
    options = sample_flags(["run", "--stop", r"\n", "--stop", r"a\\n\q", "--top-k", "0"])["options"]
    assert options.stop == ("\n", r"a\n\q") and options.top_k == 0


def test_a_devices_share_of_the_batch_splits_evenly():
    settings = plan({"devices": 3}, LARGE_GPU, Tokens(10**9, 8192, 10**8, 10**5))
    assert (settings.batch // 3).bit_count() == 1


def test_compiling_goes_by_the_seconds_of_a_run():
    text = Tokens(10**11, 8192, 10**10, 10**5)
    plans = [plan({"devices": 8, "minutes": minutes}, LARGE_GPU, text) for minutes in (0.5, 20)]
    assert [settings.compile for settings in plans] == [False, True]


@pytest.mark.parametrize(
    ("choices", "text", "aided"),
    [
        ({}, Tokens(10**6), False),
        ({"aids": True}, Tokens(10**6), True),
        ({"echo": 0.3}, Tokens(10**6), True),
        ({"steps": 100}, Tokens(10**6), True),
        ({}, Tokens(10**6, repetition=0.2), True),
        ({}, Tokens(10**8), True),
        ({}, Tokens(50_000), True),
    ],
)
def test_prose_that_is_read_many_times_gets_no_aids(choices, text, aided):
    assert plan(choices, Hardware(bf16=True), text).aids == aided
