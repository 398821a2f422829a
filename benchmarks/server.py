"""The canned service in a process of its own, on loopback, with its deltas paced.

It must send 40,000 events a second on one core, which a general web server cannot.
"""

import asyncio
import multiprocessing
import re
import socket
from contextlib import contextmanager

import openai

from benchmarks.canned import asks_for_stream

DELTA_SECONDS = 0.01

_CLIENTS = {"aiohttp": openai.DefaultAioHttpClient, "httpx": openai.DefaultAsyncHttpxClient}
_HEAD = re.compile(rb"POST (\S+) .*?content-length: (\d+).*?\r\n\r\n", re.DOTALL | re.IGNORECASE)
_OK = b"HTTP/1.1 200 OK\r\ncontent-type: %b\r\ntransfer-encoding: chunked\r\n\r\n"
_END = b"0\r\n\r\n"


@contextmanager
def serving(service, transport, paced):
    """Gives what stands for `service` in this process."""
    ours, theirs = multiprocessing.Pipe()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        arguments = service, listener, theirs, DELTA_SECONDS if paced else 1e-6
        process = multiprocessing.get_context("fork").Process(target=_run, args=arguments)
        process.start()
        try:
            yield _Remote(ours, listener.getsockname()[1], _CLIENTS[transport])
        finally:
            process.kill()
            process.join()


class _Remote:
    def __init__(self, pipe, port, http_client):
        vars(self).update(_pipe=pipe, _port=port, _http_client=http_client)

    def client(self):
        url, http = f"http://127.0.0.1:{self._port}/v1", self._http_client(trust_env=False)
        # A busy event loop can miss the default five seconds for connecting.
        options = {"max_retries": 0, "timeout": 600}
        return openai.AsyncOpenAI(base_url=url, api_key="canned", http_client=http, **options)

    def unfolded(self, items):
        return self._ask(_unfolded, items)

    def __getattr__(self, name):
        return self._ask(getattr, name)

    def __setattr__(self, name, value):
        self._ask(setattr, name, value)

    def _ask(self, function, *arguments):
        self._pipe.send((function, arguments))
        return self._pipe.recv()


def _unfolded(service, items):
    return list(service.unfolded(items))


def _run(service, listener, pipe, pace):
    def answer():
        function, arguments = pipe.recv()
        pipe.send(function(service, *arguments))

    async def serve():
        loop, streaming = asyncio.get_running_loop(), set()
        loop.add_reader(pipe, answer)
        await loop.create_server(
            lambda: _Connection(service, streaming), sock=listener, backlog=4_096
        )
        while True:
            began = loop.time()
            for connection in list(streaming):
                connection.send_due(loop.time(), pace)
            await asyncio.sleep(max(began + pace - loop.time(), 0.001))

    asyncio.run(serve())


def _chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


class _Connection(asyncio.Protocol):
    def __init__(self, service, streaming):
        self._service, self._streaming, self._received = service, streaming, b""

    def connection_made(self, transport):
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._write = transport.write

    def connection_lost(self, error):
        self._streaming.discard(self)

    def data_received(self, data):
        self._received += data
        if self._received.startswith(b"GET"):  # a look-up of the model's limit
            self._received = b""
            self._write(b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n")
        elif (head := _HEAD.match(self._received)) and len(self._received) >= head.end() + int(
            head[2]
        ):
            path, body, self._received = head[1].decode(), self._received[head.end() :], b""
            seconds = self._service.seconds_for(path)
            asyncio.get_running_loop().call_later(seconds, self._answer, path, body)

    def _answer(self, path, body):
        if not asks_for_stream(body):
            reply = self._service.reply(path, body)
            self._write(_OK % b"application/json" + _chunk(reply) + _END)
            return
        self._write(_OK % b"text/event-stream")
        self._events, self._sent = self._service.events(path, body), 0
        self._began = asyncio.get_running_loop().time()
        self._streaming.add(self)

    def send_due(self, now, pace):
        """Each event is a chunk of its own, as the services send them."""
        due = self._events[self._sent : 1 + int((now - self._began) / pace)]
        self._sent += len(due)
        data = b"".join(map(_chunk, due))
        if self._sent == len(self._events):
            self._streaming.remove(self)
            data += _END
        self._write(data)
