"""What a LangChain chat model, and its reply, tell us."""

from collections.abc import Iterable, Mapping
from typing import Any

from langchain_core.messages import AIMessage, BaseMessage
from langchain_core.tools import BaseTool

from coordinator.clients.accounts import model_key
from coordinator.clients.servers import tables_apply_to
from coordinator.dialects.protocol import ModelReply
from coordinator.frameworks.history import STAMP, FrameworkHistory
from coordinator.frameworks.items import estimate
from coordinator.langchain.messages import LangChain, with_results_apart
from coordinator.recall.tools import TOOLS
from coordinator.requests.clearing import can_recall, compacts_on_the_server
from coordinator.requests.request import Target
from coordinator.requests.sizing import reply_limit
from coordinator.usage import Usage

HISTORY_STAMP = "coordinator_history"
"""The key, in the metadata of a reply that calls a recall tool, of the digest of its history."""


def history_for(
    model: object,
    settings: Mapping[str, Any],
    session_id: str,
    messages: Iterable[BaseMessage],
    fixed: Iterable[object],
) -> FrameworkHistory[BaseMessage]:
    """`fixed` is what the request holds besides the messages."""
    options = {**(getattr(model, "model_kwargs", None) or {}), **settings}
    client = getattr(model, "root_async_client", None) or getattr(model, "_async_client", None)
    name = getattr(model, "model_name", None) or getattr(model, "model", None)
    fixed = list(fixed)
    target = Target(
        model_key(client, name, options) if isinstance(name, str) else "",
        fixed=estimate(fixed),
        reply_tokens=reply_limit(vars(model) | options),
        client=client,
        context_tokens=_context_tokens(model, client),
        can_recall=can_recall(fixed) and not compacts_on_the_server(vars(model) | options),
    )
    converter = LangChain(chains=bool(getattr(model, "use_previous_response_id", False)))
    return FrameworkHistory(converter, session_id, with_results_apart(messages), target)


def _context_tokens(model: object, client: object) -> int | None:
    """The profile is the user's own, or else LangChain's entry for the model's name."""
    tokens = _limit_in(getattr(model, "profile", None))
    if tokens is None or tables_apply_to(client):
        return tokens
    by_name = getattr(model, "_resolve_model_profile", None)
    return tokens if by_name and tokens != _limit_in(by_name()) else None


def _limit_in(profile: object) -> int | None:
    tokens = profile.get("max_input_tokens") if isinstance(profile, Mapping) else None
    return tokens if isinstance(tokens, int) and tokens > 0 else None


def outline(tool: object) -> object:
    """About as long as its definition, which would take milliseconds to build."""
    if not isinstance(tool, BaseTool):
        return str(getattr(tool, "model_fields", tool))
    schema = getattr(tool.args_schema, "model_fields", tool.args_schema)
    return f"{tool.name} {tool.description} {schema}"


def stamps_for(history: FrameworkHistory[BaseMessage], reply: AIMessage) -> dict[str, object]:
    """To go into the reply's metadata, for the requests that will hold it."""
    stamps: dict[str, object] = {}
    if stamp := history.stamp_for(reply):
        stamps[STAMP] = stamp
    if any(asked["name"] == tool.name for asked in reply.tool_calls for tool in TOOLS):
        stamps[HISTORY_STAMP] = history.call.digest
    return stamps


def read_reply(history: FrameworkHistory[BaseMessage], reply: AIMessage | None) -> ModelReply:
    """It also stamps the reply."""
    if reply is None:
        return ModelReply()
    metadata = reply.response_metadata
    metadata.update(stamps_for(history, reply))
    return history.read(reply, _usage(reply), metadata.get("stop_reason"))


def _usage(reply: AIMessage) -> Usage:
    if not (counts := reply.usage_metadata):
        return Usage()
    # A service tier's name may come first, and Anthropic's writes may be given by lifetime.
    details: Mapping[str, Any] = counts.get("input_token_details") or {}

    def total(*endings: str) -> int:
        return sum(count or 0 for name, count in details.items() if name.endswith(endings))

    return Usage(
        counts["input_tokens"],
        counts["output_tokens"],
        cached_tokens=total("cache_read"),
        cache_write_tokens=total("cache_creation") or total("m_input_tokens", "h_input_tokens"),
    )
