"""One question to a chat model, through an OpenAI or an Anthropic client or a function."""

import re
from collections.abc import Awaitable, Callable
from inspect import isawaitable
from typing import Any, Literal, Protocol

import attrs

from coordinator.clients.overflow import overflow_of
from coordinator.compactors.api import DEFAULT_PAUSE, as_compaction_errors, usage_of
from coordinator.compactors.endpoint import Endpoint
from coordinator.dialects import anthropic, chat
from coordinator.dialects.parts import Binding, Text, bound
from coordinator.dialects.protocol import Dialect, count_at
from coordinator.dialects.reading import read
from coordinator.errors import CompactionError, ContextOverflow, ErrorInReply
from coordinator.items.bodies import Item
from coordinator.usage import Usage

Ending = Literal["finished", "unstated", "cut off", "refused", "not finished"]

# Compatible servers pass on their engines' own words, in either case. Any other is "not finished".
_ENDINGS: dict[Ending, tuple[str, ...]] = {
    "finished": (
        *("stop", "end_turn", "stop_sequence", "eos", "eos_token", "end"),
        *("complete", "completed", "finish", "finished", "normal"),
    ),
    "unstated": ("", "none", "null"),
    "cut off": ("length", "model_length", "max_tokens", "model_context_window_exceeded"),
    "refused": ("content_filter", "refusal"),
}
_USE_THE_SUCCESSOR = re.compile(r"unsupported|not supported|instead", re.IGNORECASE)


@attrs.frozen
class Completion:
    text: str = attrs.field(repr=False)
    """It may hold thinking, in the tags of the model's template."""
    ending: Ending
    thought: bool
    """Whether the server says that part of the reply's tokens went on thinking."""
    usage: Usage


class Chat(Protocol):
    async def ask(self, system: str, text: str, max_tokens: int) -> Completion: ...


@attrs.frozen
class FunctionChat:
    _function: Callable[[str], Awaitable[str | None]]

    async def ask(self, system: str, text: str, max_tokens: int) -> Completion:
        try:
            with as_compaction_errors():
                if not isawaitable(asked := self._function(f"{system}\n\n{text}")):
                    raise CompactionError("the summary function must be async", permanent=True)
                reply = await asked
        except CompactionError:
            raise
        except Exception as error:
            if overflow_of(error):
                raise ContextOverflow("the model refused the prompt as too long") from error
            raise
        if not isinstance(reply, str | None):
            said = f"the summary function returned {type(reply).__name__}, not text"
            raise CompactionError(said, usage=Usage())
        return Completion(reply or "", "unstated", False, Usage())


class OpenAIChat:
    def __init__(self, client: Any, options: Item, limit_field: str) -> None:
        from openai.types.chat.completion_create_params import CompletionCreateParamsBase

        self._endpoint = Endpoint(client, "chat.completions.create", CompletionCreateParamsBase)
        self._options = options
        self._limit_field = limit_field

    async def ask(self, system: str, text: str, max_tokens: int) -> Completion:
        messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]

        async def post(field: str) -> Item:
            return await self._endpoint.call(
                self._options | {"messages": messages, field: max_tokens}
            )

        field = self._limit_field
        try:
            reply = await post(field)
        except CompactionError as error:
            # Every server knows `max_tokens`, but OpenAI's reasoning models ask for its successor.
            said = str(error.__cause__)
            wants_successor = "max_completion_tokens" in said and _USE_THE_SUCCESSOR.search(said)
            if field != "max_tokens" or not (error.permanent and wants_successor):
                raise
            reply = await post("max_completion_tokens")
            self._limit_field = "max_completion_tokens"  # only now, as an error may quote a session
        return completion_of(reply, chat.DIALECT, self._options["model"])


class AnthropicChat:
    def __init__(self, client: Any, options: Item) -> None:
        from anthropic.types.message_create_params import MessageCreateParamsBase

        self._endpoint = Endpoint(client, "messages.create", MessageCreateParamsBase)
        self._options = options

    async def ask(self, system: str, text: str, max_tokens: int) -> Completion:
        request = {
            "system": system,
            "messages": [{"role": "user", "content": text}],
            "max_tokens": above_thinking(max_tokens, self._options),
        }
        reply = await self._endpoint.call(self._options | request)
        return completion_of(reply, anthropic.DIALECT, self._options["model"])


def above_thinking(max_tokens: int, options: Item) -> int:
    """Anthropic refuses a limit that does not exceed the thinking budget."""
    budget = count_at(options, "thinking", "budget_tokens")
    return max_tokens if max_tokens > budget else max_tokens + budget


def _check(holder: Item, usage: Usage) -> None:
    """A gateway that has already sent its status reports a failure in the body."""
    if not holder.get("error"):
        return
    cause = ErrorInReply(holder["error"])
    said = "the service answered 200 with an error"
    if overflow_of(cause):
        raise ContextOverflow(said, usage=usage) from cause
    pause = DEFAULT_PAUSE if cause.status_code == 429 else None
    raise CompactionError(said, retry_after=pause, usage=usage) from cause


def completion_of(body: Item, dialect: Dialect, model: str) -> Completion:
    usage = usage_of(body, dialect, model)
    for holder in (body, *(body.get("choices") or ())[:1]):
        _check(holder, usage)
    if not dialect.is_reply(body):
        return Completion("", "unstated", False, usage)
    reply = dialect.read_reply(body)
    parts = [part for item in reply.items for part in read(item).parts]
    text = "".join(part.text for part in parts if isinstance(part, Text))
    word = str(reply.stop_reason).lower()
    endings = (ending for ending, words in _ENDINGS.items() if word in words)
    thought = reply.thought or bool(bound(Binding.THINKING, parts))
    return Completion(text, next(endings, "not finished"), thought, usage)
