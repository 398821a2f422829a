"""Pins: named texts that every request holds. They are beside the transcript, not in it.

Each is a row of its own, so the head holds neither names nor texts, and one that is replaced or
unpinned is swept like any deleted row. `requests/pinning.py` puts them into a request.
"""

from collections.abc import Sequence

from coordinator.core import messages as m
from coordinator.core import spans
from coordinator.core.context import Context
from coordinator.core.records import Head, Pin, Pins
from coordinator.core.state import State
from coordinator.errors import InvalidInput
from coordinator.limits import Limits

CONTEXT_SHARE = 1 / 2
"""No request can do without its pins, so they must leave room for a conversation."""


def pin(state: State, message: m.SetPin, context: Context) -> None:
    """The same text again changes nothing, so the pin keeps its place and the cache holds."""
    head, old = state.head, state.window.pins
    if any((each.name, each.text) == (message.name, message.text) for each in old):
        return
    new = Pin(head.pins.next_key, message.name, message.text, message.tokens, _next_place(head))
    pins = (*(each for each in old if each.name != message.name), new)
    # Limits may have been lowered since. That must not stand in the way of making pins smaller.
    if len(pins) > len(old) or _bytes(pins) > _bytes(old):
        check_limits(pins, context.limits)
        _check_room(pins, context.policy(head).context_tokens)
    state.change(incarnation=head.incarnation or context.new_id(), first_turns=())
    hold(state, pins)


def unpin(state: State, message: m.Unpin, context: Context) -> bool:
    old = state.window.pins
    hold(state, tuple(each for each in old if each.name != message.name))
    return len(state.window.pins) < len(old)


def get_pins(state: State, message: m.GetPins, context: Context) -> Sequence[Pin]:
    return state.window.pins


def hold(state: State, pins: Sequence[Pin]) -> None:
    """Make these the session's pins. Their keys rise."""
    old, keys = state.head.pins, spans.of(each.key for each in pins)
    state.doom(spans.minus(old.keys, keys))
    state.added += [each for each in pins if not spans.holds(old.keys, each.key)]
    state.change(pins=Pins(keys, max((old.next_key, *keys[-1:]))))
    state.window.pins = pins


def _next_place(head: Head) -> int:
    """A framework stores a reply only after its tools have run, or with its next call. So that
    reply comes before a pin that is set now, although it will be stored later."""
    is_reply_unstored = head.followed is not None or bool(head.runs.pauses)
    return head.end + is_reply_unstored


def check_limits(pins: Sequence[Pin], limits: Limits) -> None:
    if len(pins) > limits.pins:
        raise InvalidInput(
            f"a session has at most {limits.pins:,} pins (Limits.pins); unpin one first"
        )
    if (size := _bytes(pins)) > limits.pin_bytes:
        raise InvalidInput(
            f"the session's pins would take {size:,} bytes, which is past Limits.pin_bytes "
            f"({limits.pin_bytes:,}); shorten or unpin one"
        )


def _check_room(pins: Sequence[Pin], context_tokens: int | None) -> None:
    tokens = sum(each.tokens for each in pins)
    if context_tokens is not None and tokens > context_tokens * CONTEXT_SHARE:
        raise InvalidInput(
            f"the session's pins would take about {tokens:,} tokens, which is more than half of "
            f"the model's context ({context_tokens:,}); shorten or unpin one"
        )


def _bytes(pins: Sequence[Pin]) -> int:
    return sum(len(each.name.encode()) + len(each.text.encode()) for each in pins)
