"""`heed compare`: runs side by side, from their folders alone and without torch."""

import json
import math
import os
import statistics
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from common.files import replacing
from common.messages import HeedError, notice, printable
from common.options import flatten
from configs.stored import Record, is_run, read_metrics, read_record
from model.config import ModelConfig

Row = dict[str, Any]
Pathlike = str | os.PathLike[str]
IGNORED = {"seed", "data_dir", "wandb", "save_every"}
# These mostly follow from the rest or from the machine, so they show only to tell rows apart.
MINOR = {"device", "devices", "nodes", "precision", "compile", "micro_batch", "hardware"}
MINOR |= {"eval_every", "val_tokens", "model.vocab", "corpus"}
SIZES = [field.name for field in fields(ModelConfig) if field.default is None]  # follow others


@dataclass
class Result:
    name: str
    seed: int
    settings: dict[str, Any]
    chosen: set[str]  # the settings that do not follow from others
    parameters: int | None
    tokens: int
    seconds: float
    finished: bool
    curve: list[dict[str, float]]  # tokens, seconds and bits per byte at each validation
    held_out: str | None  # a digest of the held-out text
    scored: float  # how many of its bytes were scored


def read_result(folder: Path) -> Result:
    record, summary = read_record(folder), {}
    values = flatten(record["settings"])
    started = "corpus" in record and (folder / "metrics.jsonl").exists()
    metrics = (read_metrics(folder) if started else []) or [{"step": 0, "seconds": 0.0}]
    # Time counts from step 0: only the first run on a text pays for tokenising it.
    start, last = metrics[0]["seconds"], metrics[-1]
    with suppress(OSError, ValueError):  # an unfinished run has none, or that of an earlier end
        summary = json.loads((folder / "summary.json").read_bytes())
    settings = {name: value for name, value in values.items() if name not in IGNORED}
    settings |= {name: record.get(name) for name in ("network", "optimizer", "hardware", "corpus")}
    per_step, curve, scored = values.get("batch", 0) * values.get("model.context", 0), [], 0.0
    for line in metrics:
        if bits := line.get("bits_per_byte"):
            point = {"tokens": line["step"] * per_step, "seconds": line["seconds"] - start}
            curve.append(point | {"bits_per_byte": bits})
            tokens = min(values["val_tokens"], record.get("held_out_tokens", math.inf))
            # The same loss is logged per token and per byte, so their ratio gives the bytes.
            scored = line["val_loss"] * tokens / math.log(2) / bits
    return Result(
        name=str(folder),
        seed=values.get("seed", 0),
        settings=settings,
        chosen=chosen_settings(record, settings),
        parameters=record.get("parameters") or summary.get("parameters"),
        tokens=last["step"] * per_step,
        seconds=last["seconds"] - start,
        finished=summary.get("steps") == last["step"],  # a callback may end it before its plan
        curve=curve,
        held_out=record.get("held_out") or record.get("corpus"),  # format 1 has only the latter
        scored=scored,
    )


def chosen_settings(record: Record, settings: dict[str, Any]) -> set[str]:
    """What the user set. Format 1 does not say, so there it is all but the sizes left alone."""
    chosen = {"network", "optimizer", "recipe", *record.get("chosen", settings)} - MINOR
    for name in SIZES:
        with suppress(HeedError, KeyError):  # a variant of the user's own, or no plan yet
            default = getattr(ModelConfig(**record["settings"]["model"] | {name: None}), name)
            if settings[f"model.{name}"] == default:
                chosen.discard(f"model.{name}")
    return chosen


def same_text(one: Result, other: Result) -> bool:
    """Bytes, because two vocabularies score the same text in different numbers of tokens."""
    return one.held_out == other.held_out and math.isclose(one.scored, other.scored, rel_tol=1e-5)


def is_replica(run: Result, group: list[Result]) -> bool:
    """Only the seed differs. The same seed twice is kept apart: the code may have changed."""
    first, seeds = group[0], [other.seed for other in group]
    same = (run.settings, run.parameters) == (first.settings, first.parameters)
    return same and run.finished and first.finished and run.seed not in seeds


def differences(results: list[Result]) -> list[str]:
    """The settings worth a column: those chosen, and any more that it takes to tell rows apart."""

    def distinct(names: list[str]) -> int:
        return len({repr([run.settings.get(name) for name in names]) for run in results})

    names = dict.fromkeys(name for run in results for name in run.settings)
    chosen = {name for run in results for name in run.chosen}
    shown = [name for name in names if name in chosen and distinct([name]) > 1]
    for name in names:
        if distinct([*shown, name]) > distinct(shown):
            shown.append(name)
    return shown


