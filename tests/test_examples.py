import json
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx2
import pytest
from anyio.from_thread import start_blocking_portal

from coordinator.testing import folded_texts, texts
from tests.support.cli import contents
from tests.support.examples import EXAMPLES, OFFLINE


@pytest.fixture
def run(tmp_path):
    def run(name, typed="", **variables):
        done = subprocess.run(
            [sys.executable, EXAMPLES / name],
            input=typed,
            env=OFFLINE | variables,
            cwd=tmp_path,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_the_trio_tool_loop(run, tmp_path):
    done = run("trio_tools.py")
    assert "The model is simulated" in done.stderr
    assert "lin: (simulated) It is sunny in Perth." in done.stdout
    transcript, window, _ = contents(tmp_path / "weather.db")["ada"]
    assert len(transcript) == 12 and "It is sunny in Oslo." in folded_texts(window)


def test_a_key_and_a_model_switch_to_the_usual_client(run, service):
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(service.serve()) as url,
    ):
        run("trio_tools.py", OPENAI_MODEL="named", OPENAI_API_KEY="k", OPENAI_BASE_URL=url)
    assert [body["model"] for body in service.requests("create")] == ["named"] * 6


def test_the_agent_refunds_only_what_is_approved(run, tmp_path):
    done = run("agent_approvals.py", typed="y\nn\ny\n")
    assert [f"{o} is refunded" in done.stdout for o in ("A17", "B52", "C90")] == [True, False, True]
    transcript, window, _ = contents(tmp_path / "support.db")["customer-7"]
    assert len(transcript) == 12 and "Order A17 is refunded." in folded_texts(window)


@contextmanager
def chat_worker(db):
    """Each listens on its own port, so that the test decides which worker gets a request."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd, port = listener.fileno(), listener.getsockname()[1]
        server = ["uvicorn", "--app-dir", EXAMPLES, "chat_server:app", "--fd", str(fd)]
        environment = OFFLINE | {"COORDINATOR_DB": db}
        process = subprocess.Popen([sys.executable, "-m", *server], env=environment, pass_fds=[fd])
    with (
        process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http,
    ):
        try:
            yield http
        finally:
            process.terminate()


def say(worker, user, text):
    with worker.stream("POST", f"/chats/{user}", json={"text": text}) as response:
        lines = [line for line in response.iter_lines() if line.startswith("data: ")]
    *deltas, ending = (json.loads(line.removeprefix("data: ")) for line in lines)
    assert ending == "saved"
    return "".join(deltas)


def test_the_chat_server_with_two_workers_and_no_sticky_routing(sqlite_path):
    def converse(user):
        said = []
        for number in range(6):
            question = f"{user} asks {number}"
            said += [question, say(workers[number % 2], user, question)]
            assert said[-1] == f"(simulated) {question}"
            assert texts(workers[1 - number % 2].get(f"/chats/{user}").json()) == said

    users = [f"user{number}" for number in range(8)]
    with chat_worker(sqlite_path) as one, chat_worker(sqlite_path) as other:
        workers = [one, other]
        with ThreadPoolExecutor(len(users)) as pool:
            list(pool.map(converse, users))
        assert one.delete("/chats/user0").status_code == 204
        assert other.get("/chats/user0").json() == []
    stored = contents(sqlite_path)
    assert all(f"{user} asks 0" in folded_texts(stored[user][1]) for user in users[1:])
