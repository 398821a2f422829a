"""Against a Responses server that we did not write: OGX, over a stand-in chat backend.

Opt in by setting COORDINATOR_OGX to the `ogx` program of a Python 3.12+ environment.
"""

import json
import os
import re
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx2
import openai
import pytest

from coordinator import OpenAICompactor
from tests.support import call, kinds, output, user
from tests.support.postgres import free_port

pytestmark = [
    pytest.mark.anyio,
    pytest.mark.skipif("COORDINATOR_OGX" not in os.environ, reason="set COORDINATOR_OGX to opt in"),
]

MODEL = "backend/echo"


class Echo(BaseHTTPRequestHandler):
    """A chat model that repeats every fact that it was sent."""

    def do_GET(self):
        self.reply({"data": [{"id": "echo", "object": "model", "created": 0, "owned_by": "-"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        facts = sorted(set(re.findall(r"FACT\d", json.dumps(body["messages"]))))
        message = {"role": "assistant", "content": " ".join(["I know:", *facts])}
        field = "delta" if body.get("stream") else "message"
        reply = {
            "id": "chat",
            "object": "chat.completion" + (".chunk" if body.get("stream") else ""),
            "created": 0,
            "model": "echo",
            "choices": [{"index": 0, "finish_reason": "stop", field: message}],
            "usage": {"prompt_tokens": 9, "completion_tokens": 3, "total_tokens": 12},
        }
        self.reply(reply, body.get("stream"))

    def reply(self, body, stream=False):
        text = json.dumps(body)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream" if stream else "application/json")
        self.end_headers()
        self.wfile.write((f"data: {text}\n\ndata: [DONE]\n\n" if stream else text).encode())


def configuration(folder, backend_port, port):
    def provider(name, kind, **config):
        return [{"provider_id": name, "provider_type": kind, "config": config}]

    def table(name):
        return {"table_name": name, "backend": "sql"}

    backend = f"http://127.0.0.1:{backend_port}/v1"
    return {
        "version": 2,
        "distro_name": "test",
        "apis": ["inference", "responses", "files", "vector_io", "tool_runtime"],
        "providers": {
            "inference": provider("backend", "remote::vllm", base_url=backend, api_token="-"),
            "responses": provider("r", "inline::builtin", persistence={"responses": table("r")}),
            "files": provider(
                "f", "inline::localfs", storage_dir=str(folder), metadata_store=table("files")
            ),
            "vector_io": [],
            "tool_runtime": [],
        },
        "storage": {
            "backends": {
                "kv": {"type": "kv_sqlite", "db_path": str(folder / "kv.db")},
                "sql": {"type": "sql_sqlite", "db_path": str(folder / "sql.db")},
            },
            "stores": {
                "metadata": {"namespace": "registry", "backend": "kv"},
                **{
                    name: table(name)
                    for name in ["inference", "conversations", "prompts", "connectors"]
                },
            },
        },
        "server": {"host": "127.0.0.1", "port": port},
    }


@pytest.fixture(scope="module")
def ogx_url(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("ogx"), free_port()
    url = f"http://127.0.0.1:{port}/v1"
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as backend:
        threading.Thread(target=backend.serve_forever, daemon=True).start()
        config = folder / "config.yaml"
        config.write_text(json.dumps(configuration(folder, backend.server_port, port)))
        command = [os.environ["COORDINATOR_OGX"], "run", config, "--insecure"]
        with subprocess.Popen(command, env={**os.environ, "HOME": str(folder)}) as server:
            try:
                while not answers(f"{url}/models"):
                    assert server.poll() is None, "OGX did not start"
                    time.sleep(0.2)
                yield url
            finally:
                server.terminate()
                backend.shutdown()


def answers(url):
    try:
        return httpx2.get(url).is_success
    except httpx2.TransportError:
        return False


@pytest.mark.parametrize("mode", ["input", "previous_response_id"])
async def test_compact_replay_and_compact_again(open_host, ogx_url, mode):
    async with (
        openai.AsyncOpenAI(api_key="-", base_url=ogx_url) as client,
        open_host(compactor=OpenAICompactor(client, MODEL, mode=mode)) as host,
    ):
        session = host.session("s")
        for n in range(2):
            await session.add_items([user("look"), call(f"c{n}"), output(f"c{n}", f"FACT{n}")])
            await session.respond(client, "go on", model=MODEL)
            assert (await session.compact()).covers == 5 * (n + 1)
            assert set(kinds(await session.get_items())) == {"user", "compaction"}
        response = await session.respond(client, "what do you know?", model=MODEL)
    assert response.output_text == "I know: FACT0 FACT1"
