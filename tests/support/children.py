"""Let one SQLite process serve one host after another.

Nearly every test opens a host, and to start its process takes longer than most tests do. Only a
process that has closed its file cleanly is used again, and it is otherwise the library's own.
"""

from contextlib import suppress

from coordinator.stores.sqlite.child import Child

_idle = []


class _Reusable(Child):
    _has_started = _has_closed_its_file = False

    def wait_until_started(self):
        if not self._has_started:
            super().wait_until_started()
            self._has_started = True

    def call(self, name, *arguments):
        self._has_closed_its_file = False
        answer = super().call(name, *arguments)
        self._has_closed_its_file = name == "close" and answer
        return answer

    def interrupt(self):
        self._has_closed_its_file = False
        super().interrupt()

    def stop(self):
        if self._has_closed_its_file and self.usable:
            self._has_closed_its_file = False
            _idle.append(self)
        else:
            super().stop()


def idle_or_new_child():
    with suppress(IndexError):  # hosts open in threads, so the list may empty at any moment
        while not (child := _idle.pop()).usable or child._process.poll() is not None:
            child.stop()
        return child
    return _Reusable()


def stop_idle_children():
    while _idle:
        _idle.pop().stop()
