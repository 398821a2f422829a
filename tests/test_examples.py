import subprocess
import sys

import pytest
from anyio.from_thread import start_blocking_portal

from coordinator.testing import folded_texts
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
