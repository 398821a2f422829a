"""`coordinator compact` and `coordinator undo`."""

import os
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import attrs
import typer

from coordinator import (
    AnthropicCompactor,
    Compacted,
    Coordinator,
    InvalidInput,
    MissingExtra,
    OpenAICompactor,
    Queued,
    Skipped,
    SummaryCompactor,
)
from coordinator.cli.database import Db, Json, SessionId, existing, with_host
from coordinator.cli.show import describe_usage
from coordinator.cli.terminal import conclude, counted

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic
    from openai import AsyncOpenAI


class Kind(StrEnum):
    RESPONSES = "responses"
    SUMMARY = "summary"
    ANTHROPIC = "anthropic"


_COMPACTORS: dict[Kind, Any] = {
    Kind.RESPONSES: OpenAICompactor,
    Kind.SUMMARY: SummaryCompactor,
    Kind.ANTHROPIC: AnthropicCompactor,
}


def compact(
    session_id: SessionId,
    db: Db,
    model: Annotated[str, typer.Option(help="The model that writes the summary.")],
    base_url: Annotated[
        str | None,
        typer.Option(metavar="URL", help="In place of OPENAI_BASE_URL or ANTHROPIC_BASE_URL."),
    ] = None,
    compactor: Annotated[
        Kind,
        typer.Option(
            help="/responses/compact, a summary from any chat endpoint, or Anthropic's own."
        ),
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

    The key comes from OPENAI_API_KEY or ANTHROPIC_API_KEY. The originals stay, so `undo` can put
    them back.
    """
    client = (
        _anthropic_client(base_url) if compactor is Kind.ANTHROPIC else _openai_client(base_url)
    )
    folder = _COMPACTORS[compactor](client, model)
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


def _openai_client(base_url: str | None) -> "AsyncOpenAI":
    import openai

    try:
        return openai.AsyncOpenAI(base_url=base_url)
    except openai.OpenAIError:
        raise InvalidInput("set OPENAI_API_KEY; to any text if the server needs no key") from None


def _anthropic_client(base_url: str | None) -> "AsyncAnthropic":
    try:
        import anthropic
    except ImportError as error:
        raise MissingExtra("anthropic") from error

    if not (key := os.environ.get("ANTHROPIC_API_KEY")):
        raise InvalidInput("set ANTHROPIC_API_KEY; to any text if the server needs no key")
    return anthropic.AsyncAnthropic(api_key=key, base_url=base_url)


def undo(session_id: SessionId, db: Db, as_json: Json = False) -> None:
    """Put back what a session's latest checkpoint folded."""

    async def revert(host: Coordinator) -> bool:
        return await (await existing(host, session_id)).undo_compaction()

    undone = with_host(db, revert)
    sentence = "Undid the latest checkpoint." if undone else "There is no checkpoint to undo."
    conclude(sentence, {"undone": undone}, as_json=as_json)
