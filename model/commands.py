"""The two small commands, `heed eval` and `heed export`."""

import dataclasses
import json

from configs.command import Parser, take
from configs.messages import notice
from configs.settings import Loading, Reading


def evaluate(argv: list[str]) -> None:
    """Score a model on any text, in bits per byte."""
    parser = Parser("eval", evaluate.__doc__, "RUN SOURCE... [options]")
    parser.add_argument("run", metavar="RUN", help="a run folder, a Hugging Face folder or hf:NAME")
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a file, folder, glob or hf:NAME"
    )
    parser.add_argument("--json", action="store_true", help="print the result as JSON")
    parser.add_options(Reading, "reading")
    parser.add_options(Loading, "loading", skip=["compile"])
    given = parser.read(argv)
    from model.loaded import load

    lm = load(given["run"], **take(given, Loading))
    score = lm.evaluate(*given["sources"], **take(given, Reading))
    sentence = (
        f"{score.bits_per_byte:.4f} bits per byte; loss {score.loss:.4f} nats per token; "
        f"{score.tokens:,} tokens, {score.bytes:,} bytes"
    )
    print(json.dumps(dataclasses.asdict(score)) if given["json"] else sentence)


def export(argv: list[str]) -> None:
    """Write a run as a Hugging Face model, which transformers loads with no custom code."""
    parser = Parser("export", export.__doc__, "RUN FOLDER [--step N|best|last]")
    parser.add_argument("run", metavar="RUN", help="a run folder")
    parser.add_argument("folder", metavar="FOLDER", help="a new or empty folder")
    parser.add_argument("--step", default="best", metavar="N|best|last", help="which weights")
    given = parser.read(argv)
    from model.export import export_run

    export_run(given["run"], given["folder"], given["step"])
    notice(f"wrote {given['folder']}")
