import gc
import os
import signal
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
import pytest

from coordinator import Coordinator, OpenAICompactor, Session, StoreUnavailable
from coordinator.cli.stress import TURNS_PER_SESSION
from coordinator.core.records import Compaction
from coordinator.stress.calls import TakeTurn
from coordinator.stress.fleet import Worker
from coordinator.stress.meters import Report
from coordinator.stress.plan import Plan
from coordinator.stress.run import Run
from coordinator.stress.station import open_station
from tests.support import chat
from tests.support.cli import cli as cli
from tests.support.cli import contents, fill, on_host
from tests.support.postgres import PASSWORD, Server


@pytest.fixture
def stress(cli, monkeypatch):
    monkeypatch.setattr("coordinator.stress.station.SUMMARY_SECONDS", (0.01, 0.04))
    thresholds = gc.get_threshold()
    yield lambda *options: cli("stress", "--sessions", 12, *options)
    gc.set_threshold(*thresholds)


def passed(result):
    report = result.json
    broken = {name: count for name, count in report["violations"].items() if count}
    assert (result.status, broken, report["examples"]) == (0, {}, [])
    assert report["items_audited"] and report["compactions_applied"]
    assert report["huge_items"] and report["expiries"] and report["damaged_refusals"]
    return report


def test_it_needs_no_extra_and_no_key_and_says_that_the_model_is_simulated():
    without_extras = (
        "import sys; sys.modules.update(agents=None, psycopg=None, trio=None);"
        "from coordinator.cli import main;"
        "main(['stress', '--backend', 'trio']); sys.exit(main(['stress', '--sessions', '10']))"
    )
    done = subprocess.run([sys.executable, "-c", without_extras], env={}, capture_output=True)
    assert done.returncode == 0
    assert b"simulated" in done.stdout and b"0 lost, 0 doubled, 0 revived" in done.stdout
    assert b"needs the 'trio' extra" in done.stderr


def test_other_sessions_are_left_alone(stress, any_db):
    fill(any_db, **{"stress-0": chat(9)})
    [before] = on_host(any_db, lambda host, client: host.sessions())
    result = stress("--db", any_db, "--backend", "asyncio" if any_db.endswith(".db") else "trio")
    assert result.status == 0 and PASSWORD not in result.out
    after = on_host(any_db, lambda host, client: host.sessions())
    assert len(after) == 14 and before in after  # the huge one stays, empty
    assert not any(info.damaged for info in after)


def test_recorded_conversations(stress):
    if not (folder := os.environ.get("COORDINATOR_RECORDINGS")):
        pytest.skip("COORDINATOR_RECORDINGS does not name a folder of recordings")
    source = Path(folder, "conversations.jsonl")
    passed(stress("--from", source, "--sessions", 70, "--json"))


def test_conversations_come_from_the_file(stress, tmp_path, sqlite_path):
    source = tmp_path / "in.jsonl"
    source.write_text('{"session_id": "a", "items": [{"role": "user", "content": "mine"}]}\n')
    passed(stress("--from", source, "--db", sqlite_path, "--json"))
    assert "mine" in str(contents(sqlite_path))
    source.write_text('\n{"session_id": "a", "items": [7]}\n')
    assert "line 2: item 0" in stress("--from", source).error
    source.write_text("\n")
    assert "no conversations" in stress("--from", source).error


def test_a_soak_samples_its_resources(stress):
    report = passed(stress("--turns", 600, "--json"))
    assert report["turns"] >= 600 and len(report["samples"]) == 10
    assert all(sample["gauges"]["tasks"] < 150 for sample in report["samples"])


def test_under_overload_callers_wait_and_the_limits_hold(stress):
    report = passed(stress("--overload", "--turns", 800, "--json"))
    gauges = [sample["gauges"] for sample in report["samples"]]
    assert max(now["waiting_senders"] for now in gauges) > 0
    assert max(now["live_sessions"] for now in gauges) == 3


@pytest.fixture
def kills_interrupt_a_turn(monkeypatch):
    """Otherwise a kill may find its worker idle, while every caller waits for a slower one."""
    kill, perform, due = Worker.kill, Worker.perform, {}

    async def kill_when_stuck(worker):
        await due.setdefault(worker, anyio.Event()).wait()
        await kill(worker)

    async def get_stuck(worker, call):
        if isinstance(call, TakeTurn) and worker in due:
            worker._signal_group(signal.SIGSTOP)
            due.pop(worker).set()
        return await perform(worker, call)

    monkeypatch.setattr(Worker, "kill", kill_when_stuck)
    monkeypatch.setattr(Worker, "perform", get_stuck)


