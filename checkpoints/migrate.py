"""Runs of earlier formats, turned into today's as they are read. No other file knows of them."""

from common.messages import HeedError

FORMAT = 3
ADAM_BETAS = {1: [0.8, 0.95], 2: [0.7, 0.99]}  # by the format that the run began in
ADAM_NAMES = {"mean": "exp_avg", "square": "exp_avg_sq", "count": "step"}  # format 1's, and ours
ZERO_FOR_UNSET = {"vocab", "save_every", "window", "global_tokens", "stride"}  # in format 1


def upgraded(record: dict) -> dict:
    version = record.pop("heed_format")
    if version not in range(1, FORMAT + 1):
        raise HeedError(f"it has run format {version}, and this Heed reads {FORMAT}; upgrade Heed")
    settings = record["settings"]
    if version == 1 and "corpus" in record:
        settings |= {"aids": False, "echo": 0.0, "lines": False}
        for name in ("column", "val"):  # it took one of each
            settings[name] = [settings[name]] if settings.get(name) else []
        for values in (settings, settings["model"]):
            values |= {name: values[name] or None for name in values.keys() & ZERO_FOR_UNSET}
    if version < FORMAT and "corpus" in record:
        settings |= {"copying": False, "bpe_dropout": 0.0}  # --copying used to set weights by hand
        record["adam_betas"] = ADAM_BETAS[settings.pop("recipe", 1)]
        record["step_tokens"] = settings["batch"] * settings["model"]["context"]
        record["earlier"] = record.pop("split", {}).get("earlier", [])
        record["needs_its_tokens"] = True  # today's split would hold out other text
        record.setdefault("held_out", record["corpus"])
        record.setdefault("held_out_tokens", settings["val_tokens"])
        record.pop("chosen", None)
        if heads := [f"{layer}.{head}" for layer, head in record.pop("pinned", [])]:
            record["note"] = (
                f"Heed 0.2.0 set these heads by hand, before training: {', '.join(heads)}"
            )
    return {"heed_format": FORMAT} | record


def upgrade_optimizer(saved: dict, record: dict) -> None:
    """Fill in, in place, what the state of our optimizer now carries."""
    if "optimizer" in record or "adam_betas" not in record:
        return
    for group in saved["param_groups"]:
        group |= {"betas": record["adam_betas"], "eps": 1e-10, "fused": True}
        if "rate" in group:  # format 1 has other names for the same numbers
            group["initial_lr"] = record["settings"]["lr"] * group.pop("rate")
            group["weight_decay"] = group.pop("decay")
    for index, values in saved["state"].items():
        renamed = {ADAM_NAMES.get(key, key): values[key] for key in values}
        saved["state"][index] = {"step": 0} | renamed
