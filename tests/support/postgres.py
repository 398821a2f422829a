"""A PostgreSQL server of the tests' own, on loopback."""

import glob
import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

PASSWORD = "s3cret-pw"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def find_program(name):
    """Skips the test without it, except under .ci/run, which has installed it."""
    debian = sorted(glob.glob(f"/usr/lib/postgresql/*/bin/{name}") + glob.glob(f"/usr/sbin/{name}"))
    found = debian[-1] if debian else shutil.which(name)
    if found is None:
        import pytest

        stop = pytest.fail if os.environ.get("COORDINATOR_REQUIRE_POSTGRES") else pytest.skip
        stop(f"{name} is not installed; install Debian's postgresql and pgbouncer to run this")
    return found


class Server:
    # PostgreSQL refuses to run as root.
    user = "postgres" if os.geteuid() == 0 else None

    def __init__(self, folder):
        self.folder = folder
        self.port = free_port()
        self.url = f"postgresql://tests:{PASSWORD}@127.0.0.1:{self.port}/postgres"

    @classmethod
    @contextmanager
    def throwaway(cls, *initdb_options):
        find_program("initdb")
        with tempfile.TemporaryDirectory(prefix="coordinator-pg-") as folder:
            server = cls(Path(folder))
            if cls.user:
                shutil.chown(folder, cls.user)
            (server.folder / "password").write_text(PASSWORD)
            options = "-D data -U tests --pwfile password -A scram-sha-256 -E UTF8 --no-sync"
            server._run("initdb", *options.split(), *initdb_options)
            server.start()
            try:
                yield server
            finally:
                server.stop()

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self._run("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def stop(self):
        """As in a power cut: the next start recovers from the log."""
        self._run("pg_ctl", "-D", "data", "-m", "immediate", "-w", "stop")

    def restart(self):
        self.stop()
        self.start()

    def _run(self, program, *arguments):
        command = [find_program(program), *arguments]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, capture_output=True)
