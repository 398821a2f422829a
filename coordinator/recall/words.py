"""Text as the index takes it, and a query as the terms to look up."""

import re
import unicodedata
from contextlib import suppress
from itertools import groupby, pairwise

import msgspec

from coordinator.recall.english import FORMS, STOP_WORDS

TOKENIZER = "porter unicode61 remove_diacritics 2 categories 'L* N* M* Co'"
QUERY_CHARACTERS = 2_000
MOST_TERMS = 64

_HAN = "\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
# With Thai, Lao, Myanmar, Khmer, kana and Hangul: scripts in which spaces do not bound a word.
_UNSPACED = f"{_HAN}\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3041-\u30fa\u30fc\uac00-\ud7af"
_UNSPACED_RUN = re.compile(f"([{_UNSPACED}]+)")
_IDEOGRAPH = re.compile(f"[{_HAN}]")
_EMOJI = re.compile("[\ufe0e\ufe0f\U0001f000-\U0001faff]")  # SQLite takes new ones for letters
_ESCAPES = re.compile(r"(?:\\u[0-9a-fA-F]{4})+|\\[nrt]")
_BACKSLASHES = re.compile(r"\\{2,}")
_CONTRACTION = re.compile(r"(?<=\w)(?:['\u2019](?:s|d|m|ll|re|ve)|n['\u2019]t)\b")


def indexable(text: str) -> str:
    if "\\" in text:
        # Only the writer knew whether `\n` is a line break or part of `C:\new`, so both are kept.
        escaped = " ".join([word for word in text.split() if "\\" in word])
        text = f"{text} {_ESCAPES.sub(_unescaped, _BACKSLASHES.sub(_one, escaped))}"
    if not text.isascii():
        text = _UNSPACED_RUN.sub(lambda run: f" {' '.join(run[0])} ", _folded(text))
    return text.replace("\0", " ")


def _one(run: re.Match[str]) -> str:
    return run[0][0]


def _unescaped(escapes: re.Match[str]) -> str:
    with suppress(msgspec.DecodeError):  # half of a surrogate pair
        return msgspec.json.decode(f'"{escapes[0]}"', type=str)
    return " "


def _folded(text: str) -> str:
    return _EMOJI.sub(" ", unicodedata.normalize("NFKC", text).casefold())


def terms_of(query: str) -> list[str]:
    """Words, and phrases for what is written as one, such as a path. They hold no punctuation."""
    terms: list[str] = []
    for chunk in _CONTRACTION.sub("", _folded(query[:QUERY_CHARACTERS])).split():
        for number, part in enumerate(_UNSPACED_RUN.split(chunk)):
            if number % 2:
                terms += [" ".join(part), *map(" ".join, pairwise(part))]
                terms += _IDEOGRAPH.findall(part) if len(part) > 2 else ()
            elif words := ["".join(run) for inside, run in groupby(part, _in_word) if inside]:
                terms += [" ".join(words), *words]
    telling = [term for term in terms if term not in STOP_WORDS]
    return list(dict.fromkeys(telling or terms))[:MOST_TERMS]


def expression_of(term: str) -> str:
    """In FTS5's syntax."""
    return " OR ".join(f'"{form}"' for form in FORMS.get(term, [term]))


def _in_word(character: str) -> bool:
    return unicodedata.category(character)[0] in "LNM"
