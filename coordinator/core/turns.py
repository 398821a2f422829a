"""Whose turn it is, and what became of each turn that had a key.

A turn claims the session with its read, and lets go with its last write or with `EndTurn`.

    a lease        keeps out other turns, or with `overlap` only those of the same key
    a first turn   gives a session that has nothing stored a head, so that a delete can end it
    a key          goes on record with the turn's first write, so an earlier failure frees it

A write is accepted for as long as its lease is in the head. The lease's time only decides when
another turn may take it out.
"""

from typing import NoReturn

from msgspec.structs import replace

from coordinator.core import log, spans
from coordinator.core import messages as m
from coordinator.core.context import Context
from coordinator.core.records import NO_HEAD, Claim, Head, KeyedTurn, Lease, Run
from coordinator.core.state import State
from coordinator.errors import AlreadyAnswered, SessionBusy, TurnIncomplete, TurnTakenOver
from coordinator.items.bodies import items_of

LAPSED_LEASES = 8
"""Kept although their time is up, since their holders may only be slow."""


def take(state: State, claim: Claim, context: Context) -> None:
    head, now = state.head, context.now
    log.refuse_if_followed(head)
    live = _live_rivals(head, claim, now)
    if claim.key and not any(log.is_repeat(other.key, claim.key) for other in live):
        for earlier in head.keyed_turns:
            if log.is_repeat(earlier.key, claim.key):
                _refuse_repeat(state, earlier)
    if must_wait(head, claim, now):
        raise SessionBusy("another turn of this session is still under way")

    lapsed = [lease for lease in head.leases if not lease.left(now)]
    for lease in lapsed:
        if _excludes(claim, lease.claim) or lease not in lapsed[-LAPSED_LEASES:]:
            _remove(state, lease.claim)
    _remove(state, claim)
    if claim.needs_lease:
        state.change(leases=(*state.head.leases, Lease(now, context.limits.lease_seconds, claim)))
    if not head.exists:
        first_turns = (*state.head.first_turns, claim.holder)
        state.change(incarnation=head.incarnation or context.new_id(), first_turns=first_turns)


def must_wait(head: Head, claim: Claim, now: float) -> bool:
    return any(_excludes(claim, other) for other in _live_rivals(head, claim, now))


def _live_rivals(head: Head, claim: Claim, now: float) -> list[Claim]:
    """A lease of the same holder is left from an earlier turn, which failed to release it."""
    live = (lease.claim for lease in head.leases if lease.left(now))
    return [other for other in live if other.holder != claim.holder]


def _excludes(claim: Claim, other: Claim) -> bool:
    same_key = bool(claim.key) and claim.key[: log.NAME_BYTES] == other.key[: log.NAME_BYTES]
    return same_key or (claim.exclusive and other.exclusive)


def _refuse_repeat(state: State, earlier: KeyedTurn) -> NoReturn:
    if not earlier.finished or log.any_deleted(state.head, earlier.items):
        raise TurnIncomplete(
            "the turn with this key was cut short, or some of it has been deleted; "
            "use a new key to ask again"
        )
    reply = earlier.reply
    if reply is None or spans.within(reply, stop=state.head.log.floor):
        raise AlreadyAnswered(None)
    raise AlreadyAnswered(items_of(state.originals(reply)) if reply else [])


def holds(head: Head, claim: Claim) -> bool:
    """Whether the head has anything for this turn to release."""
    return claim.holder in head.first_turns or any(lease.claim == claim for lease in head.leases)


def refuse_if_taken_over(head: Head, claim: Claim) -> None:
    if claim.needs_lease and not holds(head, claim):
        raise TurnTakenOver(
            "this turn's worker was silent for longer than Limits.lease_seconds, and another turn "
            "has taken over the session, so this one stores no more"
        )


def wrote(state: State, write: m.TurnWrite, run: Run, context: Context) -> None:
    if key := write.claim.key:
        stop = state.head.log.next_id
        reply = None if write.reply is None else spans.add((), stop - write.reply, stop)
        others = [turn for turn in state.head.keyed_turns if turn.key != key]
        latest = KeyedTurn(key, run.own, reply, finished=write.last and write.whole)
        state.change(keyed_turns=(*others, latest)[-context.limits.turn_keys :])
    if write.last:
        _remove(state, write.claim)


def renew(state: State, message: m.RenewTurn, context: Context) -> None:
    def renewed(lease: Lease) -> Lease:
        due = lease.claim == message.claim and lease.is_due(context.now)
        return replace(lease, since=context.now) if due else lease

    state.change(leases=tuple(map(renewed, state.head.leases)))


def end(state: State, message: m.EndTurn, context: Context) -> None:
    head, claim, run = state.head, message.claim, message.finished
    if head.first_turns == (claim.holder,):
        state.start_over(NO_HEAD)
        return
    _remove(state, claim)
    if run is not None and run.incarnation == head.incarnation:
        keyed_turns = (
            replace(turn, finished=True) if (turn.key, turn.items) == (claim.key, run.own) else turn
            for turn in head.keyed_turns
        )
        state.change(keyed_turns=tuple(keyed_turns))


def _remove(state: State, claim: Claim) -> None:
    head = state.head
    if head.leases or head.first_turns:
        state.change(
            leases=tuple(lease for lease in head.leases if lease.claim.holder != claim.holder),
            first_turns=tuple(holder for holder in head.first_turns if holder != claim.holder),
        )
