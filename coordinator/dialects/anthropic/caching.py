"""Anthropic's prompt cache, which holds a request only up to a block that is marked."""

from coordinator.dialects.envelopes import changed
from coordinator.dialects.parts import Binding, bound
from coordinator.dialects.prefixes import may_be_marked
from coordinator.dialects.protocol import chosen_options, tool_types
from coordinator.dialects.reading import content_of
from coordinator.items.bodies import Item, item_of
from coordinator.items.entry import MODEL_MADE, PIN, Entry, Kind
from coordinator.items.pairing import first_of_input, last_question

SECONDS = 300

_PREFIX_OPTIONS = ("system", "tools", "tool_choice", "thinking", "cache_control", "betas")
_RUN_BY_THE_CALLER = ("custom", "bash_", "text_editor_", "memory_", "computer_")


def with_markers(window: list[Entry]) -> list[Entry]:
    """Mark where this request ends, and where the one before it did.

    The service looks only twenty blocks back from a marker, and one round may add more. A block is
    marked, and not the request, which Bedrock and Vertex would refuse.
    """
    if any(_is_marked(window[index]) for index in may_be_marked(window)):
        return window
    marked = list(window)
    # There may be four, and a summary call holds no pins, so it could not read past one.
    lasting = _ends_before_pins(window) or _end_before_the_turn(window)
    for index in {*_request_ends(window), *lasting}:
        message = item_of(window[index])
        if isinstance(text := message.get("content"), str):
            message["content"] = [{"type": "text", "text": text}]
        match message.get("content"):
            case [*_, dict(block)]:
                block["cache_control"] = {"type": "ephemeral"}
                marked[index] = changed(window[index], message)
    return marked


def _is_marked(entry: Entry) -> bool:
    return bool(bound(Binding.CACHE_MARKER, content_of(entry).parts))


def _request_ends(window: list[Entry]) -> list[int]:
    """The indexes of the last two messages of the user's that a reply follows, or will."""
    ends: list[int] = []
    before_reply = True
    for index in reversed(range(len(window))):
        kind = window[index].kind
        if before_reply and kind in (Kind.USER, Kind.OUTPUT):
            ends.append(index)
            if len(ends) == 2:
                break
            before_reply = False
        before_reply = before_reply or kind in MODEL_MADE
    return ends


def _end_before_the_turn(window: list[Entry]) -> list[int]:
    """A summary most often stops there, and an entry that no marker renews expires."""
    asked = last_question(window)
    return [] if asked is None else _request_ends(window[: first_of_input(window, asked)])[:1]


def _ends_before_pins(window: list[Entry]) -> list[int]:
    """The cache must hold what precedes the newest pin, in case that is replaced.

    If it has just been, its old text most likely stood before the previous question. The entry
    that ends there may be too far back for any other marker to find.
    """
    pins = [at for at, entry in enumerate(window) if entry.traits & PIN and entry.kind is Kind.USER]
    if not pins:
        return []
    asked = last_question(window[: pins[-1]])
    starts = (pins[-1], 0 if asked is None else first_of_input(window, asked))
    return [at - 1 for at in starts if at and window[at - 1].kind is not Kind.INSTRUCTION]


def repeatable(options: Item) -> Item | None:
    is_inert = all(str(type).startswith(_RUN_BY_THE_CALLER) for type in tool_types(options))
    has_servers = "mcp_servers" in options
    return chosen_options(options, _PREFIX_OPTIONS) if is_inert and not has_servers else None
