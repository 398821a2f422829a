"""A format 1 head as a current one. Pure."""

from coordinator.core import spans
from coordinator.core.records import (
    BackingOff,
    Checkpoints,
    Compaction,
    Head,
    Idle,
    Log,
    Marks,
    Pause,
    ResponseRef,
    Run,
    Runs,
    Size,
)
from coordinator.items.entry import Style
from coordinator.migrations import format1
from coordinator.outcomes import Reason
from coordinator.usage import Usage

_REASONS: dict[str | None, Reason] = {reason.value: reason for reason in Reason}


def new_head(
    old: format1.Head, incarnation: int, log: Log, checkpoints: Checkpoints, surplus: int
) -> Head:
    """`surplus` is how many more tokens format 1 estimated for the window than we do."""
    return Head(
        incarnation,
        log,
        checkpoints,
        _marks(old),
        _runs(old, incarnation, checkpoints.last_made),
        Size(correction=old.bias and old.bias + surplus, unremoved=old.overhead),
        _compaction(old),
        append_keys=old.keys,
    )


def new_log(old: format1.Head, ids: spans.Spans, apis: int) -> Log:
    # When the latest deletion happened was not recorded, so it counts as the latest change.
    deleted_from = old.length != old.next_serial - 1
    return Log(
        ids,
        old.next_serial,
        apis,
        revision=old.shape,
        rewritten=old.shape if deleted_from else 0,
        floor=(ids[0] if ids else old.next_serial) if old.floor else 0,
        dropped=old.floor,
        cleared=old.cleared,
    )


def new_usage(old: format1.Usage) -> Usage:
    return Usage(old.input_tokens, old.output_tokens, old.calls)


def _marks(old: format1.Head) -> Marks:
    # Whether a request came after an unconfirmed item was not recorded. So the horizon is put
    # before the first of them, and automatic cuts stop there until the next request.
    horizon = max(1, min(*old.loose[:1], *old.pending[:1], old.next_serial, spans.HIGHEST))
    return Marks(
        appended=old.loose,
        unseen=old.pending,
        horizon=0 if old.coverage is None else horizon,
        withheld=old.withheld,
        frontier=old.frontier,
        unobserved=old.coverage == "unknown",
    )


def _runs(old: format1.Head, incarnation: int, last_made: int) -> Runs:
    def pause(p: format1.Pause) -> Pause:
        # Which summary it had was not recorded, and is known only if the window is the same.
        had = spans.within(p.had, last_made if p.run.shape == old.shape else 1)
        run = Run(incarnation, p.run.shape, p.run.read, p.run.whole, p.run.own)
        return Pause(p.links, run, had)

    return Runs(
        Style(old.style.omit_reasoning_ids, old.style.unstored),
        tuple(ResponseRef(ref.id, ref.holds, ref.exact) for ref in old.responses),
        tuple(map(pause, old.pauses)),
        deferred=old.undecided,
    )


def _compaction(old: format1.Head) -> Compaction:
    phase: Idle | BackingOff = Idle()
    if (last := old.failure) is not None:
        phase = BackingOff(last.at, last.backoff, last.count, last.error, last.refused_tokens)
    skip = _REASONS.get(old.last_skip)
    return Compaction(phase, new_usage(old.usage), old.asked, skip, old.stalls)
