"""What `coordinator stress` prints for people."""

from rich.table import Column, Table

from coordinator.cli.terminal import counted, facts, out, say, table, without_passwords
from coordinator.limits import MIB
from coordinator.stress.ledger import Violation
from coordinator.stress.meters import Report
from coordinator.stress.plan import Plan
from coordinator.stress.station import SUMMARY_SECONDS


def announce(plan: Plan, db: str | None, conversations: int) -> None:
    hosts = counted(plan.workers, "worker") if plan.workers else "this process"
    rows = {
        "Model": "simulated; a summary takes {} to {} s".format(*SUMMARY_SECONDS),
        "Turns": f"{plan.client_share:.0%} call it by the openai client; the rest record a reply",
        "Store": without_passwords(db or "a temporary SQLite file"),
        "Hosts": f"{hosts}, on {plan.backend}{', killed and paused' if plan.chaos else ''}",
        "Load": f"{counted(plan.sessions, 'session')}, each with {plan.callers} callers at once",
    }
    if conversations:
        rows["Load"] += f", from {counted(conversations, 'conversation')}"
    if plan.overload:
        limits = plan.limits
        rows["Limits"] = f"{limits.live_sessions:,} live sessions, mailboxes of {limits.mailbox}"
    out.print(facts(rows))


def draw(plan: Plan, report: Report, *, kept: bool) -> None:
    blocks = [_resources(report)] if plan.soak or plan.overload else []
    for block in (*blocks, _latency(report), facts(_figures(plan, report, kept))):
        out.line()
        out.print(block)
    out.line()
    for example in report.examples:
        say(example, "red")
    if report.passed:
        say("Passed: nothing acknowledged was lost, doubled or revived.", "bold green")
    else:
        broken = (f"{count:,} {kind}" for kind, count in report.violations.items() if count)
        say(f"FAILED: {', '.join(broken).replace('_', ' ')}.", "bold red")


def _figures(plan: Plan, report: Report, kept: bool) -> dict[str, str]:
    found = report.violations
    rows = {
        "Throughput": f"{counted(report.turns, 'turn')} in {report.seconds:.1f} s, "
        f"{report.turns / report.seconds:,.0f} a second",
        "Compactions": f"{report.compactions_applied:,} applied, "
        f"{report.compactions_discarded:,} discarded, {report.compactions_failed:,} failed",
        "Summaries": f"{report.summaries_audited:,} audited, "
        f"{report.summaries_paid_twice:,} paid for twice",
        "Items": f"{report.items_audited:,} audited, {found[Violation.LOST]:,} lost, "
        f"{found[Violation.DOUBLED]:,} doubled, {found[Violation.REVIVED]:,} revived",
        "Neighbours": f"one session of {report.huge_items:,} items, cleared; "
        f"one expired {counted(report.expiries, 'time')}; "
        f"one damaged, which refused {counted(report.damaged_refusals, 'call')}",
    }
    if plan.chaos:
        rows["Summaries"] += " (a takeover pays again)"
        rows["Faults"] = (
            f"{counted(report.kills, 'kill')}, {counted(report.pauses, 'pause')}, "
            f"{counted(report.unknown_outcomes, 'call')} with an unknown outcome"
        )
    if kept:
        rows["Left in store"] = f"the sessions {report.session_prefix}*"
    return rows


def _latency(report: Report) -> Table:
    latency = table(Column("At full load"), "Calls", "p50 ms", "p95 ms", "p99 ms")
    for kind, times in sorted(report.latency.items(), key=lambda row: -row[1].calls):
        quantiles = (f"{ms:,.1f}" for ms in (times.p50_ms, times.p95_ms, times.p99_ms))
        latency.add_row(kind, f"{times.calls:,}", *quantiles)
    return latency


def _resources(report: Report) -> Table:
    resources = table("Turns", "Seconds", "MiB", "Tasks", "Files", "Live", "Queued", "Waiting")
    for sample in report.samples:
        now = sample.gauges
        process = (now.memory_bytes / MIB, now.tasks, now.descriptors)
        host = (now.live_sessions, now.mailbox_messages, now.waiting_senders)
        resources.add_row(*(f"{n:,.0f}" for n in (sample.turns, sample.seconds, *process, *host)))
    return resources
