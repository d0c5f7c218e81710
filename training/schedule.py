"""How far a run has come, by steps or by the clock, and what follows from that."""

import statistics
import time
from collections import deque
from typing import Any

from common.messages import HeedError
from common.options import Choices
from configs.settings import Settings
from configs.stored import Record

DECAY = 0.95  # the share of the run over which the rate falls to zero
CLOSING_SECONDS = 0.8  # the sample, the plot and the interpreter's exit


class Schedule:
    def __init__(self, settings: Settings, saved: dict[str, Any], began: float) -> None:
        self.settings = settings
        self.step: int = saved.get("step", 0)
        self.trained: float = saved.get("trained", 0.0)  # seconds spent in steps
        self.origin = began - saved.get("seconds", 0.0)
        self.seconds = self.now()  # all seconds, over every command
        self.tokens_per_step = settings.batch * settings.model.context
        self.saving = 0.0  # seconds that a checkpoint takes
        self.recent: deque[float] = deque(maxlen=15)  # times of the latest steps
        # A clock that ran out stays so, unless the run is given another budget.
        self.timed_out = bool(settings.minutes) and saved.get("timed_out") == settings.minutes
        self.progress = self.measure()

    def check_budget(self, flags: Choices, record: Record) -> None:
        """Refuse a new budget that the run has already spent."""
        if self.step > flags.get("steps", self.step):
            raise HeedError(
                f"this run is already at step {self.step}; give more --steps to extend it"
            )
        stored = record["settings"]["minutes"]
        if flags.get("minutes", stored) != stored and self.seconds_left() <= 0 and self.step:
            longer = self.seconds / 60 + flags["minutes"]
            raise HeedError(
                f"this run has already used {self.seconds:,.0f} s, and --minutes counts it all; "
                f"to add what you asked for, give --minutes {longer:.1f}"
            )

    def now(self) -> float:
        return time.monotonic() - self.origin

    @property
    def done(self) -> bool:
        return self.progress >= 1

    @property
    def validates(self) -> bool:
        return self.done or self.step % self.settings.eval_every == 0

    def advance(self, seconds: float, spent: float) -> None:
        """One more step, which took `spent`, is done at `seconds`."""
        spent = spent if self.recent else 0.0  # a command's first step warms up or compiles
        self.step, self.seconds, self.trained = self.step + 1, seconds, self.trained + spent
        self.recent.append(spent)
        self.progress = max(self.progress, self.measure())
        self.timed_out = self.done and self.step < self.settings.steps

    def seconds_left(self) -> float:
        """For steps, once the run's closing work is set aside."""
        step_time = statistics.median_low(self.recent or [0.0])
        # The last validation costs a forward pass, about a third of a step.
        validating = step_time * self.settings.val_tokens / self.tokens_per_step / 3
        closing = CLOSING_SECONDS + validating + 3 * self.saving + step_time / 2
        return 60 * (self.settings.minutes or 0) - self.seconds - closing

    def measure(self) -> float:
        by_steps = self.step / self.settings.steps
        if not self.settings.minutes or not self.step:
            return by_steps
        if self.timed_out or (left := self.seconds_left()) <= 0:
            return 1.0
        return max(by_steps, self.trained / (self.trained + left))

    def rate(self) -> float:
        """As a share of the first learning rate."""
        return min(1.0, max(0.0, 1 - self.progress) / DECAY)

    def context(self) -> int:
        """A run that 0.1.0 began goes on cutting its early windows into pieces."""
        settings, context = self.settings, self.settings.model.context
        grows = settings.recipe == 1 and settings.model.attention == "full"
        if not grows or settings.compile or settings.init or context % 4:
            return context
        return context // (4 if self.progress < 0.35 else 2 if self.progress < 0.7 else 1)

    def state(self) -> dict[str, Any]:
        clock = {"trained": self.trained, "seconds": self.now()}
        timed_out = self.settings.minutes if self.timed_out else None
        return clock | {"step": self.step, "timed_out": timed_out}
