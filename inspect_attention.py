"""See what a model's attention heads do: text in, tables and pictures out."""

import sys
from pathlib import Path

from checkpoints.load import open_model
from common.flags import run_command
from common.messages import HeedError, notice
from configs.commands import inspect_flags
from configs.settings import Inspecting, Loading
from data.readers import read_utf8
from inspection import tables
from inspection.heads import find_head, uniform_scores
from inspection.report import FIGURES, NUMBERS, checked_path, is_model_file, save_numbers
from language_model import LanguageModel


def inspect_text(lm: LanguageModel, ids: list[int], options: Inspecting, out: Path | None) -> None:
    head = None if options.head is None else find_head(options.head, lm.model.config, lm.heads)
    one_layer = head and not (out and out.suffix.lower() == ".html")
    maps = lm.report(ids, [head[0]] if head and one_layer else range(lm.model.config.layers))
    if options.link:
        tables.show_links([link for link in maps.link(*options.link) if head in (None, link[:2])])
    if options.words:
        maps = maps.words()
    if out:
        maps.save(out, head, options.link)
    elif not options.link:
        tables.show_reading(maps, head)


def inspect_heads(lm: LanguageModel, out: Path | None) -> None:
    notice(f"sink and entropy are measured on {lm.reference[1]}")
    if out:
        return save_numbers(lm.heads(), out, lm.name, lm.step)
    tables.show_heads(lm.heads(), uniform_scores(lm.model.config, lm.counts, lm.reference[0]))


def inspect_ablation(lm: LanguageModel, text: str | None, generate: int, out: Path | None) -> None:
    if text is None:
        notice(f"no TEXT given: ablating on {lm.reference[1]}")
    loss, changes = lm.ablate(text, generate)
    if out:
        return save_numbers({"loss": loss, "changes": changes}, out, lm.name, lm.step)
    tables.show_ablations(loss, changes)


def inspect_history(lm: LanguageModel, out: Path | None) -> None:
    if not (history := lm.history()):
        raise HeedError("--history needs a run that has been validated: only training records it")
    if not out:
        return tables.show_history(history)
    if out.suffix.lower() in NUMBERS:
        return save_numbers(history.numbers(), out, lm.name, None)
    from inspection.figures import history_plot, save_figure  # matplotlib is slow to import

    save_figure(history_plot(history), out, lm.name, history.steps[-1])


def main(run: str, options: Inspecting, loading: Loading) -> None:
    file = None if options.file is None else Path(options.file).expanduser()
    inputs = filter(is_model_file, Path(run).expanduser().glob("*"))
    out = (
        None if options.out is None else checked_path(options.out, [*inputs, *filter(None, [file])])
    )
    suffix = out.suffix.lower() if out else None
    if options.ablate and out and suffix not in NUMBERS:
        raise HeedError("--ablate saves only as .json or .npz")
    text = read_utf8(file) if file else options.text
    if text is None and options.generate is not None:
        text = ""
    lm = LanguageModel(open_model(run, loading.step, context=loading.context), loading)

    if options.ablate:
        inspect_ablation(lm, text, options.generate or 0, out)
    elif options.history and suffix != ".html":  # the page has the history in it
        inspect_history(lm, out)
    elif text is not None:
        inspect_text(lm, lm.inspected_ids(text, options.generate or 0), options, out)
    elif options.head or options.words or options.link or suffix in (".html", *FIGURES):
        ids, source = lm.reference
        notice(f"no TEXT given: showing the start of {source}")
        inspect_text(lm, ids[: min(24, lm.context)].tolist(), options, out)
    else:
        inspect_heads(lm, out)
    if out:
        notice(f"wrote {out}")


if __name__ == "__main__":
    run_command(lambda: main(**inspect_flags(sys.argv[1:])))
