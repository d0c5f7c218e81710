"""`heed compare`: runs side by side, from their folders alone and without torch."""

import json
import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from checkpoints.record import Record, read_metrics, read_record
from common.files import is_run, replacing
from common.messages import HeedError, notice, printable
from common.options import as_list, without
from configs import BOOKKEEPING

Row = dict[str, Any]
# These have no bearing on what is learned.
IGNORED = BOOKKEEPING | {"seed", "val_tokens", "micro_batch", "device"}
DECIMALS = 3  # at least


def read_row(folder: Path, codes: dict[str, list]) -> Row:
    """The row that this run would have alone. `held_out` identifies the text that it scored."""
    record = read_record(folder)
    path = folder / "summary.json"
    summary = json.loads(path.read_bytes()) if path.exists() else {}
    metrics = read_metrics(folder) or [{"step": 0, "seconds": 0.0}]
    curve = []
    held_out = None
    for line in metrics:
        point = {
            "tokens": round(line["step"] * record.step_tokens),
            # Time counts from step 0: only the first run on a text pays for tokenising it.
            "seconds": line["seconds"] - metrics[0]["seconds"],
        }
        if bits := line.get("bits_per_byte"):
            curve.append(point | {"bits_per_byte": bits})
            # Two vocabularies score one text in different numbers of tokens, so count its bytes.
            tokens = min(record.values["val_tokens"], record.held_out_tokens)
            size = round(line["val_loss"] * tokens / math.log(2) / bits)
            held_out = record.scored_on, record.held_out, size
    return point | {
        "runs": str(folder),
        "seeds": record.values.get("seed", 0),
        "curves": curve,
        "settings": without(record.values, IGNORED) | circumstances(record, codes),
        "parameters": record.parameters or summary.get("parameters"),
        "held_out": held_out,
        "scored_on": held_out and record.scored_on,
        "finished": summary.get("steps") == line["step"],
    }


def circumstances(record: Record, codes: dict[str, list]) -> Row:
    """What bears on learning and is no setting. A name or a path may stand for two things."""
    shape = {name: value for name, value in record.values.items() if name.startswith("model.")}
    network = repr([record.network, without(shape, {"model.dropout"})])
    return {
        "network": record.network,
        "optimizer": record.optimizer,
        "hardware": record.hardware,
        "aids in use": record.aids,
        "text": record.corpus,
        "base model": record.base,
        "code": version(record, codes[network]),
    }


def version(record: Record, known: list) -> int | None:
    """1, 2, ... for each thing that networks of one name and shape compute."""
    if not record.probe:
        return None
    for number, probe in enumerate(known, 1):
        if record.computes(probe):
            return number
    known.append(record.probe)
    return len(known)


def merged(runs: list[Row]) -> Row:
    """One row for several seeds."""
    row = runs[0] | {key: [run[key] for run in runs] for key in ("runs", "seeds", "curves")}
    row |= {key: statistics.mean(run[key] for run in runs) for key in ("tokens", "seconds")}
    best = [min(point["bits_per_byte"] for point in curve) for curve in row["curves"] if curve]
    row["bits_per_byte"] = statistics.mean(best) if best else None
    row["spread"] = statistics.stdev(best) if len(best) > 1 else None
    return row


def compare(*runs: Any) -> list[Row]:
    """A row for each set of runs that differ only in seed; by scored text, the best first."""
    paths = [Path(name).expanduser() for name in as_list(runs)]
    if not paths:
        raise HeedError("name the runs to compare")
    groups: dict[str, list[Row]] = defaultdict(list)
    codes: dict[str, list] = defaultdict(list)
    for path in {path.resolve(): path for path in paths}.values():
        run = read_row(path, codes)
        key = repr([run["settings"], run["parameters"], run["held_out"]])
        # The same seed twice is kept apart: the code may have changed between the two.
        if not run["finished"] or any(run["seeds"] == other["seeds"] for other in groups[key]):
            key = run["runs"]
        groups[key].append(run)
    rows = list(map(merged, groups.values()))
    texts: dict[tuple, int] = {}
    for row in rows:
        if row["held_out"]:
            row["held_out"] = texts.setdefault(row["held_out"], len(texts) + 1)
    scored = [row["settings"] for row in rows if row["held_out"]]
    names = {name: None for settings in scored for name in settings}
    differing = [name for name in names if len({repr(each.get(name)) for each in scored}) > 1]
    for row in rows:
        row["settings"] = {name: row["settings"].get(name) for name in differing}
    return sorted(rows, key=lambda row: (row["held_out"] or math.inf, row["bits_per_byte"] or 0))


def cell(value: Any) -> str:
    text = " ".join(map(str, as_list(value))) or "-"
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def title(row: Row) -> str:
    return f"{row['scored_on']} {row['held_out']}" if row["held_out"] else "not scored yet"


def table(rows: list[Row]) -> str:
    """Names come last, where a long or right-to-left one cannot displace the numbers."""
    least = min((row["spread"] for row in rows if row["spread"]), default=1)
    decimals = max(DECIMALS, 1 - math.floor(math.log10(least)))  # two digits of each spread
    counted = "parameters", "tokens", "seconds"
    lines = [["bits per byte", "on", *counted, *rows[0]["settings"], "runs"]]
    for row in rows:
        figures = as_list(row["bits_per_byte"], row["spread"])
        score = " ± ".join(f"{figure:.{decimals}f}" for figure in figures)
        counts = [f"{row[name] or 0:,.0f}" for name in counted]
        runs = row["runs"] if row["finished"] else [row["runs"], "(unfinished)"]
        lines.append([*map(cell, [score, title(row), *counts, *row["settings"].values(), runs])])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def draw(rows: list[Row], path: Path) -> None:
    """A colour for each row, and a line for each seed."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((11, 4.5), layout="constrained")
    for axes, unit in zip(figure.subplots(1, 2, sharey=True), ("tokens", "seconds"), strict=True):
        for index, row in enumerate(rows):
            for name, curve in zip(row["runs"], row["curves"], strict=True):
                x = [point[unit] for point in curve]
                y = [point["bits_per_byte"] for point in curve]
                # matplotlib reads $ as mathematics.
                label = f"{title(row)}: {cell(name)}".replace("$", r"\$")
                axes.plot(x, y, f".-C{index % 10}", label=label)
        axes.set(xlabel=unit, ylabel="bits per byte")
    axes.legend(fontsize=8).set_in_layout(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:], dpi=150)


def main(runs: list[str], out: str | None, as_json: bool) -> None:
    path = Path(out or "").expanduser()
    if out and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise HeedError(f"--out takes a .png, .svg or .pdf file, not {out}")
    if path.name == "loss.png" and is_run(path.parent):
        raise HeedError(f"{path} belongs to that run; give --out another name")
    rows = compare(runs)
    texts = max(row["held_out"] or 0 for row in rows)
    print(json.dumps(rows) if as_json else table(rows), flush=True)
    if texts > 1:
        notice("scores on different texts are ranked apart; give the runs the same --val")
    if out and not texts:
        raise HeedError("no run has been scored yet, so there are no curves to draw")
    if out:
        draw(rows, path)
        notice(f"wrote {path}")
