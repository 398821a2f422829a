"""Start a child process: which interpreter, with which packages, and deaf to which signals."""

import errno
import os
import re
import signal
import socket
import subprocess
import sys

import apsw
import msgspec

from coordinator.errors import StoreError, StoreUnavailable
from coordinator.stores.sqlite.child_main import IGNORED_SIGNALS

_PROGRAM = "import sys; sys.path.append(sys.argv[1]); import child_main; child_main.main()"
_FOLDER = os.path.dirname(os.path.abspath(__file__))
_DEPENDENCIES = [os.path.abspath(package.__path__[0]) for package in (apsw, msgspec)]
_SHORTAGES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE)


def launch() -> tuple["subprocess.Popen[bytes]", socket.socket]:
    """The process, and our end of the socket that it serves."""
    interpreter = _interpreter()
    try:
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                ours.setblocking(True)
                return _spawn(interpreter, theirs), ours
            except BaseException:
                ours.close()
                raise
    except OSError as error:
        if error.errno in _SHORTAGES:
            raise StoreUnavailable(f"cannot start the SQLite process: {error.strerror}") from None
        raise cannot_start(f"{interpreter}: {error.strerror}") from None


def cannot_start(why: str) -> StoreError:
    version = "{}.{}".format(*sys.version_info)
    return StoreError(
        f"a SQLite file is opened by a Python process of its own, which cannot be started ({why}); "
        f"give the path of a Python {version} interpreter to multiprocessing.set_executable(), "
        "or use PostgreSQL"
    )


def _interpreter() -> str:
    """In a frozen or embedded program, `sys.executable` is the program, which must not rerun."""
    from multiprocessing.spawn import get_executable  # late, as importing it fixes its default

    path = os.fsdecode(get_executable() or "")
    if not path:
        raise cannot_start("sys.executable is empty")
    names = os.path.basename(path) + os.path.basename(os.path.realpath(path))
    frozen = getattr(sys, "frozen", False) and path == sys.executable
    if frozen or not re.search("python|pypy", names, re.IGNORECASE):
        raise cannot_start(f"{path} is not a Python interpreter")
    return path


def _spawn(interpreter: str, theirs: socket.socket) -> "subprocess.Popen[bytes]":
    # -P and -S leave out the working directory, site-packages and any `sitecustomize`.
    command = [interpreter, "-P", "-S"]
    command += ["-E"] * bool(sys.flags.ignore_environment) + ["-B"] * sys.dont_write_bytecode
    command += ["-c", _PROGRAM, _FOLDER, str(os.getpid()), str(theirs.fileno()), *_DEPENDENCIES]
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    null = subprocess.DEVNULL
    if sys.platform == "win32":
        theirs.set_inheritable(True)
        return subprocess.Popen(
            command,
            env=environment,
            stdin=null,
            stdout=null,
            startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": [theirs.fileno()]}),
            creationflags=subprocess.CREATE_NEW_PROCESS_GROUP | subprocess.CREATE_NO_WINDOW,
        )
    # The child inherits this thread's mask, which shields it until it can ignore the signals.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, IGNORED_SIGNALS)
    try:
        return subprocess.Popen(
            command, env=environment, stdin=null, stdout=null, pass_fds=[theirs.fileno()]
        )
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
