"""How far a run has come, by steps or by the clock, and the learning rate that follows."""

import time
from typing import Any

from configs.settings import Settings

DECAY = 0.95  # the share of the run over which the rate falls to zero
CLOSING_SECONDS = 1.0  # the sample, the plot and the interpreter's exit


class Schedule:
    def __init__(self, settings: Settings, saved: dict[str, Any], began: float) -> None:
        self.settings = settings
        self.step: int = saved.get("step", 0)
        self.trained: float = saved.get("trained", 0.0)  # seconds, less start-up and compiling
        self.origin = began - saved.get("seconds", 0.0)
        self.seconds = self.now()  # at the last step, counted over every command
        self.warm = False  # a command's first step warms up or compiles
        self.saving = 0.0  # seconds that a checkpoint takes
        self.signal = 0  # the one that stops the run
        # A clock that ran out stays so, unless the run is given another budget.
        timed_out = settings.minutes and saved.get("timed_out") == settings.minutes
        self.progress = 1.0 if timed_out else self.measure()

    def now(self) -> float:
        return time.monotonic() - self.origin

    @property
    def done(self) -> bool:
        return self.progress >= 1

    def advance(self) -> None:
        """All time between steps counts, so it does not matter where the host waits for a GPU."""
        now = self.now()
        if self.warm:
            self.trained += now - self.seconds
        self.step += 1
        self.seconds = now
        self.warm = True
        self.progress = max(self.progress, self.measure())

    def measure(self) -> float:
        settings = self.settings
        by_steps = self.step / settings.steps
        if not settings.minutes or not self.step:
            return by_steps
        # The last validation is a forward pass, about a third of training on as many tokens.
        validation_steps = settings.val_tokens / (settings.batch * settings.model.context) / 3
        closing = (validation_steps + 0.5) * self.trained / self.step + self.saving
        left = 60 * settings.minutes - self.seconds - closing - CLOSING_SECONDS
        return max(by_steps, self.trained / (self.trained + left)) if left > 0 else 1.0

    def rate(self) -> float:
        """As a share of the first learning rate."""
        return min(1.0, max(0.0, 1 - self.progress) / DECAY)

    def state(self) -> dict[str, Any]:
        timed_out = self.done and self.step < self.settings.steps and self.settings.minutes
        clock = {"trained": self.trained, "seconds": self.now(), "timed_out": timed_out}
        return clock | {"step": self.step}
