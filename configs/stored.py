"""What is kept as text: YAML files, presets, and the `config.yaml` and metrics of a run."""

import dataclasses
import json
from pathlib import Path
from typing import Any

import yaml

from common.files import damage_named, write
from common.messages import HeedError, first_line
from common.options import Choices, checked, flatten
from configs.settings import Settings

FORMAT = 2
PRESETS = Path(__file__).parent
FIXED = ("recipe", "model.vocab")  # stored with the settings, but never chosen

Record = dict[str, Any]  # a run's config.yaml; docs/runs.md lists its entries


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.load(path.read_bytes(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    except yaml.YAMLError as error:
        mark = getattr(error, "problem_mark", None)
        where = f", line {mark.line + 1}" if mark else ""
        problem = getattr(error, "problem", None) or first_line(error)
        raise HeedError(f"{path}{where} is not valid YAML: {problem}") from None
    if not isinstance(content, dict | None):
        raise HeedError(f"{path} must hold settings as `name: value` lines")
    return content or {}


def is_run(folder: Path) -> bool:
    try:
        return b"heed_format:" in (folder / "config.yaml").read_bytes()
    except OSError:
        return False


def read_record(run: Path) -> Record:
    """It has `settings`, and once the run has been planned, `corpus` and the rest."""
    if not is_run(run):
        raise HeedError(f"{run} is not a run folder: it has no config.yaml written by `heed train`")
    return upgraded(read_yaml(run / "config.yaml"), run / "config.yaml")


def upgraded(record: Record, path: Path) -> Record:
    if record.get("heed_format") not in (1, FORMAT):
        raise HeedError(
            f"{path} has run format {record.get('heed_format')} and this version of Heed reads "
            f"formats 1 and {FORMAT}; upgrade Heed"
        )
    if not isinstance(record.get("settings"), dict):
        raise HeedError(f"{path} is damaged: it has no settings")
    if record["heed_format"] == 1 and "corpus" in record:
        settings = record["settings"]
        settings |= {"recipe": 1, "aids": False, "copying": False, "echo": 0.0, "lines": False}
        for name in ("column", "val"):  # it took one of each
            settings[name] = [settings[name]] if settings.get(name) else []
        for values in (settings, settings.get("model", {})):  # it wrote 0 for "not chosen"
            unset = values.keys() & {"vocab", "save_every", "window", "global_tokens", "stride"}
            values |= {name: values[name] or None for name in unset}
    return record


def write_record(run: Path, settings: Settings | Choices, **entries: Any) -> None:
    values = dataclasses.asdict(settings) if isinstance(settings, Settings) else settings
    record = {"heed_format": FORMAT, **entries, "settings": values}
    text = yaml.safe_dump(record, sort_keys=False, allow_unicode=True, encoding="utf-8")
    write(run / "config.yaml", text)


def stored_choices(record: Record) -> Choices:
    values = flatten(record["settings"])
    return checked(Settings, {name: value for name, value in values.items() if name not in FIXED})


def read_settings(run: Path) -> Settings:
    record = read_record(run)
    if "corpus" not in record:
        raise HeedError(f"{run} has not started to train yet")
    values = flatten(record["settings"])
    with damage_named(run / "config.yaml", KeyError, TypeError, ValueError):
        return Settings.of(stored_choices(record) | {name: int(values[name]) for name in FIXED})


def read_metrics(run: Path) -> list[dict[str, Any]]:
    path = run / "metrics.jsonl"
    with damage_named(path, ValueError):
        *whole, _unfinished = path.read_bytes().split(b"\n")
        return [json.loads(line) for line in whole]


def read_config(name: str) -> Choices:
    """A YAML file, or a preset by name."""
    path = Path(name) if Path(name).is_file() else PRESETS / f"{name}.yaml"
    if not path.is_file():
        presets = ", ".join(sorted(preset.stem for preset in PRESETS.glob("*.yaml")))
        raise HeedError(f"--config {name} is no file, run or preset; the presets are {presets}")
    content = read_yaml(path)
    record = upgraded(content, path) if "heed_format" in content else None
    try:
        return stored_choices(record) if record else checked(Settings, content)
    except HeedError as error:
        raise HeedError(f"{path}: {error}") from None
