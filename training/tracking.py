"""Weights & Biases. Without --wandb it is never imported."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict

from lightning.pytorch.loggers import WandbLogger

from common.files import write
from common.machine import is_leader
from common.messages import HeedError, first_line
from training.job import Job


def check_login() -> None:
    """Before any work, and without wandb's prompt, which waits for ever."""
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    offline = wandb.setup().settings.mode in ("offline", "dryrun", "disabled")
    if not offline and not wandb.login(prompt=False, verify=False):
        raise HeedError("--wandb needs a login: run `wandb login`, or set WANDB_MODE=offline")


@contextmanager
def tracking(job: Job) -> Iterator[list[WandbLogger]]:
    """With --wandb, one logger, whose run ends as failed if training does."""
    if not (job.settings.wandb and is_leader()):
        yield []
        return
    import wandb

    folder = job.run.folder
    identity = folder / "wandb-id.txt"  # kept, so that a resumed run goes on in the same charts
    if not identity.exists():
        write(identity, secrets.token_hex(6).encode())
    project = os.environ.get("WANDB_PROJECT", "heed")
    logger = WandbLogger(folder.name, folder, id=identity.read_text("utf-8"), project=project)
    try:
        logger.experiment.config.update(asdict(job.settings), allow_val_change=True)
    except wandb.Error as error:
        raise HeedError(f"cannot reach W&B ({first_line(error)}); try WANDB_MODE=offline") from None
    with logger.experiment:
        yield [logger]
