"""See what a model's attention heads do: text in, tables and pictures out."""

import sys
from pathlib import Path

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table

from checkpoints.load import open_model
from common.messages import HeedError, notice, run_command
from configs import Inspecting, Loading
from configs.commands import inspect_flags
from data.text import read_utf8
from inspection.heads import CUT_OFF, ROLES, Head, dotted, ranked, role, top
from inspection.report import PICTURES, RANKED, Report, checked_path, save_numbers
from language_model import LanguageModel

PREVIEW = 24  # tokens of the reference text that are shown when the user gives none


def show(columns: list, rows: list) -> None:
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    # Rich would otherwise read a user's [brackets] and :colons: as markup.
    Console(width=200, markup=False, emoji=False).print(table, "")


def show_heads(lm: LanguageModel) -> dict:
    scores = lm.heads()
    uniform = lm.uniform_scores()
    roles = {head: role(scores, head) for head in np.ndindex(scores["share"].shape)}
    rows = []
    for head in roles:
        values = (f"{scores[name][head]:.2f}" for name in uniform)
        rows.append([dotted(head), roles[head] or "-", *values])
    values = (f"{uniform[name].item():.2f}" for name in uniform)
    show(["head", "role", *uniform], [*rows, ["", "(uniform)", *values]])
    for pattern, title in ROLES.items():
        holders = ", ".join(dotted(head) for head in roles if roles[head] == title)
        nearest = f"none; it takes {CUT_OFF}, and the best score is {top(scores[pattern])}"
        print(f"{title}: {holders or nearest}")
    return scores


def show_ablations(lm: LanguageModel, text: str | None, generate: int) -> dict:
    loss, changes = lm.ablate(text, generate)
    print(f"loss with every head: {loss:.4f} nats per token\n")
    rows = [[dotted(head), f"{changes[head]:+.4f}"] for head in ranked(changes)]
    show(["head", "change in loss"], rows)
    return {"loss": loss, "changes": changes}


def show_tokens(maps: Report, head: Head | None) -> None:
    """Each token's surprise; and what it reads most in one head, or each head's strongest link."""
    labels = maps.labels
    columns = ["token", "surprise, bits", "likeliest next", "its chance"]
    rows = []
    for query, label in enumerate(labels):
        successor, chance = maps.likeliest[query][0]
        bits = f"{maps.surprise[query]:.2f}" if query else "-"  # nothing predicts the first token
        rows.append([label, bits, successor, f"{chance:.2f}"])
        if head:
            weights = maps.heads[head][query]
            rows[-1] += [labels[weights.argmax()], f"{weights.max():.2f}"]
    if head:
        return show([*columns, "reads most", "weight"], rows)
    show(columns, rows)
    even = 1 / maps.mask.sum(-1, keepdim=True)  # an early query has few keys, so large weights
    rows = []
    for head, weights in maps.heads.items():
        query, key = divmod(int((weights - even).argmax()), len(labels))
        rows.append([dotted(head), labels[query], labels[key], f"{weights[query, key]:.2f}"])
    show(["head", "query", "reads", "weight"], rows)


def inspect_text(lm: LanguageModel, ids: list[int], options: Inspecting, out: Path | None) -> None:
    head = layer = None
    if options.head is not None:
        head = lm.find_head(options.head)
        if not (out and out.suffix.lower() == ".html"):  # the page shows the other layers too
            layer = head[0]
    maps = Report(lm, ids, layer)
    if options.link:
        rows = [
            [dotted(link), f"{link.weight:.2f}", link.rival, f"{link.rival_weight:.2f}"]
            for link in maps.link(*options.link)
            if head in (None, link[:2])
        ]
        show(["head", "weight", "strongest rival", "its weight"], rows[:RANKED])
        if len(rows) > RANKED:
            print(f"the best {RANKED} of {len(rows)} heads; --out F.json saves them all")
    if options.words:
        maps = maps.words()
    if out:
        maps.save(out, head, options.link)
    elif not options.link:
        show_tokens(maps, head)


def inspect_history(lm: LanguageModel, out: Path | None) -> None:
    if not (history := lm.history()):
        raise HeedError("--history needs a run that has been validated: only training records it")
    bits = {step: f"{value:.3f}" for step, value in history.validations}
    rows = []
    for time, step in enumerate(history.steps):
        best = (top(scores[time]) for scores in history.scores.values())
        rows.append([str(step), bits.get(step), *best])
    show(["step", "bits per byte", *(f"best {pattern}" for pattern in ROLES)], rows)
    for pattern, title in ROLES.items():
        if formed := ", ".join(history.formed(pattern)):
            print(f"{title}: {formed}")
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
    generate = options.generate or 0
    text = options.text
    if options.file is not None:
        file = Path(options.file).expanduser()
        text = read_utf8(file)
        if out and out.exists() and out.samefile(file):
            raise HeedError(f"cannot save {out}: it is the input; choose another name")
    has_text = text is not None or generate
    lm = LanguageModel(open_model(run, loading.step, context=loading.context), loading)
    if not has_text and not options.history:
        notice(f"no TEXT given: using {lm.reference[1]}")

    numbers = None
    if options.ablate:
        numbers = show_ablations(lm, text, generate)
    elif options.history and suffix != ".html":  # the page has the history in it
        inspect_history(lm, out)
    elif has_text:
        inspect_text(lm, lm.inspected(text, generate), options, out)
    elif options.head or options.words or options.link or suffix in PICTURES:
        inspect_text(lm, lm.reference[0][: min(PREVIEW, lm.context)], options, out)
    else:
        numbers = show_heads(lm)
    if out:
        if numbers:
            save_numbers(numbers, out, lm.name, lm.step)
        notice(f"wrote {out}")


if __name__ == "__main__":
    run_command(lambda: main(**inspect_flags(sys.argv[1:])))
