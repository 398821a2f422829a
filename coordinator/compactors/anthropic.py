"""Compaction through Anthropic's on-demand `compaction` parameter."""

from typing import TYPE_CHECKING, Any

from coordinator.compactors.api import (
    account_of,
    anthropic_usage,
    check_client,
    is_anthropic,
)
from coordinator.compactors.endpoint import Endpoint
from coordinator.compactors.protocol import Summary
from coordinator.errors import CompactionError, ContextOverflow, InvalidInput
from coordinator.items.bodies import Item

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

ON_DEMAND_BETA = "compact-2026-09-04"
"""Needed to ask for a signed block, and on every request that replays one."""
THRESHOLD_BETA = "compact-2026-01-12"
"""Needed for a `compact_20260112` edit in `context_management`, whose blocks are not signed."""

DEFAULT_MAX_TOKENS = 8_192


class AnthropicCompactor:
    """`options` go into every request: `system`, `tools`, `max_tokens`, `betas` and the rest.

    `compaction={"instructions": ...}` replaces the service's own summary prompt. Histories past
    `max_input_tokens`, or that the service refuses as too long, are folded in pieces.
    """

    apis = frozenset({"anthropic"})

    def __init__(
        self,
        client: "AsyncAnthropic",
        model: str,
        *,
        max_input_tokens: int | None = None,
        **options: Any,
    ) -> None:
        check_client(client, options, ours=("messages", "stream", "context_management"))
        if not is_anthropic(client):
            raise InvalidInput("AnthropicCompactor needs an AsyncAnthropic client")
        from anthropic.types.beta.message_create_params import MessageCreateParamsBase

        self._endpoint = Endpoint(client, "beta.messages.create", MessageCreateParamsBase)
        self._options = {
            "model": model,
            "max_tokens": DEFAULT_MAX_TOKENS,
            **options,
            "betas": list(dict.fromkeys([*options.get("betas", ()), ON_DEMAND_BETA])),
            "compaction": {"type": "summarize", **options.get("compaction", {})},
        }
        self.account = account_of(client)
        self.max_input_tokens = max_input_tokens

    async def compact(self, items: list[Item]) -> Summary:
        messages = [message for item in items if (message := _sendable(item))["content"]]
        reply = await self._endpoint.call(self._options | {"messages": messages})
        usage = anthropic_usage(reply, self._options["model"])
        match reply:
            case {
                "stop_reason": "compaction",
                "content": [{"type": "compaction", "content": str(text)} as block],
            } if text.strip():
                return Summary([{"role": "assistant", "content": [block]}], usage)
            case {"stop_reason": "model_context_window_exceeded"}:
                raise ContextOverflow("the history leaves no room for a summary", usage=usage)
            case {"stop_reason": "max_tokens"}:
                raise CompactionError("the summary was cut off; raise max_tokens", usage=usage)
        raise CompactionError("the service's reply holds no finished compaction block", usage=usage)


def _sendable(message: Item) -> Item:
    if isinstance(message["content"], str):
        return message
    blocks = []
    for block in message["content"]:
        match block:
            case {"type": "thinking" | "redacted_thinking"}:
                pass  # bound to the conversation's system and tools, which we may not have
            case {"type": "compaction"} if not block.get("signature"):
                # From threshold compaction, which cannot be mixed with this kind.
                if block.get("content"):
                    blocks.append({"type": "text", "text": block["content"]})
            case _:
                blocks.append(block)
    return {**message, "content": blocks}
