"""What a turn's model call leaves in the head: its bill, and the state of the prompt cache."""

from msgspec.structs import replace

from coordinator.core import messages as m
from coordinator.core.context import Context
from coordinator.core.records import Calls
from coordinator.core.state import State

FREE_WRITES = 3
"""After so many unread writes we mark a request only if the cache is likely to be read."""
LIKELY_WRITES = 6
"""After so many we only try now and then."""
CALLS_BETWEEN_TRIES = 16


def called(state: State, message: m.Called, context: Context) -> None:
    head, usage = state.head, message.usage
    is_ours = message.run.incarnation in (0, head.incarnation) or head.log.cleared
    if not (head.incarnation and is_ours):
        return
    calls = replace(head.calls, usage=head.calls.usage + usage)
    if message.prefix is not None:
        unread = 0 if usage.cached_tokens else calls.unread_writes + bool(usage.cache_write_tokens)
        calls = replace(calls, prefix=message.prefix, at=context.now, unread_writes=unread)
        # The instructions of a conversation that was cleared may tell of it.
        if message.run.incarnation == head.incarnation:
            state.window.turn_settings = message.settings
    if message.refused_marker:
        until = context.now + context.limits.relearn_seconds
        calls = replace(calls, refuser=message.model, refused_until=until)
    state.change(calls=calls)


def is_cached(calls: Calls, prefix: int, now: float, lifetime: float) -> bool:
    """Whether a request with this prefix could still read what the latest one left."""
    return calls.prefix == prefix and now - calls.at < lifetime


def is_worth_marking(calls: Calls, model: str, now: float, is_warm: bool) -> bool:
    """A write costs a quarter more than plain input and a read nine tenths less, so we give up
    slowly. It takes two marked requests in a row to see a read."""
    if calls.refuser == model and now < calls.refused_until:
        return False
    is_a_try = calls.usage.calls % CALLS_BETWEEN_TRIES < 2
    unread = calls.unread_writes
    return unread < FREE_WRITES or (is_warm and (unread < LIKELY_WRITES or is_a_try))
