"""Which of the user's sentences to keep when they do not all fit. No model is asked.

A sentence is worth more for words that are rare in the session, and for signs of a statement, an
instruction or a correction. It is worth less for signs of small talk. No one sign decides.
"""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import attrs

from coordinator.items.bodies import encode_json
from coordinator.kept import cues
from coordinator.kept.sentences import PAIRS, terms_of

_STEM_LETTERS = 6
_SHORT_MESSAGE = 8
"""Sentences. Further than this from both ends of a message, one is likely to have been pasted."""
_USUAL_CHARACTERS = 45
_QUESTION = re.compile(r"[?\uff1f\u061f]\W{0,3}$")
_EXCLAMATION = re.compile(r"[!\uff01]\W{0,3}$")
_ABSTRACT = re.compile(r"\w{3}(?:ing|ness|ity|ly|ful|ive)$")
_DIGIT = re.compile(r"\d")
_NAME = re.compile(r"(?<=\w )[^\W\d_]{3}")


class Words(NamedTuple):
    text: str
    day: str
    """When they were stored, as an ISO date. Empty if that is not known."""

    @property
    def size(self) -> int:
        return len(encode_json(self.text)) + 1


@attrs.define(eq=False)
class Candidate:
    words: Words
    terms: list[str]
    subjects: set[str]
    depth: int
    """How many sentences lie between it and the nearer end of its message."""
    needs: "Candidate | None"
    worth: float = 0.0


def rank(messages: Sequence[Sequence[Words]], replies: Iterable[str]) -> list[Candidate]:
    """Each sentence with its worth, in order. `replies` show which words are common here."""
    candidates = _candidates(messages)
    counts = Counter(subject for each in candidates for subject in each.subjects)
    counts.update(subject for reply in replies for subject in _subjects(terms_of(reply[:2_000])))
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
        size = sum(one.words.size for one in wanted) + day_size * (each.words.day not in days)
        is_pasted = each.depth > _SHORT_MESSAGE
        if size <= (min(room, pasted_room) if is_pasted else room):
            room, pasted_room = room - size, pasted_room - size * is_pasted
            chosen |= wanted
            days.add(each.words.day)
        elif room < _USUAL_CHARACTERS:
            break  # only scraps such as "Wow!" would still fit
    return _joined([each for each in candidates if each in chosen])


def _candidates(messages: Sequence[Sequence[Words]]) -> list[Candidate]:
    """What was said twice stands where it was said last."""
    found: dict[str, Candidate] = {}
    for message in messages:
        before = None
        for index, words in enumerate(message):
            terms = terms_of(words.text)
            leans = len(terms) < 3 or terms[0] in cues.POINTS_BACK
            depth = min(index, len(message) - 1 - index)
            before = Candidate(words, terms, _subjects(terms), depth, before if leans else None)
            found.pop(words.text, None)
            found[words.text] = before
    return list(found.values())


def _subjects(terms: list[str]) -> set[str]:
    return {term[:_STEM_LETTERS] for term in terms if term not in cues.COMMON}


def _worth(candidate: Candidate, counts: Counter[str]) -> float:
    text, terms = candidate.words.text, candidate.terms

    def has(cue: cues.Cue, most: int = 1) -> int:
        return min(cue.count(text, terms), most)

    rarity = sum(_weight(subject) / counts[subject] for subject in candidate.subjects)
    vague = sum(bool(_ABSTRACT.search(term)) for term in terms)
    instructs = has(cues.INSTRUCTION)
    worth = 2 * math.sqrt(min(rarity, 3)) - 0.3 * vague
    worth += 1.5 * has(cues.CORRECTION) + 1.0 * instructs + 0.4 * has(cues.OWN)
    worth += 0.3 * has(cues.SELF)
    worth += 1.0 if _DIGIT.search(text) else 0.6 * has(cues.QUANTITY)
    worth += 0.3 * any(start[0].isupper() for start in _NAME.findall(text))
    worth -= 0.9 * has(cues.PLEASANTRY, 3) + 0.8 * (has(cues.LISTENER) and not instructs)
    worth -= 2.0 * bool(_QUESTION.search(text)) + 0.4 * bool(_EXCLAMATION.search(text))
    worth -= 0.8 * bool(terms and terms[0] in cues.POINTS_BACK)
    worth -= 1.0 * math.log2(max(len(text) / _USUAL_CHARACTERS, 1))
    return worth - 0.5 * math.log2(max(candidate.depth / _SHORT_MESSAGE * 2, 1))


def _weight(subject: str) -> float:
    """A word of an unspaced script makes about two pairs, and short words are mostly grammar."""
    if PAIRS.match(subject):
        return 0.4
    return 1.0 if len(subject) > 3 or _DIGIT.search(subject) else 0.5


def _raise_corrections(candidates: list[Candidate], counts: Counter[str]) -> None:
    """A statement that stays without its correction is worse than none.

    So a sentence that returns to a rare subject of an earlier one is worth as much as that one.
    """
    latest: dict[str, Candidate] = {}
    for each in candidates:
        rare = [subject for subject in each.subjects if counts[subject] <= 3]
        shared: Counter[Candidate] = Counter(latest[s] for s in rare if s in latest)
        corrects = cues.CORRECTION.count(each.words.text, each.terms)
        for earlier, subjects in () if _QUESTION.search(each.words.text) else shared.items():
            if corrects or subjects > 1:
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
