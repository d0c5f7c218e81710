"""What rank 0 writes while a run trains: metrics, validations, weights and the training state."""

import math
import time
from typing import Any

import torch

from configs.messages import notice
from model.inspection.heads import head_scores, rounded
from model.run import Run
from model.scoring import score
from model.training.module import Learner
from model.training.tracking import Tracker


class Recorder:
    def __init__(self, run: Run, learner: Learner, tracker: Tracker | None) -> None:
        self.run, self.learner, self.tracker = run, learner, tracker
        self.save_seconds = 0.0
        self.text = run.load_text()
        self.best = run.checkpoints().get("best", {}).get("bits_per_byte", math.inf)

    def log(self, values: dict[str, Any]) -> None:
        schedule = self.learner.schedule
        self.run.log({"step": schedule.step, "seconds": round(schedule.now(), 3)} | values)
        if self.tracker:
            self.tracker.log(schedule.step, values)

    def checkpoint(self, validate: bool, snapshot: bool, resumable: bool) -> None:
        """The state goes last: a crash before it only means that some steps are taken again."""
        learner, model = self.learner, self.learner.model
        step, names = learner.schedule.step, ["last"] if resumable else []
        if not torch.stack([weight.norm() for weight in model.parameters()]).isfinite().all():
            raise FloatingPointError
        facts: dict[str, Any] = {}
        if validate:
            with learner.trainer.precision_plugin.forward_context():
                result = score(model, *learner.corpus.held_out(learner.settings.val_tokens))
            if not math.isfinite(result.loss):
                raise FloatingPointError
            facts = {"val_loss": result.loss, "bits_per_byte": result.bits_per_byte}
            notice(f"step {step:,}: {result.bits_per_byte:.3f} bits per byte on held-out text")
            if result.bits_per_byte < self.best:
                self.best = result.bits_per_byte
                names.append("best")
        if validate or snapshot:
            self.log(facts | {"heads": rounded(head_scores(model, *self.text))})
        if snapshot:
            names.append(f"step-{step:06d}")
        began = time.monotonic()
        self.run.save_weights(names, model, step=step, **facts)
        if resumable:
            self.run.save_state(learner.state())
            self.save_seconds = time.monotonic() - began
