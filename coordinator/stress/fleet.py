"""Worker processes as the driver sees them. One that is killed is replaced."""

import itertools
import os
import random
import signal
import socket
import sys
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager, suppress

import anyio
from anyio.abc import Process, UNIXSocketStream

from coordinator import CoordinatorError
from coordinator.stress.calls import Answer, Call, Measure, Outcome
from coordinator.stress.channel import FROM_WORKER, Channel, Request, Response, Start
from coordinator.stress.plan import Plan
from coordinator.stress.station import Notify


class Worker:
    def __init__(self, plan: Plan, notify: Notify) -> None:
        self._plan = plan
        self._notify = notify
        self._numbers = itertools.count()
        self._waiting: dict[int, anyio.Event] = {}
        self._answers: dict[int, Answer] = {}
        self._started = anyio.Event()
        self._died = anyio.Event()
        self._process: Process
        self._channel: Channel
        self._killed = False

    async def perform(self, call: Call) -> Answer:
        while not self._started.is_set():
            await self._started.wait()
        number, answered = next(self._numbers), anyio.Event()
        self._waiting[number] = answered
        self._channel.send(Request(number, call))
        await answered.wait()
        return self._answers.pop(number, None) or Answer(Outcome.UNKNOWN, error="the worker died")

    async def ready(self) -> None:
        await self.perform(Measure())

    async def kill(self) -> None:
        """With its SQLite child, which may be in the middle of a commit."""
        self._killed, death = True, self._died
        self._signal_group(signal.SIGKILL)
        await death.wait()

    async def pause(self, seconds: float) -> None:
        self._signal_group(signal.SIGSTOP)
        try:
            await anyio.sleep(seconds)
        finally:
            self._signal_group(signal.SIGCONT)

    def _signal_group(self, number: signal.Signals) -> None:
        with suppress(ProcessLookupError, PermissionError):  # macOS, for a group that has ended
            os.killpg(self._process.pid, number)

    async def run(self) -> None:
        while True:
            await self._live_once()
            if not self._killed:
                raise CoordinatorError("a worker process ended by itself")
            self._killed = False

    async def _live_once(self) -> None:
        ours, theirs = socket.socketpair()
        async with await UNIXSocketStream.from_socket(ours) as stream:
            with theirs:
                self._process = await anyio.open_process(
                    [sys.executable, "-m", "coordinator.stress.worker", self._plan.backend],
                    stdin=theirs.fileno(),
                    stdout=None,
                    stderr=None,
                    start_new_session=True,  # so that Ctrl-C reaches only the driver
                )
            async with self._process, anyio.create_task_group() as tasks:
                self._channel = Channel(stream)
                self._channel.send(Start(self._plan, random.getrandbits(62)))
                tasks.start_soon(self._channel.transmit)
                try:
                    await self._listen()
                except BaseException:
                    self._signal_group(signal.SIGKILL)  # a paused child would not end by itself
                    raise
                tasks.cancel_scope.cancel()

    async def _listen(self) -> None:
        self._started.set()
        async with aclosing(self._channel.receive(FROM_WORKER)) as messages:
            async for message in messages:
                if isinstance(message, Response):
                    self._answers[message.number] = message.answer
                    self._waiting.pop(message.number).set()
                else:
                    self._notify(message)
        self._died.set()
        self._started, self._died = anyio.Event(), anyio.Event()
        while self._waiting:
            self._waiting.popitem()[1].set()


@asynccontextmanager
async def open_fleet(plan: Plan, notify: Notify) -> AsyncIterator[list[Worker]]:
    """On leaving, the workers are killed: what they acknowledged must be on disk already."""
    workers = [Worker(plan, notify) for _ in range(plan.workers)]
    async with anyio.create_task_group() as tasks:
        for worker in workers:
            tasks.start_soon(worker.run)
        for worker in workers:
            await worker.ready()
        yield workers
        tasks.cancel_scope.cancel()
