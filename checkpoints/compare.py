"""`heed compare`: runs side by side, from their folders alone and without torch."""

import json
import math
import statistics
from collections import defaultdict
from pathlib import Path
from typing import Any

from common.files import replacing
from common.messages import HeedError, notice, printable
from common.options import as_list, flatten
from configs.stored import is_run, read_metrics, read_record, scored_on

Row = dict[str, Any]
# These have no bearing on what is learned.
IGNORED = {"data_dir", "wandb", "save_every", "eval_every", "val_tokens", "micro_batch", "device"}


def read_run(folder: Path) -> Row:
    record, summary = read_record(folder), {}
    if (folder / "summary.json").exists():
        summary = json.loads((folder / "summary.json").read_bytes())
    metrics = (folder / "metrics.jsonl").exists() and read_metrics(folder)
    # Time counts from step 0: only the first run on a text pays for tokenising it.
    metrics = metrics or [{"step": 0, "seconds": 0.0}]
    points = [
        {
            "tokens": round(line["step"] * record.get("step_tokens", 0)),
            "seconds": line["seconds"] - metrics[0]["seconds"],
            "bits_per_byte": line.get("bits_per_byte"),
        }
        for line in metrics
    ]
    settings = {k: v for k, v in flatten(record["settings"]).items() if k not in IGNORED}
    settings |= {name: record.get(name) for name in ("network", "optimizer", "hardware")}
    settings["aids in use"] = record.get("aids")
    text = None
    if scored := next((line for line in metrics if "val_loss" in line), None):
        # Two vocabularies score one text in different numbers of tokens, so count its bytes.
        nats = scored["val_loss"] * min(record["settings"]["val_tokens"], record["held_out_tokens"])
        size = round(nats / math.log(2) / scored["bits_per_byte"])
        text = scored_on(record), record["held_out"], size
    return points[-1] | {
        "name": str(folder),
        "seed": settings.pop("seed", 0),
        "settings": settings,
        "text": text,
        "parameters": record.get("parameters") or summary.get("parameters"),
        "finished": summary.get("steps") == metrics[-1]["step"],
        "curve": [point for point in points if point["bits_per_byte"]],
    }


def compare(*names: Any) -> list[Row]:
    """A row for each set of runs that differ only in seed; by scored text, the best first."""
    folders = {(path := Path(name).expanduser()).resolve(): path for name in as_list(names)}
    if not folders:
        raise HeedError("name the runs to compare")
    groups: dict[str, list[Row]] = defaultdict(list)
    for run in map(read_run, folders.values()):
        key = repr([run["settings"], run["parameters"], run["text"]])
        # The same seed twice is kept apart: the code may have changed between the two.
        alone = not run["finished"] or any(run["seed"] == other["seed"] for other in groups[key])
        groups[run["name"] if alone else key].append(run)
    scored = [group[0] for group in groups.values() if group and group[0]["text"]]
    texts = list(dict.fromkeys(run["text"] for run in scored))
    values = defaultdict(set)
    for run in scored:
        for name, value in run["settings"].items():
            values[name].add(repr(value))
    rows = []
    for group in filter(None, groups.values()):
        first = group[0]
        best = [min(p["bits_per_byte"] for p in run["curve"]) for run in group if run["curve"]]
        row = {
            "runs": [run["name"] for run in group],
            "seeds": [run["seed"] for run in group],
            "settings": {k: first["settings"].get(k) for k in values if len(values[k]) > 1},
            "parameters": first["parameters"],
            "tokens": round(statistics.fmean(run["tokens"] for run in group)),
            "seconds": statistics.fmean(run["seconds"] for run in group),
            "bits_per_byte": statistics.fmean(best) if best else None,
            "spread": statistics.stdev(best) if best[1:] else None,
            "held_out": first["text"] and 1 + texts.index(first["text"]),
            "scored_on": first["text"] and first["text"][0],
            "finished": first["finished"],
            "curves": [run["curve"] for run in group],
        }
        rows.append(row)
    return sorted(rows, key=lambda row: (row["held_out"] or math.inf, row["bits_per_byte"] or 0))


def cell(value: Any) -> str:
    text = " ".join(map(str, as_list(value))) or "-"
    return printable(text).replace("\n", "\\n").replace("\t", "\\t")


def title(row: Row) -> str:
    return f"{row['scored_on']} {row['held_out']}" if row["held_out"] else "not scored yet"


def table(rows: list[Row]) -> str:
    """Names come last, where a long or right-to-left one cannot displace the numbers."""
    header = [
        "bits per byte",
        "on",
        "parameters",
        "tokens",
        "seconds",
        *rows[0]["settings"],
        "runs",
    ]
    lines = [header]
    for row in rows:
        score = " ± ".join(f"{x:.3f}" for x in as_list(row["bits_per_byte"], row["spread"]))
        counts = [f"{row[name] or 0:,.0f}" for name in ("parameters", "tokens", "seconds")]
        runs = row["runs"] + ["(unfinished)"] * (not row["finished"])
        lines.append([*map(cell, [score, title(row), *counts, *row["settings"].values(), runs])])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)


def draw(rows: list[Row], texts: int, path: Path) -> None:
    """A pair of panels for each scored text, a colour for each row and a line for each seed."""
    from matplotlib.figure import Figure  # slow to import

    figure = Figure((11, 4.5 * texts), layout="constrained")
    panels = figure.subplots(texts, 2, sharey="row", squeeze=False)
    for index, row in enumerate(row for row in rows if row["held_out"]):
        for axes, unit in zip(panels[row["held_out"] - 1], ("tokens", "seconds"), strict=True):
            for name, curve in zip(row["runs"], row["curves"], strict=True):
                points = ([point[key] for point in curve] for key in (unit, "bits_per_byte"))
                # matplotlib reads $ as mathematics, and hides a label that starts with _.
                axes.plot(*points, f".-C{index % 10}", label=" " + cell(name).replace("$", r"\$"))
            axes.set(xlabel=unit, ylabel="bits per byte", title=title(row))
        axes.legend(fontsize=8).set_in_layout(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)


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
        draw(rows, texts, path)
        notice(f"wrote {path}")
