"""`coordinator show`."""

from typing import Annotated

import typer
from rich.text import Text

from coordinator import Archive, Coordinator, Status, Usage
from coordinator.cli.database import Db, Json, SessionId, existing, with_host
from coordinator.cli.terminal import counted, facts, local_time, out, print_json, printable, say
from coordinator.cli.timeline import CheckpointEntry, TurnEntry, timeline


def show(
    session_id: SessionId,
    db: Db,
    last: Annotated[
        int, typer.Option(min=0, help="Draw only this many turns and checkpoints; 0 for all.")
    ] = 20,
    as_json: Json = False,
) -> None:
    """Draw a session as a timeline, and say why it did or did not compact."""

    async def read(host: Coordinator) -> tuple[Status, Archive]:
        session = await existing(host, session_id)
        return await session.status(), await session.export()

    status, archive = with_host(db, read)
    entries = timeline(archive)
    if as_json:
        print_json({"session_id": session_id, "status": status, "timeline": entries})
        return
    if 0 < last < len(entries):
        say(f"{len(entries) - last:,} earlier entries are left out; --last 0 draws all.", "dim")
    for entry in entries[-last:]:
        if isinstance(entry, TurnEntry):
            _draw_turn(entry, status)
        else:
            _draw_checkpoint(entry)
    out.line()
    out.print(facts({"Session": session_id, **_describe(status)}))


def _draw_turn(turn: TurnEntry, status: Status) -> None:
    others = [name if count == 1 else f"{name} x{count}" for name, count in turn.others.items()]
    lines = [
        ("user", turn.user, "cyan"),
        ("also", ", ".join(others), "magenta"),
        ("assistant", turn.assistant, "green"),
        ("withheld", counted(turn.withheld, "item") if turn.withheld else "", "yellow"),
    ]
    span = f"{turn.start + 1}-{turn.stop}" if turn.stop > turn.start + 1 else str(turn.stop)
    margin = 2 * len(str(status.items)) + 1
    style = "dim" if turn.stop <= status.covers else ""
    for label, text, colour in lines:
        if text:
            line = Text.assemble(f"{span:>{margin}} │ ", (f"{label:<10}", colour), printable(text))
            out.print(line, style=style, no_wrap=True, overflow="ellipsis")
            span = ""


def _draw_checkpoint(checkpoint: CheckpointEntry) -> None:
    say(
        f"◆ {local_time(checkpoint.made_at)}  checkpoint of 1-{checkpoint.covers}: "
        f"{checkpoint.tokens_before:,} → {checkpoint.tokens_after:,} tokens, "
        f"{checkpoint.usage.total_tokens:,} billed",
        "bold blue",
    )


def _describe(status: Status) -> dict[str, str]:
    skip = status.last_skip
    rows = {
        "Transcript": f"{counted(status.items, 'item')}, {status.covers:,} folded",
        "Dropped": f"the first {counted(status.dropped, 'original')}" if status.dropped else "",
        "Window": f"{counted(status.window_items, 'item')}, about {status.tokens:,} tokens",
        "Withheld": f"{counted(status.withheld, 'item')} of it" if status.withheld else "",
        "Billed": describe_usage(status.usage),
        "Compacting": "now" if status.compacting else "",
        "Last skip": f"{skip}: {skip.explanation}" if skip else "",
        "Last error": status.last_error or "",
        "Last write": local_time(status.last_write or 0),
    }
    return {name: value for name, value in rows.items() if value}


def describe_usage(usage: Usage) -> str:
    return (
        f"{usage.input_tokens:,} tokens in and {usage.output_tokens:,} out, "
        f"in {counted(usage.calls, 'compactor call')}"
    )
