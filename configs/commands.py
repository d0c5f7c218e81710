"""Each command's flags, read without torch: help and mistakes are answered at once."""

import re
from collections.abc import Sequence

from common.flags import Parser, take
from common.messages import HeedError
from common.options import Choices, checked, fields
from configs.settings import Inspecting, Loading, Reading, Sampling, Settings

RUN = "a run folder, a Hugging Face folder or hf:NAME"
SOURCE = "a file, folder, glob or hf:NAME"
ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "\\": "\\"}
CLASHES = {
    "file": ["text"],
    "ablate": ["link", "words", "head"],
    "history": ["text", "file", "generate", "ablate", "link", "words", "head"],
}


def train_flags(argv: Sequence[str]) -> Choices:
    parser = Parser("train", "Train a GPT on your own text.", "[SOURCE...] [options]")
    add = parser.add_argument
    add("sources", nargs="*", metavar="SOURCE", help=SOURCE)
    add("--out", metavar="RUN", help="the run folder (default: a new one in runs/)")
    add("--config", metavar="PRESET|FILE|RUN", help="settings that flags override")
    add("--resume", action="store_true", help="go on from the last save in --out")
    add("--prepare-only", action="store_true", help="tokenise, and stop")
    parser.add_options(Settings, "settings; those left out are planned", skip=["sources"])
    flags = parser.read(argv)
    arguments = {name: flags.pop(name) for name in ("out", "config", "resume", "prepare_only")}
    return arguments | {"flags": checked(Settings, flags | {"sources": flags["sources"] or None})}


def sample_flags(argv: Sequence[str]) -> Choices:
    parser = Parser("sample", "Continue a prompt with a trained model.", "RUN [PROMPT] [options]")
    add = parser.add_argument
    add("run", metavar="RUN", help=RUN)
    add("prompt", nargs="?", metavar="PROMPT", help="the text to continue")
    add("--file", metavar="FILE", help="read one prompt, line breaks and all, from a UTF-8 file")
    add("--prompts", metavar="FILE", help="continue each line of a UTF-8 file")
    add("--interactive", action="store_true", help="type prompts one by one")
    add("--copied", action="store_true", help="the longest passage shared with the training text")
    add("--json", dest="as_json", action="store_true", help="print one JSON object for each text")
    parser.add_options(Sampling, "sampling")
    parser.add_options(Loading, "loading")
    flags = parser.read(argv)
    ways = ("prompt", "file", "prompts", "interactive")
    if sum(flags[name] not in (None, False) for name in ways) > 1:
        raise HeedError("give only one of PROMPT, --file, --prompts and --interactive")
    # A shell passes '\n' as two characters.
    flags["stop"] = [
        re.sub(r"\\([ntr\\])", lambda m: ESCAPES[m[1]], s) for s in flags["stop"] or ()
    ]
    return {"options": take(flags, Sampling), "loading": take(flags, Loading)} | flags


def inspect_flags(argv: Sequence[str]) -> Choices:
    parser = Parser("inspect", "See what a model's attention heads do.", "RUN [TEXT] [options]")
    add = parser.add_argument
    add("run", metavar="RUN", help=RUN)
    add("text", nargs="?", metavar="TEXT", help="without it: a table of the heads and their roles")
    add("--file", metavar="F", help="read the text from a UTF-8 file")
    add("--head", metavar="L.H", help="one head, counted from 0.0; or a role, such as induction")
    add("--words", action="store_true", help="merge pieces into words")
    add("--link", nargs=2, metavar="WORD", help="rank heads by how much one word reads another")
    add("--ablate", action="store_true", help="the change in loss when a head gives its mean")
    add("--history", action="store_true", help="when the heads formed during training")
    add("--generate", type=int, metavar="N", help="add N tokens of the model's own, greedily")
    add("--out", metavar="FILE", help="save as .html, .png, .svg, .pdf, .json or .npz")
    parser.add_options(Loading, "loading")
    flags = parser.read(argv)
    if (flags["generate"] or 0) < 0:
        raise HeedError("--generate must be at least 0")
    chosen = {name for name, value in flags.items() if value is not None and value is not False}
    for name, others in CLASHES.items():
        if name in chosen and (clash := next((other for other in others if other in chosen), None)):
            raise HeedError(
                f"--{name} cannot go with {'TEXT' if clash == 'text' else '--' + clash}"
            )
    flags["link"] = flags["link"] and tuple(flags["link"])
    run, loading = flags.pop("run"), take(flags, Loading)
    return {"run": run, "options": Inspecting(**flags), "loading": loading}


def eval_flags(argv: Sequence[str]) -> Choices:
    parser = Parser(
        "eval", "Score a model on any text, in bits per byte.", "RUN SOURCE... [options]"
    )
    parser.add_argument("run", metavar="RUN", help=RUN)
    parser.add_argument("sources", nargs="+", metavar="SOURCE", help=SOURCE)
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    parser.add_options(Reading, "reading")
    parser.add_options(Loading, "loading", skip=["compile"])
    flags = parser.read(argv)
    reading = checked(Reading, {name: flags.pop(name) for name in fields(Reading)})
    return {"reading": reading, "loading": take(flags, Loading)} | flags


def export_flags(argv: Sequence[str]) -> Choices:
    purpose = "Write a run as a Hugging Face model, or as a GGUF file for llama.cpp."
    parser = Parser("export", purpose, "RUN FOLDER|FILE.gguf [--step N|best|last]")
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("destination", metavar="FOLDER|FILE.gguf", help="a new folder or file")
    parser.add_argument("--step", default="best", metavar="N|best|last", help="which weights")
    return parser.read(argv)


def compare_flags(argv: Sequence[str]) -> Choices:
    parser = Parser("compare", "Compare runs: did a change help?", "RUN... [options]")
    parser.add_argument("runs", nargs="+", metavar="RUN", help="a run folder")
    parser.add_argument("--out", metavar="FILE", help="draw the curves into a .png, .svg or .pdf")
    parser.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    return parser.read(argv)
