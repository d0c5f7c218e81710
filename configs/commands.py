"""Each command's flags, read without torch: help and mistakes are answered at once."""

import argparse
import re
import time
from argparse import SUPPRESS
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partialmethod
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from common.messages import HeedError
from common.options import Choices, Pathlike, checked, fields, flag, suggestion
from configs import Inspecting, Loading, Reading, Sampling, Settings

RUN = "a run folder, a Hugging Face folder or hf:NAME"
SOURCE = "a file, folder, glob or hf:NAME"
SEVERAL: dict = {"nargs": "+", "action": "append", "metavar": "SOURCE"}
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}


@dataclass(frozen=True)
class Command:
    """A command to train, as it came from the shell or from Python."""

    flags: Choices
    out: Path | None = None
    config: Pathlike | None = None
    resume: bool = False
    prepare_only: bool = False
    network: Any = None
    optimizer: Any = None
    callbacks: Sequence = ()
    loggers: Sequence = ()
    began: float = field(default_factory=lambda: time.monotonic())


def refuse_together(flags: Choices, first: str, *others: str) -> None:
    for other in others:
        if flags.get(first) and flags.get(other) not in (None, False):
            shown = other.upper() if other in ("text", "prompt") else f"--{other}"
            raise HeedError(f"--{first} cannot go with {shown}")


def train_flags(argv: list[str]) -> Choices:
    parser = Parser("train", "[SOURCE...]", "Train a GPT on your text. What is not set is planned.")
    parser.add("sources", SOURCE, nargs="*", default=SUPPRESS)
    parser.add("--out", "the run folder (default: a new one in runs/)", type=folder)
    parser.add("--config", "a preset, YAML file or run, with settings that flags override")
    parser.switch("--resume", "go on from the last save in --out")
    parser.switch("--prepare-only", "tokenise, and stop")
    # The shell turns a pattern into several words, and none of them may be trained on.
    parser.add("--val", "held-out text (default: passages of the sources)", **SEVERAL)
    flags = parser.read(argv, settings=Settings)
    settings = flags.pop("settings")
    val_flags = sum(word.partition("=")[0] == "--val" for word in argv)
    if "sources" not in settings and len(settings.get("val", ())) > val_flags:
        raise HeedError("--val takes all the files after it; put the sources before it")
    return {"command": Command(settings, **flags)}


def folder(name: Pathlike) -> Path:
    return Path(name).expanduser()


def sample_flags(argv: list[str]) -> Choices:
    parser = Parser("sample", "RUN [PROMPT]", "Continue a prompt with a trained model.")
    parser.add("run", RUN)
    parser.add("prompt", "the text to continue", nargs="?")
    parser.add("--file", "read one prompt, line breaks and all, from a UTF-8 file")
    parser.add("--prompts", "continue each line of a UTF-8 file")
    parser.switch("--interactive", "type prompts one by one")
    parser.switch("--copied", "the longest passage shared with the training text")
    parser.switch("--json", "print one JSON object for each text", dest="as_json")
    flags = parser.read(argv, sampling=Sampling, loading=Loading)
    refuse_together(flags, "interactive", "prompts", "file", "prompt")
    refuse_together(flags, "prompts", "file", "prompt")
    refuse_together(flags, "file", "prompt")
    options = flags.pop("sampling")
    options["stop"] = tuple(map(unescaped, options.get("stop", ())))
    return flags | {"options": Sampling(**options), "loading": Loading(**flags["loading"])}


def unescaped(text: str) -> str:
    """A shell passes a line break that is typed with a backslash as two characters."""
    return re.sub(r"\\([ntr\\])", lambda match: ESCAPES[match[1]], text)


def inspect_flags(argv: list[str]) -> Choices:
    parser = Parser("inspect", "RUN [TEXT]", "See what a model's attention heads do.")
    parser.add("run", RUN)
    parser.add("text", "without it: a table of the heads and their roles", nargs="?")
    parser.add("--link", "rank heads by how much one word reads another", nargs=2, metavar="WORD")
    flags = parser.read(argv, inspecting=Inspecting, loading=Loading)
    options = flags.pop("inspecting")
    views = "link", "words", "head"
    refuse_together(options, "file", "text")
    refuse_together(options, "ablate", *views)
    refuse_together(options, "history", "text", "file", "generate", "ablate", *views)
    return flags | {"options": Inspecting(**options), "loading": Loading(**flags["loading"])}


def eval_flags(argv: list[str]) -> Choices:
    parser = Parser("eval", "RUN SOURCE...", "Score a model in bits per byte.")
    parser.add("run", RUN)
    parser.add("sources", SOURCE, nargs="+")
    parser.switch("--json", "print JSON", dest="as_json")
    return parser.read(argv, reading=Reading, loading=Loading)


def export_flags(argv: list[str]) -> Choices:
    purpose = "Write a run as a Hugging Face model, or as a GGUF file for llama.cpp."
    parser = Parser("export", "RUN FOLDER|FILE.gguf", purpose)
    parser.add("run", "a run folder")
    parser.add("destination", "a new folder, or a new .gguf file")
    parser.add("--step", "which weights: a step number, best or last", default="best")
    return parser.read(argv)


def compare_flags(argv: list[str]) -> Choices:
    parser = Parser("compare", "RUN...", "Compare runs: did a change help?")
    parser.add("runs", "run folders", nargs="+")
    parser.add("--out", "draw the curves into a .png, .svg or .pdf")
    parser.switch("--json", "print JSON", dest="as_json")
    return parser.read(argv)


class Parser(argparse.ArgumentParser):
    def __init__(self, name: str, usage: str, purpose: str) -> None:
        super().__init__(f"heed {name}", f"%(prog)s {usage} [options]", purpose, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise HeedError(f"{message}; see {self.prog} --help")

    def add(self, name: str, help: str, **spec: Any) -> None:
        self.add_argument(name, help=help, **spec)

    switch = partialmethod(add, action="store_true")

    def add_options(self, title: str, kind: type) -> None:
        """A flag for each option that has none yet. Values arrive as text, for `checked`."""
        group = self.add_argument_group(title)
        added = [action.dest for action in self._actions]
        for name, option in fields(kind).items():
            spec: Any = {"metavar": "VALUE"}
            if option.type in (bool, bool | None):
                spec = {"action": argparse.BooleanOptionalAction}
            elif get_origin(option.type) is Literal:
                spec["metavar"] = "|".join(get_args(option.type))
            elif get_origin(option.type) is tuple:
                spec["action"] = "append"
            if name not in added:
                group.add_argument(flag(name), help=option.metadata["help"], **spec)

    def read(self, argv: list[str], **kinds: type) -> Choices:
        """The options of each dataclass in `kinds` come back together, under its keyword."""
        for title, kind in kinds.items():
            self.add_options(title, kind)
        parsed, extra = self.parse_known_intermixed_args(argv)
        for word in extra:
            if word.startswith("--"):
                name = word.partition("=")[0]
                hint = suggestion(name, list(self._option_string_actions))
                raise HeedError(f"unknown flag {name}{hint}")
            raise HeedError(f"unexpected argument {word!r}; put text with spaces in quotes")
        flags = vars(parsed)
        for title, kind in kinds.items():
            flags[title] = checked(kind, {name: flags.pop(name, None) for name in fields(kind)})
        return flags
