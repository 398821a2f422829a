"""A chat model that is sent the session's window, for a graph that takes no middleware.

It is a plain `Runnable` with no run of its own. Callbacks and traces see the model's run, once.
"""

from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, closing
from functools import partial
from typing import Any, NamedTuple

import attrs
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import AIMessage, AIMessageChunk, BaseMessage
from langchain_core.messages.ai import add_ai_message_chunks
from langchain_core.runnables import (
    Runnable,
    RunnableConfig,
    RunnableParallel,
    RunnableSequence,
    ensure_config,
)
from langchain_core.runnables.base import RunnableBindingBase

from coordinator.blocking import awaitable, run_at_once
from coordinator.dialects.protocol import ModelReply
from coordinator.engine import Engine
from coordinator.errors import InvalidInput
from coordinator.frameworks.history import FrameworkHistory
from coordinator.langchain.models import history_for, outline, read_reply, stamps_for
from coordinator.langchain.shown import OutputWatch
from coordinator.requests.request import Request
from coordinator.sending import adapters

OnEngine = Callable[[Callable[[Engine], Awaitable[Any]]], Awaitable[Any]]
SessionId = Callable[[list[BaseMessage], RunnableConfig], str]


class WrappedModel(Runnable[LanguageModelInput, Any]):
    def __init__(
        self,
        runnable: Runnable[Any, Any],
        session_id: SessionId,
        on_host: OnEngine,
        on_blocking_host: OnEngine,
    ) -> None:
        self._runnable: Any = runnable
        self._model, self._bound = _model_in(runnable)
        self._session_id = session_id
        self._on_host, self._on_blocking_host = on_host, on_blocking_host

    def bind_tools(self, *args: Any, **kwargs: Any) -> "WrappedModel":
        return self._around(self._runnable.bind_tools(*args, **kwargs))

    def with_structured_output(self, *args: Any, **kwargs: Any) -> "WrappedModel":
        return self._around(self._runnable.with_structured_output(*args, **kwargs))

    def _around(self, runnable: Runnable[Any, Any]) -> "WrappedModel":
        return WrappedModel(runnable, self._session_id, self._on_host, self._on_blocking_host)

    async def ainvoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        send = partial(self._runnable.ainvoke, config=config, **kwargs)
        return await _invoke(self._history(input, config, kwargs), send, self._on_host)

    def invoke(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Any:
        send = awaitable(partial(self._runnable.invoke, config=config, **kwargs))
        history = self._history(input, config, kwargs)
        return run_at_once(_invoke(history, send, self._on_blocking_host))

    def astream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> AsyncIterator[Any]:
        send = partial(self._runnable.astream, config=config, **kwargs)
        return _stream(self._history(input, config, kwargs), send, self._on_host)

    def stream(
        self, input: LanguageModelInput, config: RunnableConfig | None = None, **kwargs: Any
    ) -> Iterator[Any]:
        async def send(messages: list[BaseMessage]) -> AsyncGenerator[Any, None]:
            with closing(self._runnable.stream(messages, config, **kwargs)) as chunks:
                for chunk in chunks:
                    yield chunk

        chunks = _stream(self._history(input, config, kwargs), send, self._on_blocking_host)
        try:
            while True:
                yield run_at_once(chunks.asend(None))
        except StopAsyncIteration:
            return
        finally:
            run_at_once(chunks.aclose())

    def _history(
        self, input: LanguageModelInput, config: RunnableConfig | None, kwargs: Mapping[str, Any]
    ) -> FrameworkHistory[BaseMessage]:
        messages, settings = self._model._convert_input(input).to_messages(), self._bound | kwargs
        fixed = [*(settings.get("tools") or ()), settings.get("response_format") or ""]
        session_id = self._session_id(messages, ensure_config(config))
        return history_for(self._model, settings, session_id, messages, map(outline, fixed))


def _model_in(runnable: object) -> tuple[BaseChatModel, Any]:
    """The chat model that gets the runnable's input, and the arguments that are bound to it."""
    match runnable:
        case BaseChatModel():
            return runnable, {}
        case RunnableBindingBase():
            model, bound = _model_in(runnable.bound)
            return model, {**bound, **runnable.kwargs}
        case RunnableSequence():
            return _model_in(runnable.first)
        case RunnableParallel() if "raw" in runnable.steps__:  # from `include_raw`
            return _model_in(runnable.steps__["raw"])
    raise InvalidInput(
        f"wrap takes a chat model, not {type(runnable).__name__}; "
        "wrap the model first, and then add prompts or fallbacks to the result"
    )


async def _invoke(
    history: FrameworkHistory[BaseMessage], send: Callable[..., Awaitable[Any]], on_host: OnEngine
) -> Any:
    await on_host(history.open)
    adapter = _Invocation(history, send)
    return await adapters.send(history.call, adapter, lambda call: on_host(lambda _: call()))


async def _stream(
    history: FrameworkHistory[BaseMessage], send: Callable[..., Any], on_host: OnEngine
) -> AsyncGenerator[Any, None]:
    await on_host(history.open)
    adapter = _Chunks(history, send)
    events = adapters.stream(history.call, adapter, lambda call: on_host(lambda _: call()))
    async with aclosing(events):
        async for event in events:
            if not isinstance(event, _End):
                yield event
            elif event.reply is not None and (stamps := stamps_for(history, event.reply)):
                yield AIMessageChunk(content="", id=event.reply.id, response_metadata=stamps)


def _message_in(output: object) -> AIMessage | None:
    """A parser's output has none, unless it was asked to include it."""
    message = output.get("raw") if isinstance(output, dict) else output
    return message if isinstance(message, AIMessage) else None


@attrs.frozen
class _Invocation(adapters.Adapter):
    _history: FrameworkHistory[BaseMessage]
    _send: Callable[..., Awaitable[Any]]
    _watch: OutputWatch = attrs.Factory(OutputWatch)

    async def send(self, request: Request) -> Any:
        with self._watch.watching():
            return await self._send(self._history.window())

    def may_have_acted(self, error: Exception) -> bool:
        return self._watch.saw_output

    def read(self, response: Any) -> ModelReply:
        return read_reply(self._history, _message_in(response))


class _End(NamedTuple):
    """Follows the last chunk, with the sum of them all."""

    reply: AIMessage | None


@attrs.frozen
class _Chunks(adapters.StreamAdapter):
    _history: FrameworkHistory[BaseMessage]
    _send: Callable[..., AsyncGenerator[Any, None]]

    async def events(self, request: Request) -> AsyncGenerator[Any, None]:
        parts: list[AIMessageChunk] = []
        async with aclosing(self._send(self._history.window())) as chunks:
            async for chunk in chunks:
                if isinstance(chunk, AIMessageChunk):
                    parts.append(chunk)
                elif (whole := _message_in(chunk)) and not isinstance(whole, AIMessageChunk):
                    read_reply(self._history, whole)  # a model that cannot stream; this stamps it
                yield chunk
        yield _End(add_ai_message_chunks(*parts) if parts else None)

    def shows_output(self, event: Any) -> bool:
        if not isinstance(event, AIMessageChunk):
            return True
        return bool(event.content or event.tool_call_chunks or event.additional_kwargs)

    def reply_in(self, event: Any) -> ModelReply | None:
        return read_reply(self._history, event.reply) if isinstance(event, _End) else None
