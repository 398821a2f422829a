"""What makes a list of Chat Completions messages acceptable."""

from collections.abc import Iterable

import msgspec

from .items import INSTRUCTION_ROLES, ItemLike, as_dicts, parts_of, text_of
from .pairing import check_unique_calls
from .quirks import Quirks, check_quirks
from .wire import Json, Rejection

_ROLES = (*INSTRUCTION_ROLES, "user", "assistant", "tool", "function")
_PARTS = ("text", "refusal", "image_url", "input_audio", "file", "thinking")


def check_chat(messages: Iterable[ItemLike], *, alternating_roles: bool = False) -> None:
    """Raise `Rejection` if Chat Completions would refuse these messages on their structure."""
    window, quirks = as_dicts(messages), Quirks(alternating_roles=alternating_roles)
    check_conversation(window, quirks)
    check_quirks("chat", window, quirks)


def check_conversation(messages: list[Json], quirks: Quirks) -> None:
    for index, message in enumerate(messages):
        _check_message(message, index)
    _check_pairs(messages)
    if quirks.max_call_id_length is not None:
        _check_id_lengths(messages, quirks.max_call_id_length)
    if quirks.unique_call_ids:
        check_unique_calls(call["id"] for m in messages for call in m.get("tool_calls") or ())
    if quirks.needs_reasoning_content:
        _check_reasoning(messages)


def asks_for_summary(body: Json) -> bool:
    """Whether a Chat or Messages request is instructions and one text, to be summarised.

    It is if the text starts with an item in JSON, or the instructions start with "Summar".
    """
    match body:
        case {"tools": [_, *_]}:
            return False
        case {"messages": [{"role": "system", "content": system}, {"content": str(text)}]}:
            pass
        case {"system": system, "messages": [{"content": str(text)}]}:
            pass
        case _:
            return False
    if text_of({"role": "system", "content": system}).lower().startswith("summar"):
        return True
    try:
        first = msgspec.json.decode(text.partition("\n")[0], type=Json)
    except msgspec.DecodeError:
        return False
    return "role" in first or "type" in first


def _check_message(message: Json, index: int) -> None:
    role, content, calls = message.get("role"), message.get("content"), message.get("tool_calls")
    if role not in _ROLES:
        raise _invalid(index, "role", f"it cannot be {role!r}")
    if calls is not None:
        if role != "assistant" or not calls or not isinstance(calls, list):
            raise _invalid(index, "tool_calls", "expected an assistant's list of at least one")
        if not all(map(_is_call, calls)):
            raise _invalid(index, "tool_calls", "a call needs an id, a name and string arguments")
    if role == "tool" and not isinstance(message.get("tool_call_id"), str):
        raise _invalid(index, "tool_call_id", "it is required")
    if isinstance(content, list):
        if sum(part.get("type") in _PARTS for part in parts_of(message)) < len(content):
            raise _invalid(index, "content", f"each part's type must be one of {_PARTS}")
        if role != "user" and any(part["type"] == "image_url" for part in content):
            raise _invalid(index, "content", "image URLs are only allowed for the role 'user'")
    elif not isinstance(content, str) and not (
        content is None
        and any(map(message.get, ("tool_calls", "function_call", "refusal", "audio")))
    ):
        raise _invalid(index, "content", "expected a string or a list of parts")


def _is_call(call: object) -> bool:
    match call:
        case {"id": str(), "function": {"name": str(), "arguments": str()}}:
            return True
        case {"id": str(), "custom": {"name": str(), "input": str()}}:
            return True
    return False


def _check_pairs(messages: list[Json]) -> None:
    waiting: list[str] = []  # a list, since ids may repeat or be empty
    for index, message in enumerate([*messages, {"role": "end"}]):
        if message["role"] == "tool":
            if message["tool_call_id"] not in waiting:
                said = f"'messages[{index}]' has the role 'tool' but answers no preceding call."
                raise Rejection(400, "missing_tool_call", said)
            waiting.remove(message["tool_call_id"])
        elif waiting:
            said = f"No tool message follows for these tool_call_ids: {', '.join(waiting)}."
            raise Rejection(400, "missing_tool_output", said)
        else:
            waiting = [call["id"] for call in message.get("tool_calls") or ()]


def _check_id_lengths(messages: list[Json], most: int) -> None:
    for index, message in enumerate(messages):
        for at, call in enumerate(message.get("tool_calls") or ()):
            if len(call["id"]) > most:
                param = f"messages[{index}].tool_calls[{at}].id"
                said = f"Invalid '{param}': string too long. Expected a maximum length of {most}."
                raise Rejection(400, "string_above_max_length", said, param=param)


def _check_reasoning(messages: list[Json]) -> None:
    for index, message in reversed(list(enumerate(messages))):
        if message["role"] == "user":
            return
        if message.get("tool_calls") and "reasoning_content" not in message:
            raise _invalid(index, "reasoning_content", "the current turn's calls must keep it")


def _invalid(index: int, field: str, why: str) -> Rejection:
    return Rejection(400, "invalid_value", f"Invalid 'messages[{index}].{field}': {why}.")
