"""Run a test on trio's virtual time, so that deadlines and backoff cost nothing."""

import functools

import trio
import trio.testing

from coordinator.runtime import Runtime


class Inline(Runtime):
    """Without threads, so that time never jumps while a store call is under way."""

    def now(self):
        return 1e9 + trio.current_time()

    async def run_blocking(self, call, limiter):
        await trio.lowlevel.checkpoint()
        return call()

    async def run_in_store_thread(self, call, busy=False):
        return await self.run_blocking(call, None)


def on_virtual_time(test):
    @functools.wraps(test)
    def run(**fixtures):
        if "open_host" in fixtures:
            fixtures["open_host"] = functools.partial(fixtures["open_host"], runtime=Inline)
        clock = trio.testing.MockClock(autojump_threshold=0.02)
        trio.run(functools.partial(test, **fixtures), clock=clock)

    return run
