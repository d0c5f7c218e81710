"""How far a run has come, by steps or by the clock; the learning rate that follows; its end."""

import time

from checkpoints.run import State
from configs.settings import Settings

DECAY = 0.95  # the share of the run over which the rate falls to zero
# After its last validation a run saves, reloads its best weights, samples, plots and exits.
CLOSING_SECONDS = 1.0
CLOSING_PARAMETERS = 1e7  # each this many add a second


class Schedule:
    def __init__(self, settings: Settings, state: State, began: float, parameters: int) -> None:
        self.settings = settings
        self.step = state.step
        self.trained = state.trained
        self.seconds = state.seconds  # at the last step
        self.origin = began - self.seconds
        self.closing = CLOSING_SECONDS + parameters / CLOSING_PARAMETERS
        self.warm = False  # a command's first step warms up or compiles
        self.signal = 0  # the one that stops the run
        # A clock that ran out stays so, unless the run is given another budget.
        timed_out = settings.minutes and state.timed_out == settings.minutes
        self.progress = 1.0 if timed_out else self.measure()

    def now(self) -> float:
        return time.monotonic() - self.origin

    @property
    def done(self) -> bool:
        return self.progress >= 1

    def every(self, steps: int | None) -> bool:
        return steps is not None and self.step % steps == 0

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
        step_seconds = self.trained / max(1, self.step - 1)
        closing = self.closing + (validation_steps + 0.5) * step_seconds
        left = 60 * settings.minutes - self.now() - closing
        return max(by_steps, self.trained / (self.trained + left)) if left > 0 else 1.0

    def rate(self) -> float:
        """As a share of the first learning rate."""
        return min(1.0, max(0.0, 1 - self.progress) / DECAY)

    def state(self) -> State:
        timed_out = self.done and self.step < self.settings.steps
        minutes = self.settings.minutes if timed_out else None
        return State(self.step, self.now(), self.trained, minutes)
