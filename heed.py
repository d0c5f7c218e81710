"""Heed: train a GPT on your own text, sample from it, and see what its attention does."""

import sys
from typing import TYPE_CHECKING, Any

from configs.command import run_command
from configs.messages import HeedError
from configs.options import checked
from configs.settings import ModelConfig
from inspect_attention import main as inspect_main
from model.commands import evaluate, export
from sample import main as sample_main
from train import main as train_main
from train import train

if TYPE_CHECKING:
    from model.attention import Attention
    from model.formula import attention
    from model.gpt import GPT
    from model.loaded import LanguageModel, load

__all__ = ["GPT", "Attention", "HeedError", "LanguageModel", "ModelConfig"]
__all__ += ["attention", "check", "load", "train"]
__version__ = "0.1.0"

COMMANDS = {
    "train": (train_main, "text in, run folder out"),
    "sample": (sample_main, "continue a prompt"),
    "inspect": (inspect_main, "tables and pictures of the attention"),
    "eval": (evaluate, "bits per byte on any text"),
    "export": (export, "write a run as a Hugging Face model"),
}


def __getattr__(name: str) -> Any:
    """These need torch, which `heed --help` should not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'heed' has no attribute {name!r}")
    from model.attention import Attention
    from model.formula import attention
    from model.gpt import GPT
    from model.loaded import LanguageModel, load

    return {item.__name__: item for item in (Attention, attention, GPT, LanguageModel, load)}[name]


def check(**shape: Any) -> float:
    """Test the model's code on random weights; `shape` takes the --model.* settings.

    Raises HeedError at the first position where the future leaks or the cache differs from
    recomputation. Otherwise returns the largest difference.
    """
    from model.gpt import GPT
    from model.sampling.verify import check_model, randomise

    given = checked(ModelConfig, shape)
    reach = given.get("window", 0) + given.get("global_tokens", 0) + given.get("stride", 0)
    # Long enough for the cache to evict, and for the blocked kernels to take several blocks.
    config = ModelConfig(**{"context": 2 * reach + 128} | given)
    return check_model(randomise(GPT(config)))


def dispatch(argv: list[str]) -> None:
    if argv and argv[0] in COMMANDS:
        COMMANDS[argv[0]][0](argv[1:])
    elif argv == ["--version"]:
        print(__version__)
    elif argv in ([], ["-h"], ["--help"]):
        print(f"{__doc__}\n\nusage: heed COMMAND [--help]\n")
        print("\n".join(f"  {name:8} {purpose}" for name, (_, purpose) in COMMANDS.items()))
    else:
        raise HeedError(f"unknown command {argv[0]!r}; the commands are {', '.join(COMMANDS)}")


def main() -> None:
    run_command(dispatch, sys.argv[1:])


if __name__ == "__main__":
    main()
