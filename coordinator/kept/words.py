"""Which of the user's sentences to keep when they do not all fit. No model is asked.

A sentence is worth more for words that are rare in the session, and for signs of a statement, an
instruction or a correction. It is worth less for signs of small talk. No one sign decides.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import NamedTuple

import attrs

from coordinator.items.bodies import encode_json
from coordinator.kept import cues
from coordinator.kept.sentences import has_unspaced, terms_of

_STEM_LETTERS = 6
_SHORT_MESSAGE = 8
"""Sentences. Further than this from both ends of a message, one is likely to have been pasted."""
_USUAL_CHARACTERS = 45
_QUESTION = re.compile(r"[?\uff1f\u061f]\W{0,3}$")
_EXCLAMATION = re.compile(r"[!\uff01]\W{0,3}$")
_ABSTRACT = re.compile(r"(?<=\w{3})(?:ing|ness|ity|ly|ful|ive) ")
_DIGIT = re.compile(r"\d")
_NAME = re.compile(r" (?<=\w )([^\W\d_a-z])[^\W\d_]{2}")


class Words(NamedTuple):
    text: str
    day: str
    """When they were stored, as an ISO date. Empty if that is not known."""


class Reading(NamedTuple):
    """What a sentence shows by itself, whatever else the session holds."""

    subjects: dict[str, float]
    """With their weights."""
    merit: float
    size: int
    leans: bool
    """It needs the sentence before it."""
    corrects: bool
    asks: bool


Readings = dict[str, Reading]
"""By sentence. A fold in many pieces ranks the kept sentences each time, but reads them once."""


@attrs.define(eq=False)
class Candidate:
    words: Words
    reading: Reading
    depth: int
    """How many sentences lie between it and the nearer end of its message."""
    needs: "Candidate | None"
    worth: float = 0.0


def rank(
    messages: Iterable[Sequence[Words]], replies: Iterable[str], readings: Readings
) -> list[Candidate]:
    """Each sentence with its worth, in order. `replies` show which words are common here.

    `readings` is left with those of these sentences, for the next call.
    """
    candidates = _candidates(messages, readings)
    readings.clear()
    readings |= {each.words.text: each.reading for each in candidates}
    counts = Counter(chain.from_iterable(each.reading.subjects for each in candidates))
    for reply in replies if candidates else ():
        counts.update(_subjects(terms_of(reply)))
    for each in candidates:
        each.worth = _worth(each, counts)
    _raise_corrections(candidates, counts)
    return candidates


def choose(candidates: list[Candidate], room: int, day_size: int) -> list[Words]:
    """The best that fit in `room` bytes, in their order. Each day costs `day_size` more."""
    chosen: set[Candidate] = set()
    days: set[str] = set()
    pasted_room = room // 4
    # Of two that are worth the same the later goes first, so it is a correction that stays.
    ranked = sorted(candidates, key=lambda each: each.worth)
    for each in reversed(ranked):
        wanted = {each, each.needs or each} - chosen
        size = sum(one.reading.size for one in wanted) + day_size * (each.words.day not in days)
        is_pasted = each.depth > _SHORT_MESSAGE
        if size <= (min(room, pasted_room) if is_pasted else room):
            room, pasted_room = room - size, pasted_room - size * is_pasted
            chosen |= wanted
            days.add(each.words.day)
        elif room < _USUAL_CHARACTERS:
            break  # only scraps such as "Wow!" would still fit
    return _joined([each for each in candidates if each in chosen])


def _candidates(messages: Iterable[Sequence[Words]], readings: Readings) -> list[Candidate]:
    """What was said twice stands where it was said last."""
    found: dict[str, Candidate] = {}
    for message in messages:
        before = None
        for index, words in enumerate(message):
            repeated = found.pop(words.text, None)
            reading = (
                repeated.reading if repeated else readings.get(words.text) or _read(words.text)
            )
            depth = min(index, len(message) - 1 - index)
            before = Candidate(words, reading, depth, before if reading.leans else None)
            found[words.text] = before
    return list(found.values())


def _subjects(terms: list[str]) -> set[str]:
    return {term[:_STEM_LETTERS] for term in set(terms) - cues.COMMON}


def _read(text: str) -> Reading:
    terms = terms_of(text)
    count = cues.count(text, terms)
    corrects, instructs = bool(count[cues.CORRECTION]), bool(count[cues.INSTRUCTION])
    asks, points_back = bool(_QUESTION.search(text)), bool(terms and terms[0] in cues.POINTS_BACK)
    merit = 1.5 * corrects + 1.0 * instructs + 0.4 * bool(count[cues.OWN])
    merit += 0.3 * bool(count[cues.SELF])
    merit += 1.0 if _DIGIT.search(text) else 0.6 * bool(count[cues.QUANTITY])
    merit += 0.3 * any(map(str.isupper, _NAME.findall(text)))
    merit -= 0.3 * len(_ABSTRACT.findall(" ".join(terms) + " "))
    merit -= 0.9 * min(count[cues.PLEASANTRY], 3)
    merit -= 0.8 * bool(count[cues.LISTENER] and not instructs)
    merit -= 2.0 * asks + 0.4 * bool(_EXCLAMATION.search(text)) + 0.8 * points_back
    merit -= 1.0 * math.log2(max(len(text) / _USUAL_CHARACTERS, 1))
    # A sum in the order of a set would round, and so break ties, differently in each process.
    subjects = {subject: _weight(subject) for subject in sorted(_subjects(terms))}
    size = len(encode_json(text)) + 1
    return Reading(subjects, merit, size, len(terms) < 3 or points_back, corrects, asks)


def _weight(subject: str) -> float:
    """A word of an unspaced script makes about two pairs, and short words are mostly grammar."""
    if has_unspaced(subject):
        return 0.4
    return 1.0 if len(subject) > 3 or _DIGIT.search(subject) else 0.5


def _worth(candidate: Candidate, counts: Counter[str]) -> float:
    reading = candidate.reading
    rarity = sum([weight / counts[subject] for subject, weight in reading.subjects.items()])
    worth = 2 * math.sqrt(min(rarity, 3)) + reading.merit
    return worth - 0.5 * math.log2(max(candidate.depth / _SHORT_MESSAGE * 2, 1))


def _raise_corrections(candidates: list[Candidate], counts: Counter[str]) -> None:
    """A statement that stays without its correction is worse than none.

    So a sentence that returns to a rare subject of an earlier one is worth as much as that one.
    """
    latest: dict[str, Candidate] = {}
    for each in candidates:
        rare = [subject for subject in each.reading.subjects if counts[subject] <= 3]
        shared = [] if each.reading.asks else [latest[s] for s in rare if s in latest]
        for earlier in shared:
            if each.reading.corrects or shared.count(earlier) > 1:
                each.worth = max(each.worth, earlier.worth)
        latest |= dict.fromkeys(rare, each)


def _joined(chosen: list[Candidate]) -> list[Words]:
    """A sentence and the one that it needs become one, so that no later choice parts them."""
    joined: list[Words] = []
    for index, each in enumerate(chosen):
        if index and each.needs is chosen[index - 1] and each.needs.needs is None:
            joined[-1] = Words(f"{joined[-1].text} {each.words.text}", each.words.day)
        else:
            joined.append(each.words)
    return joined
