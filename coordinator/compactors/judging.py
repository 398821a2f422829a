"""Whether a reply is a summary.

A refusal is told by its wording. Any other reply must hold many of the record's words, or else
read as a report and show one sign of being a summary, which is all that a short one in another
language can do. A chatty answer has neither, nor do most refusals in words that we do not know.

These are heuristics, and say nothing of a summary's truth. They were measured on 68 short
model-labelled replies without markers, none of which was used to choose the wordings:

    plain refusals                       1 of 16 applied
    refusals that name the topic         6 of 20 applied
    summaries in the record's language   1 of 12 rejected
    summaries in another language        5 of 20 rejected

A rejected summary costs a retry, which asks for names and numbers. No real model's refusal or
thinking was tested.
"""

import math
import re
import unicodedata
from collections import Counter

from coordinator.compactors.excerpt import Excerpt, texts_of
from coordinator.compactors.refusals import is_refusal, speaks_to_the_reader
from coordinator.kept.sentences import PAIRS, UNSPACED

TINY_BYTES = 1_200
"""A summary of less than this may well be longer than what it folds."""
LONG_REPLY_BYTES = 600
"""Refusals are shorter."""

_FEWEST_TERMS_TO_JUDGE = 8
_MOST_WEIGHT_NEEDED = 15
_CURT_REFUSAL_BYTES = 150
"""A refusal may come inside the form, so the form says nothing for a reply this short."""
_SENTENCE_BYTES = 20
_ECHO_CHARACTERS = 50
_SAMPLED_LETTERS = 2_000
_STEM_LETTERS = 6
_NAME, _WORD, _SHORT_WORD = 2.0, 1.0, 0.5

# `\w` leaves out the vowel signs of Indic scripts.
_WORDS = re.compile(rf"(?:[^\W_{UNSPACED}]|[\u0900-\u0963\u0966-\u0dff]){{3,}}")
_MID_SENTENCE = re.compile(r"[\w,] ")
_NAME_OR_NUMBER = re.compile(r"(?:(?<=[\w,;:] )|(?<=\b[A-Z][a-z]\. ))[A-Z]\w{3,}|\d{2,}")
_THE_USER = re.compile(
    r"\b(the user|usu[aá]ri[oa]|utilisat(eur|rice)|utilizador|utente|(be)?nutzer|gebruiker"
    r"|användaren|użytkowni|uživatel|kullanici|pengguna|người dùng|пользовател|користувач)",
    re.IGNORECASE,
)


def fault_of(summary: str, excerpt: Excerpt, *, in_form: bool, instructions: str) -> str | None:
    """Why the reply cannot stand for the record, if it cannot."""
    if not summary:
        return "the summary is empty"
    size = len(summary.encode())
    if size >= max(len(excerpt.text.encode()), TINY_BYTES):
        return "the summary is no shorter than what it folds"
    source = "\n".join(texts_of(excerpt.items))
    if _echoes(summary, instructions, source):
        return "the reply repeats the instructions"
    if is_refusal(summary):
        return "the model declined to write a summary"
    if _reads_as_summary(summary, source, in_form) or _holds_much(summary, source):
        return None
    return "the reply holds almost nothing of the history; the model may have declined"


def _echoes(summary: str, instructions: str, source: str) -> bool:
    """Whether it opens with their words. Later on it may, as under headings that they ask for."""
    opening = summary[:_ECHO_CHARACTERS]
    return len(opening) == _ECHO_CHARACTERS and opening in instructions and opening not in source


def _holds_much(summary: str, source: str) -> bool:
    terms = _terms(source)
    if len(terms) < _FEWEST_TERMS_TO_JUDGE:
        return True
    held = [min(weight, terms[term]) for term, weight in _terms(summary).items() if term in terms]
    names = sum(weight == _NAME for weight in terms.values())
    names_held = held.count(_NAME)
    needed = min(math.sqrt(len(terms)) * 0.6, _MOST_WEIGHT_NEEDED)
    if names >= 4 and not names_held:
        needed *= 2  # a long apology shares many common words with a polite conversation
    if sum(held) >= needed:
        return True
    # A summary in another language than the record's shares at most names and numbers with it.
    return names_held >= (min(names // 4, 3) if len(summary.encode()) >= LONG_REPLY_BYTES else 3)


def _reads_as_summary(summary: str, source: str, in_form: bool) -> bool:
    size = len(summary.encode())
    if size < _SENTENCE_BYTES or speaks_to_the_reader(summary):
        return False
    return (
        (in_form and size > _CURT_REFUSAL_BYTES)
        or not set(_NAME_OR_NUMBER.findall(summary)).isdisjoint(_NAME_OR_NUMBER.findall(source))
        or bool(_THE_USER.search(summary))
        or _script(summary) != _script(source)
    )


def _script(text: str) -> str:
    """The one that most of its letters are in, or "LATIN" if it has none."""
    letters = filter(str.isalpha, text[:: len(text) // _SAMPLED_LETTERS + 1])
    scripts = Counter(unicodedata.name(letter, "").partition(" ")[0] for letter in letters)
    japanese = scripts.pop("HIRAGANA", 0) + scripts.pop("KATAKANA", 0)
    scripts.update({"LATIN": 0, "CJK": japanese})
    return scripts.most_common(1)[0][0]


def _terms(text: str) -> dict[str, float]:
    """Each distinct term, with how unlikely two unrelated texts are to share it."""
    terms = dict.fromkeys(PAIRS.findall(text), _SHORT_WORD)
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
