"""One clock for a host and the simulated prompt cache."""

from coordinator.runtime import Runtime


class Clock:
    now = 1_800_000_000.0

    def __call__(self):
        return self.now

    @property
    def runtime(self):
        return type("OnTheClock", (Runtime,), {"now": lambda _: self.now})
