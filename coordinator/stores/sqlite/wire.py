"""Messages between a host and its child: a length, then a pickle. The two take turns."""

import pickle
import socket
from typing import Any

_LENGTH_BYTES = 8
_FIRST_READ = 2**16
# An application may have told SIGPIPE to end the process.
_NO_SIGNAL = getattr(socket, "MSG_NOSIGNAL", 0)


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return len(body).to_bytes(_LENGTH_BYTES) + body


def send(line: socket.socket, encoded: bytes) -> None:
    line.sendall(encoded, _NO_SIGNAL)


def receive(line: socket.socket) -> Any:
    """Raises `OSError` if the other side has gone.

    Each read gives up the GIL, and a busy event loop can take 5 ms to hand it back. So a small
    message takes one read, and any other takes two.
    """
    start: bytes | bytearray = line.recv(_FIRST_READ)
    if len(start) < _LENGTH_BYTES:
        start = _completed(line, start, _LENGTH_BYTES)
    size = _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES])
    whole = start if len(start) == size else _completed(line, start, size)
    return pickle.loads(memoryview(whole)[_LENGTH_BYTES:])


def _completed(line: socket.socket, start: bytes | bytearray, size: int) -> bytearray:
    whole = bytearray(size)
    whole[: len(start)] = start
    rest = memoryview(whole)[len(start) :]
    while rest:
        if not (count := line.recv_into(rest, 0, socket.MSG_WAITALL)):
            raise ConnectionResetError
        rest = rest[count:]
    return whole
