"""Settings on disk: YAML files, presets, and the `config.yaml` of a run."""

import dataclasses
from pathlib import Path
from typing import Any

import yaml

from configs.messages import HeedError, first_line
from configs.options import Choices, checked, flatten, options
from configs.settings import Settings

FORMAT = 1
PRESETS = Path(__file__).parent


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        content = yaml.safe_load(path.read_bytes())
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


def read_record(run: Path) -> dict[str, Any]:
    """A run's config.yaml: `settings`, and once it has been planned, `corpus` and `hardware`."""
    if not is_run(run):
        raise HeedError(f"{run} is not a run folder: it has no config.yaml written by `heed train`")
    record = read_yaml(run / "config.yaml")
    if record.get("heed_format") != FORMAT:
        raise HeedError(
            f"{run} has run format {record.get('heed_format')} and this version of Heed reads "
            f"format {FORMAT}; upgrade Heed"
        )
    if not isinstance(record.get("settings"), dict):
        raise HeedError(f"{run / 'config.yaml'} is damaged: it has no settings")
    return record


def record_text(settings: Settings | Choices, **facts: Any) -> bytes:
    values = dataclasses.asdict(settings) if isinstance(settings, Settings) else settings
    record = {"heed_format": FORMAT, **facts, "settings": values}
    return yaml.safe_dump(record, sort_keys=False, allow_unicode=True, encoding="utf-8")


def stored_choices(values: dict[str, Any]) -> Choices:
    """Resolved settings as choices: without the vocabulary's size, and sizes that do not apply."""
    known = options(Settings)
    flat = {name: value for name, value in flatten(values).items() if name != "model.vocab"}
    unset = {name for name, field in known.items() if field.default == 0 < field.metadata["low"]}
    return checked(Settings, {k: v for k, v in flat.items() if v or k not in unset})


def read_config(name: str) -> Choices:
    """A YAML file, or a preset by name."""
    path = Path(name) if Path(name).is_file() else PRESETS / f"{name}.yaml"
    if not path.is_file():
        presets = ", ".join(sorted(preset.stem for preset in PRESETS.glob("*.yaml")))
        raise HeedError(f"--config {name} is no file, run or preset; the presets are {presets}")
    content = read_yaml(path)
    try:
        if "heed_format" in content:
            return stored_choices(content["settings"])
        return checked(Settings, content)
    except HeedError as error:
        raise HeedError(f"{path}: {error}") from None
