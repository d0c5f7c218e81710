"""Weights & Biases, through Lightning's logger. wandb is imported only when it is asked for."""

import dataclasses
import os
import secrets
from pathlib import Path
from typing import Any

from configs.messages import HeedError, first_line
from configs.settings import Settings
from data.files import write


def check_login() -> None:
    """Before any work, and without wandb's prompt, which waits for ever."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    if wandb.setup().settings.mode in ("offline", "dryrun", "disabled"):
        return
    if not wandb.login(prompt=False, verify=False):
        raise HeedError("--wandb needs a login: run `wandb login`, or set WANDB_MODE=offline")


class Tracker:
    def __init__(self, folder: Path, settings: Settings) -> None:
        import wandb
        from lightning.pytorch.loggers import WandbLogger

        identity = folder / "wandb-id.txt"  # kept, so that a resumed run goes on in the same charts
        if not identity.exists():
            write(identity, secrets.token_hex(6).encode())
        project = os.environ.get("WANDB_PROJECT", "heed")
        self.logger = WandbLogger(
            folder.name, folder, id=identity.read_text("utf-8"), project=project
        )
        try:
            self.logger.experiment.config.update(
                dataclasses.asdict(settings), allow_val_change=True
            )
        except wandb.Error as error:
            raise HeedError(
                f"cannot reach W&B ({first_line(error)}); try WANDB_MODE=offline"
            ) from None

    def log(self, step: int, values: dict[str, Any]) -> None:
        flat = {name: value for name, value in values.items() if name != "heads"}
        for role, scores in values.get("heads", {}).items():
            flat[f"heads/{role}"] = max(map(max, scores))
        self.logger.log_metrics(flat, step)

    def log_sample(self, step: int, text: str) -> None:
        self.logger.log_text("sample", ["text"], [[text]], step=step)

    def close(self) -> None:
        self.logger.experiment.finish()
