"""`examples/chat_server.py`, as two workers on real sockets."""

import json
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2

from coordinator.testing import texts
from tests.support.examples import EXAMPLES, OFFLINE


class Model(BaseHTTPRequestHandler):
    """It echoes the question in two deltas. If that starts with "slow", it waits between them."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        self.send_response(200)
        self.end_headers()
        if self.path.endswith("/compact"):
            summary = {"type": "compaction", "id": "cmp_1", "encrypted_content": "opaque"}
            self.wfile.write(json.dumps({"output": [summary]}).encode())
            return
        question = texts(body["input"])[-1]
        self.server.asked.append(question)
        self.say("response.output_text.delta", output_index=0, content_index=0, delta="You said: ")
        if question == "slow, and stopped":
            self.rfile.read()  # until the worker hangs up
            self.server.hung_up.set()
            return
        if question.startswith("slow"):
            assert self.server.go_on.acquire(timeout=60)
        self.say("response.output_text.delta", output_index=0, content_index=0, delta=question)
        self.say("response.completed", response={"status": "completed", "output": []})

    def say(self, kind, **fields):
        self.wfile.write(f"data: {json.dumps({'type': kind, **fields})}\n\n".encode())

    def log_message(self, *_):
        pass


@contextmanager
def serving_model():
    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        server.asked, server.hung_up, server.go_on = [], threading.Event(), threading.Semaphore(0)
        threading.Thread(target=server.serve_forever, args=(0.02,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def worker(db, model):
    """Each listens on its own port, so that the test decides which worker gets a request."""
    environment = OFFLINE | {
        "COORDINATOR_DB": str(db),
        "OPENAI_MODEL": "m",
        "OPENAI_API_KEY": "k",
        "OPENAI_BASE_URL": f"http://127.0.0.1:{model.server_port}/v1",
    }
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        server = ["uvicorn", "--app-dir", EXAMPLES, "chat_server:app", "--fd", str(fd)]
        process = subprocess.Popen([sys.executable, "-m", *server], env=environment, pass_fds=[fd])
    with (
        process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):
        try:
            yield http
        finally:
            process.terminate()


@contextmanager
def listening(http, text, key, **fields):
    with http.stream("POST", "/chats/ada", json={"text": text, "key": key, **fields}) as response:
        lines = response.iter_lines()
        yield (
            json.loads(line.removeprefix("data: ")) for line in lines if line.startswith("data: ")
        )


def say(http, text, key, **fields):
    with listening(http, text, key, **fields) as data:
        *deltas, ending = data
    assert ending == "saved"
    return "".join(deltas)


def shown(http):
    return {row["id"]: texts([row["item"]])[0] for row in http.get("/chats/ada").json()}


def test_two_workers_stream_stop_edit_regenerate_and_take_a_double_submit(any_db):
    with serving_model() as model, worker(any_db, model) as one, worker(any_db, model) as other:
        assert say(one, "Hello", "k1") == "You said: Hello"

        with listening(other, "slow, and stopped", "k2") as data:
            assert next(data) == "You said: "
        assert model.hung_up.wait(60)

        with listening(one, "slow, and sent twice", "k3") as data, ThreadPoolExecutor() as pool:
            assert next(data) == "You said: "
            twin = pool.submit(say, other, "slow, and sent twice", "k3")
            model.go_on.release()
            assert (list(data), twin.result()) == (
                ["slow, and sent twice", "saved"],
                "You said: slow, and sent twice",
            )
        assert list(shown(other).values()) == [
            *("Hello", "You said: Hello", "slow, and stopped", "You said: "),
            *("slow, and sent twice", "You said: slow, and sent twice"),
        ]

        # An edit of an earlier message, while the other worker is in the middle of a reply.
        with listening(one, "slow, and overtaken", "k4") as data, ThreadPoolExecutor() as pool:
            assert next(data) == "You said: "
            edit = pool.submit(say, other, "Edited", "k5", replaces=3)
            while 3 in shown(other):
                pass
            model.go_on.release()
            assert (list(data)[-1], edit.result()) == ("HistoryChanged", "You said: Edited")

        *_, question, answer = shown(one)
        for http in (one, other):  # regenerate, twice over
            assert say(http, "Edited", "k6", replaces=question) == "You said: Edited"
        assert list(shown(one).values())[2:] == ["Edited", "You said: Edited"]
        assert answer not in shown(one)
        assert [model.asked.count(text) for text in ("slow, and sent twice", "Edited")] == [1, 2]

        assert one.delete("/chats/ada").status_code == 204
        assert shown(other) == {}