@pytest.mark.usefixtures("kills_interrupt_a_turn")
def test_workers_are_killed_and_paused(stress, any_db, monkeypatch):
    monkeypatch.setattr("coordinator.stress.run.FAULTS", 2)
    backend = "trio" if any_db.endswith(".db") else "asyncio"
    report = passed(
        stress("--workers", 2, "--db", any_db, "--backend", backend, "--turns=600", "--json")
    )
    assert report["kills"] and report["pauses"] and report["unknown_outcomes"]


def test_undisturbed_workers_pay_for_no_summary_twice(stress, postgres_url):
    report = passed(stress("--workers", 2, "--no-chaos", "--db", postgres_url, "--json"))
    assert report["summaries_audited"] > 0
    assert report["summaries_paid_twice"] == report["kills"] == report["unknown_outcomes"] == 0


def test_workers_across_a_postgresql_restart():
    def restart_halfway(turns):
        if turns == 150:
            server.restart()

    with Server.throwaway() as server:
        plan = Plan(db=server.url, sessions=12, turns=300, workers=2)
        report = anyio.run(Run(plan, on_progress=restart_halfway).perform)
        assert "automatic recovery" in (server.folder / "log").read_text()
    assert report.passed and report.turns >= 300


async def acknowledge_without_storing(real, session, items, key=None):
    pass


async def store_twice(real, session, items, key=None):
    await real(session, [*items, *items], key=key)


async def clear_nothing(real, session):
    await session.status()


async def pop_without_deleting(real, session):
    return next(reversed(await session.transcript()), None)


async def summarise_without_the_answers(real, compactor, items):
    return await real(compactor, [item for item in items if item.get("role") != "assistant"])


async def fail(real, session):
    raise RuntimeError("planted")


async def find_the_store_held_up(real, session):
    raise StoreUnavailable("planted")


async def expire_nothing(real, host, idle_for):
    return 0


@pytest.mark.parametrize(
    ("owner", "method", "bug", "violation"),
    [
        (Session, "add_items", acknowledge_without_storing, "lost"),
        (Session, "add_items", store_twice, "doubled"),
        (Session, "clear_session", clear_nothing, "revived"),
        (Session, "pop_item", pop_without_deleting, "revived"),
        (OpenAICompactor, "compact", summarise_without_the_answers, "lost"),
        (Session, "pop_item", fail, "errors"),
        (Session, "pop_item", find_the_store_held_up, "errors"),
        (Coordinator, "expire", expire_nothing, "revived"),
    ],
)
def test_a_planted_bug_fails_the_run(stress, monkeypatch, owner, method, bug, violation):
    real = getattr(owner, method)
    monkeypatch.setattr(owner, method, lambda *given, **named: bug(real, *given, **named))
    result = stress()
    assert result.status == 1 and violation in result.out.partition("FAILED")[2]


def test_hosts_that_ignore_leases_are_caught_paying_twice(stress, monkeypatch):
    @asynccontextmanager
    async def two_hosts_here(plan, notify):
        async with open_station(plan, notify, 1) as one, open_station(plan, notify, 2) as other:
            yield [one, other]

    # However slow the second host is, the first one's summary is still in flight.
    async def outlast_a_rival(compactor, items):
        while not (report.summaries_paid_twice or report.turns >= 12 * TURNS_PER_SESSION):
            await anyio.sleep(0.01)
        return await compact(compactor, items)

    compact, report = OpenAICompactor.compact, Report(session_prefix="")
    monkeypatch.setattr("coordinator.stress.run.Report", lambda session_prefix: report)
    monkeypatch.setattr(OpenAICompactor, "compact", outlast_a_rival)
    monkeypatch.setattr("coordinator.stress.run.open_fleet", two_hosts_here)
    monkeypatch.setattr(Compaction, "lease_left", lambda compaction, now: 0.0)
    result = stress("--workers", 2, "--no-chaos", "--json")
    assert result.status == 1 and result.json["violations"]["paid_twice"] > 0
