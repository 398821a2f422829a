"""`coordinator show`."""

import json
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
        about = {"session_id": session_id, "metadata": archive.metadata}
        print_json({**about, "status": status, "timeline": entries})
        return
    if 0 < last < len(entries):
        say(f"{len(entries) - last:,} earlier entries are left out; --last 0 draws all.", "dim")
    margin = max((len(_ids(e)) for e in entries[-last:] if isinstance(e, TurnEntry)), default=0)
    for entry in entries[-last:]:
        if isinstance(entry, TurnEntry):
            _draw_turn(entry, status, margin)
        else:
            _draw_checkpoint(entry)
    out.line()
    rows = {"Session": session_id, **_describe(status)}
    if archive.state and archive.state.pins:
        rows["Pins"] = ", ".join(pin.name for pin in archive.state.pins)
    if archive.metadata:
        rows["Metadata"] = json.dumps(archive.metadata, ensure_ascii=False)
    out.print(facts(rows))


def _ids(turn: TurnEntry) -> str:
    first, last = turn.ids[0], turn.ids[-1]
    return str(first) if first == last else f"{first}-{last}"


def _draw_turn(turn: TurnEntry, status: Status, margin: int) -> None:
    others = [name if count == 1 else f"{name} x{count}" for name, count in turn.others.items()]
    lines = [
        ("user", turn.user, "cyan"),
        ("also", ", ".join(others), "magenta"),
        ("assistant", turn.assistant, "green"),
        ("withheld", counted(turn.withheld, "item") if turn.withheld else "", "yellow"),
    ]
    style = "dim" if turn.stop <= status.covers else ""
    out.print(f"{_ids(turn):>{margin}} ┬ {local_time(turn.time)}", style=style)
    for label, text, colour in lines:
        if text:
            line = Text.assemble(f"{'':>{margin}} │ ", (f"{label:<10}", colour), printable(text))
            out.print(line, style=style, no_wrap=True, overflow="ellipsis")


def _draw_checkpoint(checkpoint: CheckpointEntry) -> None:
    say(
        f"◆ {local_time(checkpoint.made_at)}  "
        f"checkpoint of {counted(checkpoint.covers, 'item')}: "
        f"{checkpoint.tokens_before:,} → {checkpoint.tokens_after:,} tokens, "
        f"{checkpoint.usage.total_tokens:,} billed",
        "bold blue",
    )


def _describe(status: Status) -> dict[str, str]:
    skip, turns = status.last_skip, status.turn_usage
    rows = {
        "Transcript": f"{counted(status.items, 'item')}, {status.covers:,} folded",
        "Dropped": f"the first {counted(status.dropped, 'original')}" if status.dropped else "",
        "Window": f"{counted(status.window_items, 'item')}, about {status.tokens:,} tokens",
        "Withheld": f"{counted(status.withheld, 'item')} of it" if status.withheld else "",
        "Context": f"{status.context_tokens:,} tokens" if status.context_tokens else "",
        "Shortened": "the latest request did not fit, so a shorter copy was sent"
        * status.shortened,
        "Billed": describe_usage(status.usage),
        "Turns billed": describe_usage(turns, "model call") if turns.calls else "",
        "Compacting": "now" if status.compacting else "",
        "Last skip": f"{skip}: {skip.explanation}" if skip else "",
        "Last error": status.last_error or "",
        "Last write": local_time(status.last_write),
    }
    return {name: value for name, value in rows.items() if value}


def describe_usage(usage: Usage, call: str = "compactor call") -> str:
    shares = [(usage.cached_tokens, "cached"), (usage.cache_write_tokens, "written to the cache")]
    listed = ", ".join(f"{tokens:,} {how}" for tokens, how in shares if tokens)
    cached = f" ({listed})" if listed else ""
    model = f", the latest to {usage.model}" if usage.model else ""
    return (
        f"{usage.input_tokens:,} tokens in{cached} and {usage.output_tokens:,} out, "
        f"in {counted(usage.calls, call)}{model}"
    )
