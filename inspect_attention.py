"""See what a model's attention heads do: text in, tables and pictures out."""

import sys
from pathlib import Path

from checkpoints.load import open_model
from common.flags import run_command
from common.messages import HeedError, notice
from configs.commands import inspect_flags
from configs.settings import Inspecting, Loading
from data.text import read_utf8
from inspection import tables
from inspection.heads import find_head, uniform_scores
from inspection.report import PICTURES, Report, checked_path, save_numbers
from language_model import LanguageModel

PREVIEW = 24  # tokens of the reference text that are shown when the user gives none


def inspect_text(lm: LanguageModel, ids: list[int], options: Inspecting, out: Path | None) -> None:
    head = layer = None
    if options.head is not None:
        head = find_head(options.head, lm.model.config, lm.heads)
        if not (out and out.suffix.lower() == ".html"):  # the page shows the other layers too
            layer = head[0]
    maps = Report(lm, ids, layer)
    if options.link:
        tables.show_links(maps.link(*options.link), head)
    if options.words:
        maps = maps.words()
    if out:
        maps.save(out, head, options.link)
    elif not options.link:
        tables.show_reading(maps, head)


def inspect_history(lm: LanguageModel, out: Path | None) -> None:
    if not (history := lm.history()):
        raise HeedError("--history needs a run that has been validated: only training records it")
    tables.show_history(history)
    if out and out.suffix.lower() in PICTURES:
        from inspection.figures import history_plot, save_figure  # matplotlib is slow to import

        save_figure(history_plot(history), out, lm.name, history.steps[-1])
    elif out:
        save_numbers(history.numbers(), out, lm.name, None)


def main(run: str, options: Inspecting, loading: Loading) -> None:
    out = None if options.out is None else checked_path(options.out)
    suffix = out and out.suffix.lower()
    if options.ablate and suffix in PICTURES:
        raise HeedError("--ablate saves only as .json or .npz")
    text = options.text
    if options.file is not None:
        file = Path(options.file).expanduser()
        text = read_utf8(file)
        if out and out.exists() and out.samefile(file):
            raise HeedError(f"cannot save {out}: it is the input; choose another name")
    generate = options.generate or 0
    if generate:
        text = text or ""
    lm = LanguageModel(open_model(run, loading.step, context=loading.context), loading)
    if text is None and not options.history:
        notice(f"no TEXT given: using {lm.reference[1]}")

    numbers: dict = {}
    if options.ablate:
        loss, changes = lm.ablate(text, generate)
        tables.show_ablations(loss, changes)
        numbers = {"loss": loss, "changes": changes}
    elif options.history and suffix != ".html":  # the page has the history in it
        inspect_history(lm, out)
    elif text is not None:
        inspect_text(lm, lm.inspected(text, generate), options, out)
    elif options.head or options.words or options.link or suffix in PICTURES:
        inspect_text(lm, lm.reference[0][: min(PREVIEW, lm.context)], options, out)
    else:
        numbers = lm.heads()
        tables.show_heads(numbers, uniform_scores(lm.model.config, lm.counts, lm.reference[0]))
    if out:
        if numbers:
            save_numbers(numbers, out, lm.name, lm.step)
        notice(f"wrote {out}")


if __name__ == "__main__":
    run_command(lambda: main(**inspect_flags(sys.argv[1:])))
