"""What is kept as text: YAML files, presets, and the `config.yaml` and metrics of a run."""

import json
from pathlib import Path
from typing import Any

import yaml

from checkpoints.migrate import FORMAT, upgraded
from common.files import damage_named, is_run, write
from common.messages import HeedError
from common.options import Choices, checked, flatten
from configs.settings import Settings

PRESETS = Path(__file__).parent

Record = dict[str, Any]  # a run's config.yaml; docs/runs.md lists its entries


def read_yaml(path: Path) -> Record:
    """A record of an earlier format comes back in today's."""
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise HeedError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise HeedError(f"{path} must hold settings as `name: value` lines")
    with damage_named(path, KeyError, TypeError, AttributeError):
        return upgraded(content) if "heed_format" in content else content


def read_record(run: Path) -> Record:
    """It has `settings`, and once the run has been planned, `corpus` and the rest."""
    if not is_run(run):
        raise HeedError(f"{run} is not a run folder: it has no config.yaml written by `heed train`")
    return read_yaml(run / "config.yaml")


def write_record(run: Path, record: Record) -> None:
    text = yaml.safe_dump({"heed_format": FORMAT} | record, sort_keys=False, allow_unicode=True)
    write(run / "config.yaml", text.encode())


def stored_choices(record: Record) -> Choices:
    values = flatten(record["settings"])
    values.pop("model.vocab", None)  # the tokenizer sets it
    return checked(Settings, values)


def scored_on(record: Record) -> str:
    return "held-out text" if record.get("unseen", True) else "training text"


def read_metrics(run: Path) -> list[dict]:
    path = run / "metrics.jsonl"
    if not path.exists():
        return []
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
    with damage_named(path):
        return stored_choices(content) if "heed_format" in content else checked(Settings, content)
