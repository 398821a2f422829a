"""Claude behind Chat Completions, as LiteLLM serves it: Anthropic's rules reach Chat messages."""

from itertools import takewhile

from .items import INSTRUCTION_ROLES, THOUGHT, blocks_of
from .messages_rules import check_cache_markers, check_thinking
from .signatures import read_prefix
from .wire import Json


def check_gateway(body: Json, account: str) -> None:
    check_cache_markers(request := _as_messages_request(body))
    check_thinking(request, account)


def thinking_block(body: Json, name: str, account: str) -> Json:
    request = _as_messages_request(body)
    return read_prefix(request, request["messages"])[0].thinking(THOUGHT, name, account)


def _as_messages_request(body: Json) -> Json:
    opening = list(takewhile(lambda m: m["role"] in INSTRUCTION_ROLES, body["messages"]))
    return {
        "system": [block for message in opening for block in _blocks(message)],
        "tools": body.get("tools"),
        "messages": [
            {"role": message["role"], "content": _blocks(message)}
            for message in body["messages"][len(opening) :]
        ],
    }


def _blocks(message: Json) -> list[Json]:
    blocks = [*(message.get("thinking_blocks") or ())]
    blocks += blocks_of(message) if message.get("content") else ()
    for call in message.get("tool_calls") or ():
        blocks.append({**call, "type": "tool_use", "input": call.get("function")})
    if blocks and message.get("cache_control"):
        blocks[-1] = {**blocks[-1], "cache_control": message["cache_control"]}
    return blocks
