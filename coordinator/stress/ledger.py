"""What one round's answers promised, held against what its session holds.

A round begins with a clear, so a ledger needs nothing of earlier rounds: whatever it does not
know has come back from the dead. It shares no logic with the host.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from enum import StrEnum
from typing import NamedTuple

import msgspec

from coordinator.items.bodies import Item
from coordinator.requests.our_messages import kept_in
from coordinator.stress.calls import Answer, Append, Outcome, Pop, TakeTurn, Work
from coordinator.testing import folded_texts, texts


class Violation(StrEnum):
    LOST = "lost"
    DOUBLED = "doubled"
    REVIVED = "revived"
    PAID_TWICE = "paid_twice"
    ERROR = "errors"


class Finding(NamedTuple):
    violation: Violation
    detail: str


_encode = msgspec.json.Encoder(order="sorted").encode


class Ledger:
    def __init__(self) -> None:
        self._promised: Counter[bytes] = Counter()
        self._in_doubt: list[Counter[bytes]] = []
        self._popped: Counter[bytes] = Counter()
        self._pops_in_doubt = 0
        self._ended: list[Item] = []
        """The questions of the turns that were ended because an item had been deleted."""

    def enter(self, call: Work, answer: Answer, *, raced_clear: bool = False) -> None:
        """`raced_clear` says that the call began before the round's clear was acknowledged."""
        acknowledged = answer.outcome is Outcome.ACKNOWLEDGED
        if isinstance(call, Pop):
            self._pops_in_doubt += not acknowledged
            self._popped.update(_count([answer.popped] if answer.popped else []))
        elif answer.outcome is Outcome.CLEARED and raced_clear:
            return
        writes = _writes(call)
        if answer.outcome is Outcome.EDITED:
            if not raced_clear:
                self._ended.append(writes[0][0])
            writes.pop()  # the turn's answer must not be stored
        for write in writes:
            if acknowledged and not raced_clear:
                self._promised.update(map(_encode, write))
            else:
                self._in_doubt.append(_count(write))

    def audit(self, transcript: list[Item], window: list[Item]) -> list[Finding]:
        at = next((at for at, item in enumerate(window) if kept_in(item)), len(window))
        kept, others = window[at : at + 1], [*window[:at], *window[at + 2 :]]
        return [
            *self._audit_transcript(transcript),
            *_audit_window(transcript, others),
            *_audit_kept_words(transcript, kept),
        ]

    def _audit_transcript(self, transcript: list[Item]) -> Iterator[Finding]:
        stored = _count(transcript)
        seen = stored + self._popped
        written = self._promised.copy()
        for write in self._in_doubt:
            if any(item in seen for item in write):  # then all of it must have landed
                written.update(write)
        for item in list((written - seen).elements())[self._pops_in_doubt :]:
            yield Finding(Violation.LOST, f"the transcript lacks {item.decode()}")
        for question in () if self._popped or self._pops_in_doubt else self._ended:
            asked = _encode(question).decode()
            yield Finding(Violation.ERROR, f"nothing was popped, but this turn was ended: {asked}")
        for item in (seen - written).elements():
            deleted = item not in written or (item in self._popped and item in stored)
            violation = Violation.REVIVED if deleted else Violation.DOUBLED
            yield Finding(violation, f"the transcript had {item.decode()}")


def _writes(call: Work) -> list[list[Item]]:
    """The call's items, by commit."""
    if isinstance(call, Append):
        return [call.items]
    if isinstance(call, TakeTurn):
        first, *later = call.exchanges
        return [list(first), *([item] for exchange in later for item in exchange)]
    return []


def _count(items: Iterable[Item]) -> Counter[bytes]:
    return Counter(map(_encode, items))


def _audit_window(transcript: list[Item], window: list[Item]) -> Iterator[Finding]:
    """Each text of the transcript is shown or was folded, once, and there is no other."""
    summary = max((at for at, i in enumerate(window) if i.get("type") == "compaction"), default=0)
    # Ahead of its summary, the service repeats the user messages that it folded.
    repeats = texts(item for item in window[:summary] if item.get("role") == "user")
    shown = [item for at, item in enumerate(window) if at >= summary or item.get("role") != "user"]
    held = Counter(texts(shown) + folded_texts(window))
    stored = Counter(texts(transcript))
    # A cut inside a turn folds its question and also keeps it, so only showing it twice is wrong.
    questions = set(texts(item for item in transcript if item.get("role") == "user"))
    visible = Counter(texts(shown))

    for text in dict.fromkeys(texts(_sendable(transcript))):
        if text not in held:
            yield Finding(Violation.LOST, f"the window neither shows nor folded {text!r}")
    for text in dict.fromkeys([*held, *repeats]):
        if text not in stored:
            yield Finding(Violation.REVIVED, f"the window holds the deleted {text!r}")
        elif (visible if text in questions else held)[text] > stored[text]:
            yield Finding(Violation.DOUBLED, f"the window holds {text!r} more than once")


def _audit_kept_words(transcript: list[Item], messages: list[Item]) -> Iterator[Finding]:
    """Sentences may have been joined or parted, so they are looked for word by word."""
    said = "\n".join(texts(item for item in transcript if item.get("role") == "user"))
    for kept in filter(None, map(kept_in, messages)):
        for sentence in (words.text for words in kept.words):
            if not all(word in said for word in re.findall(r"\w+", sentence)):
                yield Finding(Violation.REVIVED, f"the window quotes the deleted {sentence!r}")


def _sendable(transcript: list[Item]) -> list[Item]:
    """Without the outputs whose calls were popped, which no model can be sent."""
    asked = {item.get("call_id") for item in transcript if item.get("type") == "function_call"}
    return [
        item
        for item in transcript
        if item.get("type") != "function_call_output" or item.get("call_id") in asked
    ]