def compare(*runs: Pathlike | Sequence[Pathlike]) -> list[Row]:
    """A row for each set of runs that differ only in seed; by held-out text, the best first."""
    names = [name for x in runs for name in ([x] if isinstance(x, str | os.PathLike) else x)]
    folders = {(path := Path(name).expanduser()).resolve(): path for name in names}
    if not folders:
        raise HeedError("name the runs to compare")
    groups: list[list[Result]] = []
    for run in map(read_result, folders.values()):
        if group := next((group for group in groups if is_replica(run, group)), None):
            group.append(run)
        else:
            groups.append([run])
    shown, rows = differences([group[0] for group in groups if group[0].held_out]), []
    texts: list[Result] = []  # a run for each held-out text
    for group in groups:
        first = group[0]
        text = next((n for n, other in enumerate(texts, 1) if same_text(first, other)), None)
        if first.curve and not text:
            texts.append(first)
            text = len(texts)
        best = [min(point["bits_per_byte"] for point in run.curve) for run in group if run.curve]
        row: Row = {
            "runs": [run.name for run in group],
            "seeds": [run.seed for run in group],
            "settings": {name: first.settings.get(name) for name in shown},
            "parameters": first.parameters,
            "tokens": round(statistics.fmean(run.tokens for run in group)),
            "seconds": statistics.fmean(run.seconds for run in group),
            "bits_per_byte": statistics.fmean(best) if best else None,
            "spread": statistics.stdev(best) if len(best) > 1 else None,
            "held_out": text,
            "finished": first.finished,
            "curves": [run.curve for run in group],
        }
        rows.append(row)
    return sorted(rows, key=lambda row: (row["held_out"] or math.inf, row["bits_per_byte"] or 0))


def cell(value: Any) -> str:
    if isinstance(value, list):
        value = " ".join(map(str, value)) or None
    return "-" if value is None else printable(str(value)).replace("\n", "\\n").replace("\t", "\\t")


def table(rows: list[Row], several_texts: bool) -> str:
    """Names come last, where a long or right-to-left one cannot displace the numbers."""
    lines = [["bits per byte", "parameters", "tokens", "seconds", *rows[0]["settings"], "runs"]]
    for row in rows:
        score = f"{row['bits_per_byte']:.3f}" if row["bits_per_byte"] else None
        if row["spread"] is not None:
            score = f"{score} ± {row['spread']:.3f}"
        counts = [row[name] and f"{row[name]:,.0f}" for name in ("parameters", "tokens")]
        runs = row["runs"] if row["finished"] else [*row["runs"], "(unfinished)"]
        values = [score, *counts, f"{row['seconds']:,.1f}", *row["settings"].values(), runs]
        lines.append([cell(value) for value in values])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    header, *body = ("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    sections: dict[int | None, list[str]] = {}
    for row, line in zip(rows, body, strict=True):
        title = f"\nheld-out text {row['held_out']}" if row["held_out"] else "\nnot scored yet"
        sections.setdefault(row["held_out"], [title] if several_texts else []).append(line)
    return "\n".join([header, *(line for section in sections.values() for line in section)])


def draw(rows: list[Row], texts: int, path: Path) -> None:
    """A pair of panels for each held-out text, a colour for each row and a line for each seed."""
    from matplotlib.figure import Figure

    figure = Figure((11, 4.5 * texts), layout="constrained")
    for text, panels in enumerate(figure.subplots(texts, 2, sharey="row", squeeze=False), 1):
        legend = []
        for index, row in enumerate(row for row in rows if row["held_out"] == text):
            style = {"color": f"C{index % 10}", "marker": ".x^s+"[index // 10 % 5]}
            for axes, unit in zip(panels, ("tokens", "seconds"), strict=True):
                for curve in row["curves"]:
                    bits = [point["bits_per_byte"] for point in curve]
                    (line,) = axes.plot([point[unit] for point in curve], bits, **style)
                axes.set(xlabel=unit, title=f"held-out text {text}" if texts > 1 else "")
            more = f" and {len(row['runs']) - 1} more" if row["runs"][1:] else ""
            legend.append((line, cell(row["runs"][0]) + more))
        panels[0].set(ylabel="bits per byte, held out")
        box = panels[1].legend(*zip(*legend, strict=True), loc="upper right", fontsize=8)
        box.set_in_layout(False)
        for label in box.get_texts():
            label.set_parse_math(False)
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=150)


def main(runs: list[str], out: str | None = None, as_json: bool = False) -> None:
    path = Path(out).expanduser() if out else None
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise HeedError(f"--out takes a .png, .svg or .pdf file, not {out}")
    if path and path.name == "loss.png" and is_run(path.parent):
        raise HeedError(f"{path} belongs to that run; give --out another name")
    rows = compare(runs)
    texts = max(row["held_out"] or 0 for row in rows)
    print(json.dumps(rows) if as_json else table(rows, texts > 1), flush=True)
    if texts > 1:
        notice(
            f"these runs were scored on {texts} different held-out texts, so they are ranked "
            "apart; train them with the same --val, scored whole, to compare them"
        )
    if path:
        if not texts:
            raise HeedError("no run has been scored yet, so there are no curves to draw")
        draw(rows, texts, path)
        notice(f"wrote {path}")
