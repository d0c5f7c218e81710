"""See what a model's attention heads do: text in, tables and pictures out."""

import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from configs.command import Parser, run_command, take
from configs.messages import HeedError, notice
from configs.options import Choices
from configs.settings import Loading

if TYPE_CHECKING:
    from model.loaded import LanguageModel


def inspect_text(lm: "LanguageModel", text: str, given: Choices, out: Path | None) -> None:
    from model.inspection.tables import show_links, show_reading

    head, config = given.get("head"), lm.model.config
    if head and (head[0] >= config.layers or head[1] >= config.heads):
        last = f"{config.layers - 1}.{config.heads - 1}"
        raise HeedError(f"there is no head {head[0]}.{head[1]}; this model has 0.0 to {last}")
    one_layer = head and not (out and out.suffix.lower() == ".html")
    maps = lm.attention(text, given.get("generate", 0), head[0] if head and one_layer else None)
    if "link" in given:
        show_links([link for link in maps.link(*given["link"]) if head in (None, link[:2])])
    if "words" in given:
        maps = maps.words()
    if out:
        maps.save(out, head)
    elif "link" not in given:
        show_reading(maps, head)


def inspect_model(lm: "LanguageModel", text: str | None, given: Choices, out: Path | None) -> None:
    """The results that are about heads rather than about one text's maps."""
    from model.inspection import tables
    from model.inspection.heads import uniform_scores
    from model.inspection.report import NUMBERS, save_numbers

    if "history" in given:
        if not (history := lm.history()):
            raise HeedError("--history needs a run: only training records it")
        if out and out.suffix.lower() not in NUMBERS:
            from model.inspection.figures import history_plot, save_figure

            return save_figure(history_plot(history), out)
        return save_numbers(history.numbers(), out) if out else tables.show_history(history)
    if "ablate" in given:
        loss, changes = lm.ablate(text, given.get("generate", 0))
        numbers = {"loss": loss, "changes": changes}
        return save_numbers(numbers, out) if out else tables.show_ablations(loss, changes)
    if out:
        return save_numbers(lm.heads(), out)
    tables.show_heads(lm.heads(), uniform_scores(lm.model.config, *lm.known_text))


def read_arguments(argv: list[str]) -> Choices:
    parser = Parser("inspect", __doc__, "RUN [TEXT] [options]")
    add = parser.add_argument
    switch: Choices = {"action": "store_const", "const": True}
    add("run", metavar="RUN", help="a run folder, a Hugging Face folder or hf:NAME")
    add("text", nargs="?", metavar="TEXT", help="without it: a table of the heads and their roles")
    add("--file", metavar="F", help="read the text from a UTF-8 file")
    add("--head", metavar="L.H", help="one head, counted from 0.0")
    add("--words", **switch, help="merge pieces into words")
    add("--link", nargs=2, metavar="WORD", help="rank heads by how much one word reads another")
    add("--ablate", **switch, help="the change in loss when each head is replaced by its mean")
    add("--history", **switch, help="when the heads formed during training")
    add("--generate", type=int, metavar="N", help="add N tokens of the model's own, greedily")
    add("--out", metavar="FILE", help="save as .html, .png, .svg, .pdf, .json or .npz")
    parser.add_options(Loading, "loading")
    given = parser.read(argv)
    if "head" in given:
        if not re.fullmatch(r"[0-9]+\.[0-9]+", given["head"]):
            raise HeedError(f"--head takes layer.head, such as 0.1, not {given['head']!r}")
        given["head"] = tuple(map(int, given["head"].split(".")))
    if given.get("generate", 0) < 0:
        raise HeedError("--generate must be at least 0")
    for name, others in CLASHES.items():
        if name in given and (clash := next((other for other in others if other in given), None)):
            raise HeedError(
                f"--{name} cannot go with {'TEXT' if clash == 'text' else '--' + clash}"
            )
    return given


CLASHES = {
    "file": ["text"],
    "ablate": ["link", "words", "head"],
    "history": ["text", "file", "generate", "ablate", "link", "words", "head"],
}


def main(argv: list[str]) -> None:
    given = read_arguments(argv)
    from data.readers import read_utf8
    from model.inspection.report import NUMBERS, checked_path
    from model.loaded import load

    out = checked_path(given["out"]) if "out" in given else None
    text = read_utf8(Path(given["file"])) if "file" in given else given.get("text")
    if text is None and "generate" in given:
        text = ""
    if "ablate" in given and out and out.suffix.lower() not in NUMBERS:
        raise HeedError("--ablate saves only as .json or .npz")
    page = out and out.suffix.lower() == ".html"
    picture = out and out.suffix.lower() not in NUMBERS and ("history" not in given or page)
    lm = load(given["run"], **take(given, Loading))
    if text is None and (picture or given.keys() & {"head", "words", "link"}):
        notice("no TEXT given: showing the start of the held-out sample")
        text = lm.decode(lm.known_text[1][1 : 1 + min(24, lm.context // 2)].tolist())
    if text is None or "ablate" in given:
        inspect_model(lm, text, given, out)
    else:
        inspect_text(lm, text, given, out)
    if out:
        notice(f"wrote {out}")


if __name__ == "__main__":
    run_command(main, sys.argv[1:])
