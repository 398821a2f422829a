"""Where the child process begins. It is imported from its folder, before any package can be.

The interpreter starts with only the standard library on its path. Each other package is taken from
where the host found it, so neither the working directory nor an installed copy has a say.
"""

import os
import signal
import sys
from importlib.machinery import ModuleSpec, PathFinder

IGNORED_SIGNALS = [
    getattr(signal, name)
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2", "SIGBREAK")
    if hasattr(signal, name)
]
"""Terminals and service managers send these to every process, and the host still needs its child
while it shuts down."""


class _HostsPackages:
    def __init__(self, folders: list[str]) -> None:
        self._parents = {os.path.basename(folder): os.path.dirname(folder) for folder in folders}

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent = self._parents.get(name)
        return None if parent is None else PathFinder.find_spec(name, [parent])


def main() -> None:
    for number in IGNORED_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    host, descriptor, *dependencies = sys.argv[2:]
    sys.meta_path.insert(0, _HostsPackages(dependencies))
    # Our packages are entered without their `__init__`, which would import the whole library.
    folder = sys.path.pop()
    for name in ("coordinator.stores.sqlite", "coordinator.stores", "coordinator"):
        package = sys.modules[name] = type(sys)(name)
        package.__path__ = [folder]
        folder = os.path.dirname(folder)

    from coordinator.stores.sqlite.serving import serve

    serve(int(host), int(descriptor))
