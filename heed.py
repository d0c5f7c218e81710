"""Heed: train a GPT on your own text, sample from it, and see what its attention does."""

import json
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from signal import SIGINT, raise_signal, signal
from typing import TYPE_CHECKING, Any

from common import no_collection
from common.messages import HeedError, run_command, shell_command
from common.options import Choices, Pathlike, as_list, checked
from compare import compare
from configs import Loading, Settings, commands
from configs.commands import Command
from model.config import ModelConfig
from model.visibility import VARIANTS, Variant

if TYPE_CHECKING:  # torch takes seconds to import, so whatever needs it is imported when used
    from language_model import LanguageModel
    from model.attention import Attention
    from model.formula import attention
    from model.gpt import GPT

__all__ = ["GPT", "VARIANTS", "Attention", "HeedError", "LanguageModel", "ModelConfig", "Variant"]
__all__ += ["attention", "check", "compare", "load", "train"]
__version__ = "0.4.0"

COMMANDS = {
    "train": "text in, run folder out",
    "sample": "continue a prompt",
    "inspect": "tables and pictures of the attention",
    "eval": "bits per byte on any text",
    "compare": "several runs in one table",
    "export": "write a run for Hugging Face or llama.cpp",
}


@contextmanager
def importing() -> Iterator[None]:
    """Hold Ctrl-C back: an import of torch that is cut short fails until Python is restarted."""
    with ExitStack() as held, ExitStack() as restore:
        restore.enter_context(no_collection())  # it makes many objects, and no garbage
        with suppress(ValueError):  # only the main thread gets signals
            handler = signal(SIGINT, lambda *_: held.callback(raise_signal, SIGINT))
            restore.callback(signal, SIGINT, handler)
        yield


@importing()
def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'heed' has no attribute {name!r}")
    from language_model import LanguageModel  # noqa: F401
    from model.attention import Attention  # noqa: F401
    from model.formula import attention  # noqa: F401
    from model.gpt import GPT  # noqa: F401

    return locals()[name]


def train(
    *sources: Any,
    out: Pathlike | None = None,
    config: Pathlike | None = None,
    resume: bool = False,
    network: "type[GPT] | None" = None,
    optimizer: Any = None,
    callbacks: Any = None,
    logger: Any = None,
    **settings: Any,
) -> "LanguageModel":
    """Train, and return what `load` would. Settings are the flags, as in `model={"layers": 4}`.

    `network` is a subclass of GPT, `optimizer` makes one from the model, and `callbacks` and
    `logger` are Lightning's.
    """
    flags = checked(Settings, {"sources": as_list(sources) or None} | settings)
    command = Command(
        flags,
        commands.folder(out) if out else None,
        config,
        resume,
        network=network,
        optimizer=optimizer,
        callbacks=as_list(callbacks),
        loggers=as_list(logger or None),
    )
    with importing():
        from train import train

    return load(train(command), network=network, device=settings.get("device"))


def load(
    run: Pathlike, step: int | str = "best", network: "type[GPT] | None" = None, **options: Any
) -> "LanguageModel":
    """Open a run, a Hugging Face folder or hf:NAME.

    The options are device, precision, int8, compile and context.
    """
    options |= {"step": str(step), "device": str(options.get("device") or "auto")}
    loading = Loading(**checked(Loading, options))
    with importing():
        from checkpoints.load import open_model
        from language_model import LanguageModel

    checkpoint = open_model(str(run), loading.step, network, loading.context)
    return LanguageModel(checkpoint, loading)


def check(network: "type[GPT] | None" = None, **shape: Any) -> float:
    """Test the model's code on random weights; `shape` takes the --model.* settings.

    Raises HeedError at the first position where the future leaks, or where the fast attention,
    the formula and the cache disagree. Otherwise returns the largest difference.
    """
    shape = checked(ModelConfig, shape)
    with importing():
        from checkpoints.load import network_class
        from sampling.verify import check_model, randomise

    # Long enough for the cache to evict, and for the blocked kernel to take several blocks.
    reach = sum(shape.get(name, 0) for name in ("window", "global_tokens", "stride"))
    shape.setdefault("context", 2 * reach + 160)
    return check_model(randomise(network_class(network)(ModelConfig(**shape))))


def evaluate(
    run: str, sources: list[str], as_json: bool, reading: Choices, loading: Choices
) -> None:
    score = load(run, **loading).evaluate(*sources, **reading)
    sentence = (
        f"{score.bits_per_byte:.4f} bits per byte; loss {score.loss:.4f} nats per token; "
        f"{score.tokens:,} tokens, {score.bytes:,} bytes"
    )
    print(json.dumps(vars(score)) if as_json else sentence)


@shell_command()
def dispatch(argv: list[str]) -> None:
    """Read the flags, and only then import the command."""
    name, *rest = argv or ["--help"]
    if name == "--version":
        return print(__version__)
    if name in ("-h", "--help"):
        listed = "".join(f"\n  {name:8} {purpose}" for name, purpose in COMMANDS.items())
        return print(f"{__doc__}\n\nusage: heed COMMAND [--help]\n{listed}")
    if name not in COMMANDS:
        raise HeedError(f"unknown command {name!r}; the commands are {', '.join(COMMANDS)}")
    arguments = getattr(commands, f"{name}_flags")(rest)  # such as train_flags
    command: Any = evaluate
    if name == "train" and arguments["command"].prepare_only:  # which need not wait for Lightning
        from training.start import prepare_only as command
    elif name == "train":
        from train import main as command
    elif name == "sample":
        from sample import main as command
    elif name == "inspect":
        from inspect_attention import main as command
    elif name == "compare":
        from compare import main as command
    elif name == "export":
        from export import main as command
    command(**arguments)


def main() -> None:
    run_command(lambda: dispatch(sys.argv[1:]))


if __name__ == "__main__":
    main()
