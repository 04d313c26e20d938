"""When to save."""

import time
from datetime import timedelta

DEFAULT_SAVE_EVERY = timedelta(minutes=10)


class SaveSchedule:
    """Due once `every` steps, or that much time, have passed since the last save."""

    def __init__(self, every: int | timedelta) -> None:
        self.every = every
        self.restart()

    def restart(self) -> None:
        self.steps = 0
        self.started = time.monotonic()

    def count_step(self) -> None:
        self.steps += 1

    @property
    def is_due(self) -> bool:
        if isinstance(self.every, timedelta):
            return time.monotonic() - self.started >= self.every.total_seconds()
        return self.steps >= self.every
