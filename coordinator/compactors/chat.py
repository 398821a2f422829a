"""One question to a chat model, through an OpenAI or an Anthropic client."""

import re
from typing import Any, Literal

import attrs

from coordinator.compactors.api import (
    anthropic_usage,
    as_arguments,
    count_at,
    openai_usage,
    raw_json,
)
from coordinator.errors import CompactionError
from coordinator.grammars.payloads import Item
from coordinator.usage import Usage

Ending = Literal["finished", "cut off", "refused"]

_ENDINGS: dict[str, Ending] = {
    "length": "cut off",
    "model_length": "cut off",
    "max_tokens": "cut off",
    "model_context_window_exceeded": "cut off",
    "content_filter": "refused",
    "refusal": "refused",
}
# Some templates open the tag in the prompt, so the reply only closes it.
_THINKING = re.compile(
    r"\A\s*(<(think|thinking|thought)>.*?(</\2>|\Z)|\[THINK\].*?(\[/THINK\]|\Z)"
    r"|(?:(?!<think>).)*?^</think>)",
    re.DOTALL | re.MULTILINE,
)


@attrs.frozen
class Answer:
    text: str = attrs.field(repr=False)
    ending: Ending
    thought: bool
    """Whether the model spent part of the reply's tokens on thinking."""
    usage: Usage


class OpenAIChat:
    def __init__(self, client: Any, options: Item, limit_field: str) -> None:
        self._create = client.with_options(max_retries=0).chat.completions.with_raw_response.create
        self._options = options
        self._limit_field = limit_field

    async def ask(self, system: str, text: str, max_tokens: int) -> Answer:
        field = self._limit_field
        messages = [{"role": "system", "content": system}, {"role": "user", "content": text}]
        arguments = as_arguments(self._options, {field: max_tokens})
        try:
            reply = await raw_json(self._create(messages=messages, **arguments))
        except CompactionError as error:
            # Every server knows `max_tokens`, but OpenAI's reasoning models ask for its successor.
            wants_successor = error.permanent and "max_completion_tokens" in str(error.__cause__)
            if field != "max_tokens" or not wants_successor:
                raise
            self._limit_field = "max_completion_tokens"
            return await self.ask(system, text, max_tokens)

        usage = openai_usage(reply, self._options["model"], "prompt_tokens", "completion_tokens")
        match reply:
            case {"choices": [{"message": dict(message)} as choice, *_]}:
                reason = "refusal" if message.get("refusal") else choice.get("finish_reason")
                thought = (
                    message.get("reasoning_content")
                    or message.get("reasoning")
                    or count_at(reply, "usage", "completion_tokens_details", "reasoning_tokens")
                )
                return _answer(message.get("content"), reason, bool(thought), usage)
        return Answer("", "finished", False, usage)


class AnthropicChat:
    def __init__(self, client: Any, options: Item) -> None:
        self._create = client.with_options(max_retries=0).messages.with_raw_response.create
        self._options = options

    async def ask(self, system: str, text: str, max_tokens: int) -> Answer:
        budget = count_at(self._options, "thinking", "budget_tokens")
        reply = await raw_json(
            self._create(
                system=system,
                messages=[{"role": "user", "content": text}],
                # The service refuses a limit that does not exceed the thinking budget.
                max_tokens=max_tokens if max_tokens > budget else max_tokens + budget,
                **as_arguments(self._options, {}),
            )
        )
        usage = anthropic_usage(reply, self._options["model"])
        return _answer(reply.get("content"), reply.get("stop_reason"), False, usage)


def _answer(content: object, reason: object, thought: bool, usage: Usage) -> Answer:
    text = content if isinstance(content, str) else ""
    for block in content if isinstance(content, list) else ():
        match block:
            case {"type": "text" | "output_text", "text": str(part)}:
                text += part
            case {"type": "thinking" | "redacted_thinking" | "reasoning"}:
                thought = True
    text, tags = _THINKING.subn("", text)
    return Answer(text.strip(), _ENDINGS.get(str(reason), "finished"), thought or tags > 0, usage)
