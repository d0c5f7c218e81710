"""Each command's flags, read without torch: help and mistakes are answered at once."""

import re
from collections.abc import Sequence

from common.flags import Parser, take
from common.messages import HeedError
from common.options import Choices
from configs.settings import Inspecting, Loading, Reading, Sampling, Settings

RUN = "a run folder, a Hugging Face folder or hf:NAME"
SOURCE = "a file, folder, glob or hf:NAME"
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}


def refuse_together(flags: Choices, first: str, *others: str) -> None:
    given = [name for name in (first, *others) if flags[name] not in (None, False)]
    if first in given and given[1:]:
        other = given[1].upper() if given[1] in ("text", "prompt") else f"--{given[1]}"
        raise HeedError(f"--{first} cannot go with {other}")


def train_flags(argv: Sequence[str]) -> Choices:
    parser = Parser("train", "Train a GPT on your own text.", "[SOURCE...] [options]")
    add = parser.add_argument
    add("sources", nargs="*", metavar="SOURCE", help=SOURCE)
    add("--out", metavar="RUN", help="the run folder (default: a new one in runs/)")
    add("--config", metavar="PRESET|FILE|RUN", help="settings that flags override")
    add("--resume", action="store_true", help="go on from the last save in --out")
    add("--prepare-only", action="store_true", help="tokenise, and stop")
    parser.add_options(Settings, "settings; those left out are planned", skip="sources")
    flags = parser.read(argv)
    flags["sources"] = flags["sources"] or None
    return {"flags": take(flags, Settings)} | flags


def sample_flags(argv: Sequence[str]) -> Choices:
    parser = Parser("sample", "Continue a prompt with a trained model.", "RUN [PROMPT] [options]")
    add = parser.add_argument
    add("run", help=RUN)
    add("prompt", nargs="?", help="the text to continue")
    add("--file", help="read one prompt, line breaks and all, from a UTF-8 file")
    add("--prompts", metavar="FILE", help="continue each line of a UTF-8 file")
    add("--interactive", action="store_true", help="type prompts one by one")
    add("--copied", action="store_true", help="the longest passage shared with the training text")
    add("--json", dest="as_json", action="store_true", help="print one JSON object for each text")
    parser.add_options(Sampling, "sampling")
    parser.add_options(Loading, "loading")
    flags = parser.read(argv)
    refuse_together(flags, "interactive", "prompts", "file", "prompt")
    refuse_together(flags, "prompts", "file", "prompt")
    refuse_together(flags, "file", "prompt")
    # A shell passes '\n' as two characters.
    stops = flags["stop"] or ()
    flags["stop"] = [re.sub(r"\\([ntr\\])", lambda m: ESCAPES[m[1]], stop) for stop in stops]
    options = Sampling(**take(flags, Sampling))
    return {"options": options, "loading": Loading(**take(flags, Loading))} | flags


def inspect_flags(argv: Sequence[str]) -> Choices:
    parser = Parser("inspect", "See what a model's attention heads do.", "RUN [TEXT] [options]")
    add = parser.add_argument
    add("run", help=RUN)
    add("text", nargs="?", help="without it: a table of the heads and their roles")
    add("--link", nargs=2, metavar="WORD", help="rank heads by how much one word reads another")
    parser.add_options(Inspecting, "inspecting")
    parser.add_options(Loading, "loading")
    flags = parser.read(argv)
    refuse_together(flags, "file", "text")
    refuse_together(flags, "ablate", "link", "words", "head")
    refuse_together(flags, "history", "text", "file", "generate", "ablate", "link", "words", "head")
    link = flags["link"] and tuple(flags["link"])
    options = Inspecting(text=flags["text"], link=link, **take(flags, Inspecting))
    return {"run": flags["run"], "options": options, "loading": Loading(**take(flags, Loading))}


def eval_flags(argv: Sequence[str]) -> Choices:
    parser = Parser("eval", "Score a model in bits per byte.", "RUN SOURCE... [options]")
    add = parser.add_argument
    add("run", help=RUN)
    add("sources", nargs="+", metavar="SOURCE", help=SOURCE)
    add("--json", dest="as_json", action="store_true", help="print JSON")
    parser.add_options(Reading, "reading")
    parser.add_options(Loading, "loading", skip="compile")
    flags = parser.read(argv)
    return {"reading": take(flags, Reading), "loading": take(flags, Loading)} | flags


def export_flags(argv: Sequence[str]) -> Choices:
    purpose = "Write a run as a Hugging Face model, or as a GGUF file for llama.cpp."
    parser = Parser("export", purpose, "RUN FOLDER|FILE.gguf [--step N|best|last]")
    add = parser.add_argument
    add("run", help="a run folder")
    add("destination", help="a new folder, or a new .gguf file")
    add("--step", default="best", help="which weights: a step number, best or last")
    return parser.read(argv)


def compare_flags(argv: Sequence[str]) -> Choices:
    parser = Parser("compare", "Compare runs: did a change help?", "RUN... [options]")
    add = parser.add_argument
    add("runs", nargs="+", help="run folders")
    add("--out", metavar="FILE", help="draw the curves into a .png, .svg or .pdf")
    add("--json", dest="as_json", action="store_true", help="print JSON")
    return parser.read(argv)
