"""`coordinator compact` and `coordinator undo`."""

from enum import StrEnum
from typing import Annotated

import attrs
import typer

from coordinator import (
    Compacted,
    Coordinator,
    InvalidInput,
    OpenAICompactor,
    Queued,
    Skipped,
    SummaryCompactor,
)
from coordinator.cli.database import Db, Json, SessionId, existing, with_host
from coordinator.cli.show import describe_usage
from coordinator.cli.terminal import conclude, counted


class Kind(StrEnum):
    RESPONSES = "responses"
    SUMMARY = "summary"


def compact(
    session_id: SessionId,
    db: Db,
    model: Annotated[str, typer.Option(help="The model that writes the summary.")],
    base_url: Annotated[
        str | None, typer.Option(metavar="URL", help="In place of OPENAI_BASE_URL.")
    ] = None,
    compactor: Annotated[
        Kind, typer.Option(help="Call /responses/compact, or ask any chat endpoint for a summary.")
    ] = Kind.RESPONSES,
    max_input_tokens: Annotated[
        int | None, typer.Option(min=1, help="Fold a longer history in pieces.")
    ] = None,
    include_withheld: Annotated[
        bool, typer.Option("--include-withheld", help="Also send what filters kept from the model.")
    ] = False,
    as_json: Json = False,
) -> None:
    """Fold a session's history into a checkpoint now.

    The key comes from OPENAI_API_KEY. The originals stay, so `undo` can put them back.
    """
    import openai

    try:
        client = openai.AsyncOpenAI(base_url=base_url)
    except openai.OpenAIError:
        raise InvalidInput("set OPENAI_API_KEY; to any text if the server needs no key") from None
    folder = (SummaryCompactor if compactor is Kind.SUMMARY else OpenAICompactor)(client, model)
    folder.max_input_tokens = max_input_tokens or folder.max_input_tokens

    async def fold(host: Coordinator) -> Compacted | Skipped | Queued:
        async with client:
            session = await existing(host, session_id)
            return await session.compact(include_withheld=include_withheld)

    match outcome := with_host(db, fold, compactor=folder):
        case Compacted(covers, before, after, usage):
            sentence = (
                f"The checkpoint covers {counted(covers, 'item')}: {before:,} → {after:,} tokens. "
                f"Billed {describe_usage(usage)}."
            )
        case Skipped(reason):
            sentence = f"Skipped ({reason}): {reason.explanation}."
    figures = {"compacted": isinstance(outcome, Compacted), **attrs.asdict(outcome)}
    conclude(sentence, figures, as_json=as_json)


def undo(session_id: SessionId, db: Db, as_json: Json = False) -> None:
    """Put back what a session's latest checkpoint folded."""

    async def revert(host: Coordinator) -> bool:
        return await (await existing(host, session_id)).undo_compaction()

    undone = with_host(db, revert)
    sentence = "Undid the latest checkpoint." if undone else "There is no checkpoint to undo."
    conclude(sentence, {"undone": undone}, as_json=as_json)
