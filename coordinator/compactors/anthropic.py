"""Compaction through Anthropic's on-demand `compaction` parameter."""

from copy import deepcopy
from typing import TYPE_CHECKING, Any

from coordinator.clients.errors import check_client
from coordinator.compactors.api import account_of, usage_of
from coordinator.compactors.built_in import BuiltInCompactor, TakesEntries
from coordinator.compactors.chat import above_thinking
from coordinator.compactors.endpoint import Endpoint
from coordinator.compactors.protocol import Summary
from coordinator.compactors.turn_settings import TurnSettings
from coordinator.dialects import anthropic
from coordinator.dialects.anthropic.rules import ON_DEMAND_BETA
from coordinator.dialects.parts import Binary, Binding, bound, every, words_of
from coordinator.dialects.reading import read
from coordinator.errors import CompactionError, ContextOverflow, InvalidInput
from coordinator.items.bodies import Item, items_of

if TYPE_CHECKING:
    from anthropic import AsyncAnthropic

DEFAULT_MAX_TOKENS = 8_192


class AnthropicCompactor(BuiltInCompactor):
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
        if not anthropic.DIALECT.serves(client):
            raise InvalidInput("AnthropicCompactor needs an AsyncAnthropic client")
        from anthropic.types.beta.message_create_params import MessageCreateParamsBase

        self._endpoint = Endpoint(client, "beta.messages.create", MessageCreateParamsBase)
        self._client = client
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
        messages = [message for item in items for message in _sendable(deepcopy(item))]
        return await self._summary(self._options, messages)

    def _cache_reader(self, settings: TurnSettings, tokens: int) -> TakesEntries | None:
        if settings.dialect is not anthropic.DIALECT or tokens > (self.max_input_tokens or tokens):
            return None
        options = settings.repeated_by(self._client, self._options)
        if options is None:
            return None
        options["max_tokens"] = above_thinking(options["max_tokens"], options)
        return lambda window: self._summary(options, items_of(window))

    async def _summary(self, options: Item, messages: list[Item]) -> Summary:
        reply = await self._endpoint.call(options | {"messages": messages})
        usage = usage_of(reply, anthropic.DIALECT, self._options["model"])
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


def _sendable(message: Item) -> list[Item]:
    content = read(message)
    # Thinking is bound to the conversation's system and tools, which we may not have.
    unusable = bound(Binding.THINKING, content.parts)
    for summary in bound(Binding.SUMMARY, content.parts):
        # An unsigned one is from threshold compaction, which cannot be mixed with this kind.
        if summary.block is not None and not any(every(Binary, summary.parts)):
            if text := words_of(summary.parts):
                summary.block.clear()
                summary.block.update(anthropic.DIALECT.text_block("assistant", text))
            else:
                unusable.append(summary)
    content.remove(unusable)
    return [message] if message["content"] else []
