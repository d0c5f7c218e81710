"""What a run says of itself, in config.yaml and metrics.jsonl. Reading that needs no torch."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from pathlib import Path

import yaml

from checkpoints.migrate import FORMAT, upgraded
from common.files import damage_named, is_run, write
from common.messages import HeedError
from common.options import Choices, checked, flatten
from configs import Settings, settings_from

ROUNDING = 1e-4  # the share by which a probe may differ from one CPU to another


@dataclass(frozen=True)
class Record:
    """A run's config.yaml; docs/runs.md explains each entry."""

    # Until the run is planned it has only these two, and the values are those that were chosen.
    values: Choices = field(default_factory=dict)  # every setting, by its dotted name
    config: str | None = None  # the run that --config names
    chosen: Sequence[str] = ()  # the settings that the user gave; the plan gave the others
    # The text.
    corpus: str = ""
    held_out: str = ""
    files: str = ""
    unseen: bool = True
    tokens: str = ""
    vocabulary: str = ""
    held_out_tokens: int = 0
    step_tokens: float = 0
    # What trains on it.
    hardware: str = ""
    parameters: int = 0
    aids: Sequence[str] = ()
    probe: Sequence[float] = ()  # what the network computes from fixed weights
    network: str | None = None
    optimizer: str | None = None
    # Of a fine-tune's base model.
    base: str = ""
    context: int = 0
    earlier: Sequence[str] = ()
    # Of a run that began in an earlier format.
    note: str = ""
    adam_betas: Sequence[float] = ()
    needs_its_tokens: bool = False

    @property
    def planned(self) -> bool:
        return bool(self.corpus)

    @cached_property
    def settings(self) -> Settings:
        """Made on demand, since they may name a variant that this process lacks."""
        return settings_from(self.values)

    @property
    def scored_on(self) -> str:
        return "held-out text" if self.unseen else "training text"

    def computes(self, probe: Sequence[float]) -> bool:
        """Is this the probe of the run's network? A run of an earlier format cannot tell."""
        return bool(self.probe) and math.dist(self.probe, probe) <= ROUNDING * math.hypot(*probe)


def read_yaml(path: Path) -> dict:
    try:
        content = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise HeedError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(content, dict):
        raise HeedError(f"{path} must hold settings as `name: value` lines")
    return content


def as_record(content: dict) -> Record:
    """One of an earlier format comes back in today's."""
    content = upgraded(content)
    stored = flatten(content["settings"])
    vocab = {"model.vocab": stored.pop("model.vocab")} if "corpus" in content else {}  # no flag
    entries = {each.name: content[each.name] for each in fields(Record) if each.name in content}
    return Record(checked(Settings, stored) | vocab, **entries)


def read_record(run: Path) -> Record:
    if not is_run(run):
        raise HeedError(f"{run} is not a run folder: it has no config.yaml written by `heed train`")
    path = run / "config.yaml"
    content = read_yaml(path)
    with damage_named(path, KeyError, TypeError, AttributeError):
        return as_record(content)


def write_record(run: Path, record: Record) -> None:
    """An entry that has its default is left out."""
    defaults = asdict(Record())
    content = {name: value for name, value in asdict(record).items() if value != defaults[name]}
    values = content.pop("values", {})
    content["settings"] = asdict(record.settings) if record.planned else values
    text = yaml.safe_dump({"heed_format": FORMAT} | content, sort_keys=False, allow_unicode=True)
    write(run / "config.yaml", text.encode())


def read_metrics(run: Path) -> list[dict]:
    path = run / "metrics.jsonl"
    if not path.exists():
        return []
    with damage_named(path, ValueError):
        *whole, _unfinished = path.read_bytes().split(b"\n")
        return [json.loads(line) for line in whole]
