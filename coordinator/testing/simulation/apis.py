"""The three APIs as the simulation plays them: their rules, their replies and their clients."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, get_args
from unittest.mock import patch

from coordinator.testing.service import Rejection, check_chat, check_messages, check_window
from coordinator.testing.service.signatures import read_prefix
from coordinator.testing.simulation.names import Api, Item, Names, group, is_summary, item, items

MODEL = "simulated"

Answer = Callable[[list[Item]], Awaitable[Any]]


def check(api: Api, request: list[Item], signatures: bool) -> None:
    """Raise `Rejection` if the simulated service would refuse the request."""
    if api == "responses":
        check_window(request)
    elif api == "chat":
        check_chat(request)
    else:
        check_messages(request)
        if signatures and (strangers := read_prefix({}, request)[1]):
            raise Rejection(400, "thinking", f"{strangers[0]} is bound to another conversation")


def response_id(reply: Names) -> str:
    return f"resp_{group(reply[-1])}_"


def response(api: Api, request: list[Item], reply: Names, thinks: bool, tokens: int) -> Item:
    """On Responses, reasoning is an item with a name. Elsewhere it is inside the message."""
    if api == "responses":
        usage = {"total_tokens": tokens}
        return {"id": response_id(reply), "model": MODEL, "output": items(reply), "usage": usage}
    message = item(reply[-1], api)
    if api == "chat":
        choice = {"message": message | {"reasoning_content": "hm"} if thinks else message}
        return {"model": MODEL, "choices": [choice], "usage": {"total_tokens": tokens}}
    blocks = [{"type": "compaction", "content": f"{name}."} for name in reply if is_summary(name)]
    if thinks:
        prefix, _ = read_prefix({}, [*request, {"role": "assistant", "content": blocks}])
        blocks.append(prefix.thinking("hm", group(reply[-1]), account=""))
    return message | {
        "model": MODEL,
        "content": blocks + message["content"],
        "stop_reason": "tool_use" if reply[-1][0] == "c" else "end_turn",
        "usage": {"input_tokens": tokens},
    }


def output_of(response: Item) -> list[Item]:
    """What a caller who owns the history adds to it."""
    if "output" in response:
        return list(response["output"])
    if "choices" in response:
        return [response["choices"][0]["message"]]
    return [{"role": "assistant", "content": response["content"]}]


class _OpenAI:
    """As much of a client as `respond` and `stream` use."""

    def __init__(self, answer: Answer) -> None:
        self.responses = self.chat = self.completions = self.beta = self.messages = self
        self._answer = answer

    async def create(self, **body: Any) -> Any:
        return await self._answer(body["input"] if "input" in body else body["messages"])


class _Anthropic(_OpenAI):
    __module__ = "anthropic.simulated"  # the library tells the clients apart by their package


def client(api: Api, answer: Answer) -> object:
    return (_Anthropic if api == "anthropic" else _OpenAI)(answer)


@contextmanager
def plain_replies() -> Iterator[None]:
    """A reply that is given again stays JSON, so that neither client's package is needed."""
    with ExitStack() as patches:
        for api in get_args(Api):
            builder = f"coordinator.dialects.{api}.replies.construct"
            patches.enter_context(patch(builder, lambda path, value: value))
        yield
