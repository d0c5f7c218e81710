import pytest

from checkpoints.load import skeleton
from common.devices import H100, Hardware
from common.options import flatten
from configs import PRESETS
from configs.plan import Text, plan, replays, run_seconds, vocabulary
from training.start import read_config

CPU = Hardware(bf16=True)
BOOK = Text(10**6, 2048, 300_000, 15_000)
CODE = Text(4 * 10**6, 8192, 10**6, 30_000, repetition=0.2)
LARGE = Text(10**9, 8192, 250_000_000, 10**5)
CADENCE = {"eval_every", "micro_batch"}
REGULARISATION = {"weight_decay", "bpe_dropout", "model.dropout"}


def seconds(settings, hardware):
    return run_seconds(settings, settings.batch * settings.model.context, hardware)


def differences(one, other, text):
    first, second = (flatten(vars(plan(choices, CPU, text, {}))) for choices in (one, other))
    return {name for name in first if first[name] != second[name]} - CADENCE


@pytest.mark.parametrize("text", [BOOK, CODE, LARGE, Text(150_000, 1024, 50_000, 5000)])
@pytest.mark.parametrize(
    ("flag", "follow"),
    [
        ({"model.context": 64}, {"batch"}),
        ({"steps": 480}, REGULARISATION),
        ({"steps": 1_000_000}, REGULARISATION),
        ({"batch": 3}, REGULARISATION),
        ({"lr": 0.01}, set()),
        ({"model.layers": 7}, set()),
        ({"model.kv_heads": 1}, set()),
        ({"model.positions": "sinusoidal"}, set()),
        ({"model.attention": "linear"}, set()),
        ({"precision": "fp32"}, set()),
        ({"model.width": 384}, {"lr", "weight_decay", "model.feed_forward"}),
    ],
)
def test_one_flag_changes_one_thing_and_what_must_follow(flag, follow, text):
    heads = {"model.heads", "model.kv_heads", "model.key_dim", "model.value_dim"}
    allowed = {*flag, *follow} | (heads if "model.width" in flag else set())
    assert {*flag} <= differences({}, flag, text) <= allowed
    assert vocabulary(flag, CPU, text.bytes, 80) == vocabulary({}, CPU, text.bytes, 80)


