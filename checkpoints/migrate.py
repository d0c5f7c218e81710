"""Runs of earlier formats, turned into today's as they are read. No other file knows of them."""

from collections.abc import Sequence

from common.messages import HeedError
from common.options import flatten
from model.config import usual_feed_forward

FORMAT = 4
ADAM_BETAS = {1: [0.8, 0.95], 2: [0.7, 0.99]}  # by the format that the run began in
ADAM_NAMES = {"mean": "exp_avg", "square": "exp_avg_sq", "count": "step"}  # format 1's, and ours
ZERO_FOR_UNSET = {"vocab", "save_every", "window", "global_tokens", "stride"}  # in format 1


def upgraded(record: dict) -> dict:
    version = record["heed_format"]
    if version not in range(1, FORMAT + 1):
        raise HeedError(f"it has run format {version}, and this Heed reads {FORMAT}; upgrade Heed")
    if "corpus" in record:  # or it was never planned, and holds only the flags
        for upgrade in [from_1, from_2, from_3][version - 1 :]:
            upgrade(record, record["settings"])
    return record


def from_1(record: dict, settings: dict) -> None:
    settings |= {"aids": False, "echo": 0.0, "lines": False}
    for name in ("column", "val"):  # it took one of each
        settings[name] = [settings[name]] if settings.get(name) else []
    for values in (settings, settings["model"]):
        values |= {name: values[name] or None for name in values.keys() & ZERO_FOR_UNSET}


def from_2(record: dict, settings: dict) -> None:
    # Its --copying set weights by hand. Only --echo stands for a drill.
    settings |= {"copying": bool(settings["echo"]), "bpe_dropout": 0.0}
    record["adam_betas"] = ADAM_BETAS[settings.pop("recipe", 1)]
    record["step_tokens"] = settings["batch"] * settings["model"]["context"]
    record["earlier"] = record.pop("split", {}).get("earlier", [])
    record.setdefault("held_out", record["corpus"])
    record.setdefault("held_out_tokens", settings["val_tokens"])
    if heads := [f"{layer}.{head}" for layer, head in record.pop("pinned", [])]:
        record["note"] = f"Heed 0.2.0 set these heads by hand, before training: {', '.join(heads)}"


def from_3(record: dict, settings: dict) -> None:
    """A value counts as chosen, unless it merely follows from another."""
    record["needs_its_tokens"] = True  # the same files would now give others
    values = flatten(settings)
    following = {
        "val_tokens": record["held_out_tokens"],
        "model.vocab": values["model.vocab"],
        "model.kv_heads": values["model.heads"],
        "model.key_dim": values["model.width"] / values["model.heads"],
        "model.value_dim": values["model.key_dim"],
        "model.feed_forward": usual_feed_forward(values["model.width"]),
        "model.tied": values["copying"],
    }
    record["chosen"] = [name for name in values if values[name] not in (None, following.get(name))]


def upgrade_optimizer(saved: dict, betas: Sequence[float], lr: float) -> None:
    """Fill in, in place, what the state of our optimizer has carried since format 3."""
    for group in saved["param_groups"]:
        group |= {"betas": betas, "eps": 1e-10, "fused": True}
        if "rate" in group:  # format 1 has other names for the same numbers
            group["initial_lr"] = lr * group.pop("rate")
            group["weight_decay"] = group.pop("decay")
    for index, values in saved["state"].items():
        renamed = {ADAM_NAMES.get(key, key): values[key] for key in values}
        saved["state"][index] = {"step": 0} | renamed
