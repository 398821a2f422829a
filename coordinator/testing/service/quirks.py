"""Rules that only some servers have, on any API."""

import attrs
import msgspec

from .items import INSTRUCTION_ROLES, all_parts, kind_of
from .wire import Api, Json, Rejection

_IMAGES = ("image", "image_url", "input_image", "computer_screenshot")
_TOO_LONG = {
    "responses": "The input of {tokens} tokens exceeds the context window of {limit}.",
    "chat": "This model's maximum context length is {limit} tokens. However, your messages "
    "resulted in {tokens} tokens.",
    "anthropic": "prompt is too long: {tokens} tokens > {limit} maximum",
}


@attrs.frozen
class Quirks:
    """`SimulatedService` has an option for each, and describes it."""

    alternating_roles: bool = False
    unique_call_ids: bool = False
    needs_reasoning_content: bool = False
    complete_items: bool = False
    max_call_id_length: int | None = None
    max_images: int | None = None
    llama_cpp: bool = False
    claude_gateway: bool = False
    overflow_in_reply: bool = False
    token_scale: float = 1
    refuses_cache_control: bool = False


def check_quirks(api: Api, window: list[Json], quirks: Quirks) -> None:
    _check_images(window, quirks)
    if api != "anthropic" and quirks.llama_cpp:
        _check_arguments(window)
    if api != "anthropic" and quirks.alternating_roles:
        _check_alternation(window, quirks)


def too_long(api: Api, tokens: int, limit: int, quirks: Quirks) -> Rejection:
    if quirks.overflow_in_reply:
        return Rejection(200, "invalid_request", "The request failed: the context window is full.")
    if quirks.llama_cpp:
        said = f"request ({tokens} tokens) exceeds the available context size ({limit} tokens)"
        return Rejection(400, "exceed_context_size_error", said)
    said = _TOO_LONG[api].format(tokens=tokens, limit=limit)
    return Rejection(400, "context_length_exceeded", said)


def _check_images(window: list[Json], quirks: Quirks) -> None:
    if quirks.max_images is None:
        return
    found = sum(part.get("type") in _IMAGES for part in all_parts(window))
    if found and not quirks.max_images:
        status = 500 if quirks.llama_cpp else 400
        raise Rejection(status, "text_only", "image input is not supported by this model")
    if found > quirks.max_images:
        said = f"Too much media: 0 document pages + {found} images > {quirks.max_images}"
        raise Rejection(400, "too_many_images", said)


def _check_arguments(window: list[Json]) -> None:
    """llama.cpp parses the arguments of old calls, to hand them to the template as objects."""
    calls = [item for item in window if item.get("type") == "function_call"]
    calls += [call.get("function", {}) for item in window for call in item.get("tool_calls") or ()]
    for call in calls:
        try:
            msgspec.json.decode(call.get("arguments", "{}"))
        except msgspec.DecodeError:
            said = (
                "Failed to parse tool call arguments as JSON: [json.exception.parse_error.101] "
                f"syntax error; last read: '{call['arguments'][-40:]}'"
            )
            raise Rejection(500, "invalid_arguments", said) from None


def _check_alternation(window: list[Json], quirks: Quirks) -> None:
    """As Mistral's template does: one system message may lead, and tool rounds do not count."""
    roles = []
    for item, following in zip(window, [*window[1:], {}], strict=False):
        calls = item.get("tool_calls") or following.get("type") == "function_call"
        role = item["role"] if kind_of(item) == "message" else "tool"
        if role != "tool" and not (role == "assistant" and calls):
            roles.append(role)
    if roles and roles[0] in INSTRUCTION_ROLES:
        del roles[0]
    if any(role != ("user", "assistant")[at % 2] for at, role in enumerate(roles)):
        said = "Conversation roles must alternate user/assistant/user/assistant."
        if quirks.llama_cpp:
            raise Rejection(500, "roles_must_alternate", f"Error: Jinja Exception: {said}")
        raise Rejection(400, "roles_must_alternate", said)
