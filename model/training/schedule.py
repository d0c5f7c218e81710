"""How far a run has come, by steps or by the clock, and what follows from that."""

import statistics
import time
from collections import deque
from typing import Any

from configs.settings import Settings

DECAY = 0.95  # the share of the run over which the rate falls to zero
CLOSING_SECONDS = 0.8  # the sample, the plot and the interpreter's exit


class Schedule:
    def __init__(self, settings: Settings, saved: dict[str, Any], began: float) -> None:
        self.settings = settings
        self.step: int = saved.get("step", 0)
        self.trained: float = saved.get("trained", 0.0)  # seconds spent in steps
        self.seconds: float = saved.get("seconds", 0.0)  # all seconds, over every command
        self.origin = began - self.seconds
        self.tokens_per_step = settings.batch * settings.model.context
        self.saving = 0.0  # seconds that a checkpoint takes
        # Times of the latest steps. The zero outvotes the first, which warms up or compiles.
        self.recent = deque([0.0], maxlen=15)
        # A clock that ran out stays so, unless the run is given another budget.
        self.timed_out = bool(settings.minutes) and saved.get("timed_out") == settings.minutes
        self.progress = self.measure()

    def now(self) -> float:
        return time.monotonic() - self.origin

    def advance(self, seconds: float, spent: float) -> None:
        """One more step, which took `spent`, is done at `seconds`."""
        self.step, self.seconds, self.trained = self.step + 1, seconds, self.trained + spent
        self.recent.append(spent)
        self.progress = max(self.progress, self.measure())
        self.timed_out = self.progress >= 1 and self.step < self.settings.steps

    def measure(self) -> float:
        by_steps = self.step / self.settings.steps
        if not self.settings.minutes or not self.trained:
            return by_steps
        # The last validation costs a forward pass, about a third of a step, on one device.
        step_time = statistics.median_low(self.recent)
        devices = self.settings.ranks
        validating = step_time * devices * self.settings.val_tokens / self.tokens_per_step / 3
        closing = CLOSING_SECONDS + validating + 3 * self.saving
        left = 60 * self.settings.minutes - self.seconds - closing - step_time / 2
        if self.timed_out or left <= 0:
            return 1.0
        return max(by_steps, self.trained / (self.trained + left))

    def rate(self) -> float:
        return self.settings.lr * min(1.0, max(0.0, 1 - self.progress) / DECAY)

    def context(self) -> int:
        """Early on, nearby tokens are all that a model can use, so windows are cut into pieces."""
        settings, context = self.settings, self.settings.model.context
        if settings.compile or settings.init or settings.model.attention != "full" or context % 4:
            return context
        return context // (4 if self.progress < 0.35 else 2 if self.progress < 0.7 else 1)

    def state(self) -> dict[str, Any]:
        timed_out = self.settings.minutes if self.timed_out else None
        return {
            "step": self.step,
            "trained": self.trained,
            "seconds": self.now(),
            "timed_out": timed_out,
        }
