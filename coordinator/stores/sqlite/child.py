"""One child process, as its host sees it."""

import os
import subprocess
import threading
from contextlib import suppress
from socket import SHUT_RDWR
from typing import Any

from coordinator.errors import StoreUnavailable
from coordinator.stores.sqlite import wire
from coordinator.stores.sqlite.launching import cannot_start, launch

_REAP_SECONDS = 1.0


class Child:
    def __init__(self) -> None:
        self._process, self._line = launch()
        self._host = os.getpid()
        self._turn = threading.Lock()  # a call that a host abandoned may still be under way

    @property
    def inherited(self) -> bool:
        """A fork of the host has a copy of this object, and must leave the process alone."""
        return self._host != os.getpid()

    @property
    def usable(self) -> bool:
        return self._line.fileno() >= 0 and not self.inherited

    def wait_until_started(self) -> None:
        try:
            self._exchange(b"")
        except StoreUnavailable:
            if (status := self._process.returncode) is not None and status >= 0:
                why = f"it exited with status {status}; standard error may say why"
                raise cannot_start(why) from None
            raise

    def call(self, name: str, *arguments: object) -> Any:
        """Call a method of `serving.Calls`. If the process dies, it may or may not have acted."""
        answer = self._exchange(wire.encode((name, arguments)))
        if isinstance(answer, Exception):
            raise answer
        return answer

    def _exchange(self, request: bytes) -> Any:
        with self._turn:
            try:
                if request:
                    wire.send(self._line, request)
                return wire.receive(self._line)
            except OSError:
                self.stop()
                status = self._process.returncode
                raise StoreUnavailable(f"the SQLite process ended with status {status}") from None
            except BaseException:
                self.stop()  # or its answer would be taken for that of the next call
                raise

    def interrupt(self) -> None:
        """SQLite undoes an unfinished commit, and a process that hangs may hold the file's lock."""
        if self.usable:
            self._process.kill()
            with suppress(OSError):  # a process that waits for a hung disk is slow to die
                self._line.shutdown(SHUT_RDWR)

    def stop(self) -> None:
        """End the process, and reap it."""
        if not self.usable:
            return
        self.interrupt()
        try:
            self._process.wait(_REAP_SECONDS)
        except subprocess.TimeoutExpired:
            self.reap_later()
        self._line.close()

    def reap_later(self) -> None:
        def reap() -> None:
            with self._line:
                self._process.wait()

        threading.Thread(target=reap, name="reap", daemon=True).start()