@pytest.mark.parametrize("hardware", [Hardware(flops=8e10), CPU, H100])
def test_more_text_or_time_never_plans_a_smaller_model(hardware):
    texts = [Text(size, 256, size // 3, 5000) for size in (50_000, 10**6, 4 * 10**7, 10**10)]
    widths = [
        [
            plan({"minutes": minutes}, hardware, text, {}).model.width
            for minutes in (0.15, 1, 10, 600)
        ]
        for text in texts
    ]
    assert all(list(line) == sorted(line) for line in [*widths, *zip(*widths, strict=True)])
    assert widths[0][0] < widths[-1][-1]


def test_regularisation_grows_with_the_epochs():
    few, some, many = (plan({"steps": steps}, CPU, BOOK, {}) for steps in (300, 3000, 12_000))
    assert 0 == few.bpe_dropout < some.bpe_dropout < many.bpe_dropout
    assert 0 == few.model.dropout < many.model.dropout and few.weight_decay < some.weight_decay


@pytest.mark.parametrize(
    "choice", [{"heads": 4}, {"kv_heads": 2}, {"width": 100}, {"width": 384, "kv_heads": 3}]
)
def test_the_plan_fits_itself_around_a_choice(choice):
    model = plan(flatten({"model": choice}), CPU, BOOK, {}).model
    assert all(getattr(model, name) == value for name, value in choice.items())


def test_the_vocabulary_covers_the_characters_in_common_use():
    """A character of three bytes takes up to two merges."""
    assert vocabulary({}, CPU, 400_000, 2000) > 257 + 2 * 2000 > vocabulary({}, CPU, 400_000, 60)


def test_text_that_repeats_gets_the_drill_and_tied_embeddings():
    assert differences({}, {"copying": True}, BOOK) == {"copying", "model.tied"}
    assert differences({}, {"aids": False}, CODE) == {"aids", "copying", "model.tied"}


def test_prose_that_repeats_a_little_gets_no_drill_and_a_wide_model_needs_none():
    assert not plan({}, CPU, BOOK._replace(repetition=0.07), {}).copying
    assert plan({}, CPU, CODE._replace(repetition=0.125), {}).copying
    wide = plan({}, H100, CODE, {})
    assert wide.model.tied and wide.model.qk_norm and not wide.copying


def test_a_gpu_reads_a_book_in_large_replayed_steps_and_does_not_overfit():
    """Tiny Shakespeare, whose whole command took 24 s on an H100."""
    text = Text(1_003_854, 1024, 410_000, 48_000)
    settings = plan({}, H100, text, {})
    tokens = settings.batch * settings.model.context
    assert tokens == 16_384 and settings.steps * tokens / text.tokens == pytest.approx(40, abs=1)
    assert replays(settings, tokens, H100) and not settings.compile
    assert seconds(settings, H100) == pytest.approx(24, rel=0.2)
    for flag in {"micro_batch": 32}, {"devices": 2}, {"steps": 50}:
        assert not replays(plan(flag, H100, text, {}), tokens, H100)


def test_a_long_novel_gets_a_larger_model_on_a_gpu_than_in_a_cpus_half_hour():
    novel = Text(3 * 10**6, 2048, 900_000, 50_000)
    assert plan({}, H100, novel, {}).model.width == 384
    assert plan({"minutes": 30}, CPU, novel, {}).model.width == 256


def test_compiling_is_planned_where_it_ends_the_run_sooner():
    for steps in 100, 1000, 3000, 30_000:
        eager, compiled, planned = (
            seconds(plan({"steps": steps} | flag, H100, LARGE, {}), H100)
            for flag in ({"compile": False}, {"compile": True}, {})
        )
        assert planned < 1.05 * min(eager, compiled)
    assert not plan({"steps": 10**6}, H100, BOOK, {}).compile  # a small step is replayed instead


def test_under_the_clock_a_small_model_is_regularised_for_the_epochs_that_it_will_take():
    flags = {"model.layers": 1, "model.width": 32}
    usual, small = (plan({"minutes": 1} | more, CPU, BOOK, {}) for more in ({}, flags))
    assert small.bpe_dropout > usual.bpe_dropout


def test_precision_follows_the_hardware():
    machines = [Hardware(), CPU, H100, H100._replace(bf16=False), Hardware("mps")]
    found = [plan({}, machine, BOOK, {}).precision for machine in machines]
    assert found == ["fp32", "bf16", "bf16", "fp16", "fp32"]


@pytest.mark.parametrize("flops", [65e12, 165e12, 989e12])
@pytest.mark.parametrize("size", [10**6, 10**9, 10**11])
def test_a_gpu_run_with_no_budget_plans_half_an_hour_at_most(flops, size):
    card = H100._replace(flops=flops)
    settings = plan({}, card, Text(size, 8192, size // 4, 10**5), {})
    assert (1500 if size == 10**11 else 0) < seconds(settings, card) < 1900
    assert settings.compile == (size > 10**6) and settings.model.key_dim % 8 == 0


@pytest.mark.parametrize("preset", sorted(path.stem for path in PRESETS.glob("*.yaml")))
def test_every_preset_has_a_plan_at_full_size(preset):
    wanted = read_config(preset)
    settings = plan(wanted, H100, Text(10**10, 50257, 10**10, 10**5), {})
    assert all(flatten(vars(settings))[name] == value for name, value in wanted.items())
    if preset == "fineweb-124m":
        model = skeleton(settings.model)
        assert sum(x.numel() for x in model.parameters()) == pytest.approx(124e6, rel=0.01)
        assert settings.compile and 8 <= settings.micro_batch < settings.batch
