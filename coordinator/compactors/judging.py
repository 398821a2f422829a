"""Whether a reply is a summary, judged by how much of the record it holds.

A refusal, an apology or a chatty answer shares few words with the record, in any language, and
hardly any of its names and numbers.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

from coordinator.compactors.record import Record

TINY_BYTES = 1_200
"""A summary of less than this may well be longer than what it folds."""

_FEWEST_TERMS_TO_JUDGE = 8
_MOST_WEIGHT_NEEDED = 15
_LONG_REPLY_BYTES = 600
_STEM_LETTERS = 6
_NAME, _WORD, _SHORT_WORD = 2.0, 1.0, 0.5

_STRUCTURE = ("type", "role", "id", "call_id", "tool_call_id", "tool_use_id", "status")
# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean are compared by pairs of characters.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_PAIRS = re.compile(f"(?=([{_UNSPACED}]{{2}}))")
# `\w` leaves out the vowel signs of Indic scripts.
_WORDS = re.compile(rf"(?:[^\W_{_UNSPACED}]|[\u0900-\u0963\u0966-\u0dff]){{3,}}")
_MID_SENTENCE = re.compile(r"[\w,] ")


def fault_of(summary: str, record: Record) -> str | None:
    """Why the reply cannot stand for the record, if it cannot."""
    if not summary:
        return "the summary is empty"
    size = len(summary.encode())
    if size >= max(len(record.text.encode()), TINY_BYTES):
        return "the summary is no shorter than what it folds"
    source = _terms("\n".join(_texts(record.items)))
    if len(source) < _FEWEST_TERMS_TO_JUDGE:
        return None
    held = [min(weight, source[term]) for term, weight in _terms(summary).items() if term in source]
    names = sum(weight == _NAME for weight in source.values())
    names_held = held.count(_NAME)
    needed = min(math.sqrt(len(source)) * 0.6, _MOST_WEIGHT_NEEDED)
    if names >= 4 and not names_held:
        needed *= 2  # a long apology shares many common words with a polite conversation
    if sum(held) >= needed:
        return None
    # A summary in another language than the record's shares only names and numbers with it.
    if names_held >= (min(names // 4, 3) if size >= _LONG_REPLY_BYTES else 3):
        return None
    return "the reply holds almost nothing of the history; the model may have declined"


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for part in value:
            yield from _texts(part)
    elif isinstance(value, dict):
        yield from _texts([part for key, part in value.items() if key not in _STRUCTURE])


def _terms(text: str) -> dict[str, float]:
    """Each distinct term, with how unlikely two unrelated texts are to share it."""
    terms = dict.fromkeys(_PAIRS.findall(text), _SHORT_WORD)
    for found in _WORDS.finditer(text):
        word, start = found[0], found.start()
        if any(map(str.isdigit, word)):
            if len(word) > 3 or word.isdigit():
                terms[word.casefold()] = _NAME
            continue
        if word[0].isupper() and _MID_SENTENCE.fullmatch(text, max(start - 2, 0), start):
            weight = _NAME
        elif len(word) > 3:
            weight = _WORD if len(word) > 4 else _SHORT_WORD
        else:
            continue
        stem = word.casefold()[:_STEM_LETTERS]
        terms[stem] = max(weight, terms.get(stem, 0))
    return terms
