"""`coordinator checkpoints` and `coordinator pins`: what the model is told of the past."""

from typing import Annotated

import typer

from coordinator import CheckpointInfo, Coordinator
from coordinator.cli.database import Db, Json, SessionId, existing, with_host
from coordinator.cli.terminal import counted, local_time, print_json, say


def checkpoints(
    session_id: SessionId,
    db: Db,
    last: Annotated[int, typer.Option(min=0, help="Only the latest so many; 0 for all.")] = 0,
    as_json: Json = False,
) -> None:
    """Print what each summary covers, when it was made and what it says."""

    async def read(host: Coordinator) -> list[CheckpointInfo]:
        return await (await existing(host, session_id)).checkpoints()

    found = with_host(db, read)[-last:]
    if as_json:
        print_json(found)
        return
    if not found:
        say("The session has no checkpoint.")
    for checkpoint in found:
        say(_heading(checkpoint, is_current=checkpoint is found[-1]), "bold blue")
        if checkpoint.encrypted:
            say("  The summary is encrypted, and only its provider can read it.", "dim")
        _quote(checkpoint.text or "")


def _heading(checkpoint: CheckpointInfo, is_current: bool) -> str:
    first, last = checkpoint.first_id, checkpoint.last_id
    ids = "originals dropped" if first is None else f"ids {first}-{last}"
    return (
        f"◆ {local_time(checkpoint.made_at)}  {counted(checkpoint.covers, 'item')} ({ids}): "
        f"{checkpoint.tokens_before:,} → {checkpoint.tokens_after:,} tokens"
        f"{', current' * is_current}"
    )


def pins(session_id: SessionId, db: Db, as_json: Json = False) -> None:
    """Print the texts that every request of a session holds."""

    async def read(host: Coordinator) -> dict[str, str]:
        return await (await existing(host, session_id)).pins()

    found = with_host(db, read)
    if as_json:
        print_json(found)
        return
    if not found:
        say("The session has no pin.")
    for name, text in found.items():
        say(f"◆ {name}", "bold blue")
        _quote(text)


def _quote(text: str) -> None:
    """Behind a margin, so that no line of it can pass for one of ours."""
    for line in text.split("\n") if text else ():
        say(f"│ {line}")
