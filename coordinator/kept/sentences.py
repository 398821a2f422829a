"""A message as the sentences that its writer wrote, and a sentence as terms, in any script."""

import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, pairwise

# Thai, Lao, Burmese, Khmer, Japanese, Chinese and Korean are compared by pairs of characters.
UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
PAIRS = re.compile(f"(?=([{UNSPACED}]{{2}}))")

_UNSPACED_CHARACTER = re.compile(f"[{UNSPACED}]")
_FENCE = "```"
_LONGEST_SENTENCE = 400
_READ_AT_EACH_END = 20_000
"""Characters. People write before and after what they paste."""

# `\w` leaves out the vowel signs of Indic scripts.
_WORD = re.compile(rf"(?:[^\W_{UNSPACED}]+|[\u0900-\u0963\u0966-\u0dff]|'(?<=\w')(?=\w))+")
_ASCII_WORD = re.compile(r"[a-z0-9]+(?:'[a-z0-9]+)*")
"""The same for ASCII in lower case, and faster."""
# It opens with a set of characters, so that the search can skip all the others quickly.
_END = re.compile(
    r"[.!?\u2026\u061f\u06d4\u0964\u3002\uff01\uff1f\u0e00-\u0e7f](?:"
    r"(?<=[.!?\u2026\u061f\u06d4\u0964])(?=\s)"
    r"(?<!\b\w\.)(?<!\b[A-Z][a-z]\.)(?<!\b(?:Mrs|Sra|etc)\.)"
    r"|(?<=[\u3002\uff01\uff1f])(?![\u3002\uff01\uff1f\u300d\u201d])"
    r"|(?= [\u0e00-\u0e7f])(?<=[\u0e00-\u0e7f]{12})"  # Thai ends a sentence with a space
    r")"
)
"""The last character of a sentence."""
_TAG = re.compile(r"<(/?)([A-Za-z][\w-]{0,40})(?:\s[^<>]{0,2000})?/?>")
_ADDED_BY_A_PROGRAM = re.compile(
    r"system|remind|context|environment|command|std(?:out|err)|output|result|response|tool"
    r"|document|attach|upload|retriev|memor|notification|^ide_",
    re.IGNORECASE,
)


def sentences_of(message: str) -> Iterator[str]:
    """A block of code or a quoted line stays whole, so that it still shows what it is."""
    text = _without_additions(message)
    for is_code, block in _blocks_near_the_ends(text):
        if is_code:
            yield from [_FENCE + block + _FENCE] * (0 < len(block) <= _LONGEST_SENTENCE)
            continue
        for line in map(str.strip, block.splitlines()):
            if line.startswith(">"):
                yield from [line] * (len(line) <= _LONGEST_SENTENCE)
            else:
                for start, stop in pairwise([0, *(end.end() for end in _END.finditer(line)), None]):
                    yield from _in_parts(line[start:stop].strip())


def terms_of(text: str) -> list[str]:
    folded = text.casefold().replace("\u2019", "'")
    if folded.isascii():
        return _ASCII_WORD.findall(folded)
    return _WORD.findall(folded) + (PAIRS.findall(folded) if has_unspaced(folded) else [])


def has_unspaced(text: str) -> bool:
    return not text.isascii() and _UNSPACED_CHARACTER.search(text) is not None


def _without_additions(text: str) -> str:
    """Frameworks put reminders, files and commands' output into the user's message, in tags."""
    added: list[tuple[int, int]] = []
    unclosed: dict[str, list[int]] = defaultdict(list)
    for tag in _TAG.finditer(text):
        if not tag[1] and _ADDED_BY_A_PROGRAM.search(tag[2]):
            unclosed[tag[2]].append(tag.start())
        if (tag[1] or tag[0].endswith("/>")) and unclosed.get(tag[2]):
            added.append((unclosed[tag[2]].pop(), tag.end()))
    # A tag that opens a line and never closes was cut short. Any other is the user speaking of one.
    starts = chain.from_iterable(unclosed.values())
    added += [(start, len(text)) for start in starts if text[start - 1 : start] in ("", "\n")]
    outside, at = list[str](), 0
    for start, stop in sorted(added):
        if start >= at:
            outside.append(text[at:start])
            at = stop
    return "\n".join([*outside, text[at:]])


def _blocks_near_the_ends(text: str) -> Iterator[tuple[bool, str]]:
    """Code and prose in turn."""
    tail = len(text) - _READ_AT_EACH_END
    spans = [(0, _READ_AT_EACH_END), (tail, None)] if tail > _READ_AT_EACH_END else [(0, None)]
    for start, stop in spans:
        blocks = text[start:stop].split(_FENCE)
        for number, block in enumerate(blocks, text.count(_FENCE, 0, start)):
            yield bool(number % 2), block


def _in_parts(sentence: str) -> Iterator[str]:
    """Dictated text has no full stops. An ellipsis shows where it was parted."""
    while len(sentence) > _LONGEST_SENTENCE:
        half = _LONGEST_SENTENCE // 2
        at = max(sentence.rfind(" ", half, _LONGEST_SENTENCE), 0) or _LONGEST_SENTENCE - 1
        yield sentence[:at] + "\u2026"
        sentence = "\u2026" + sentence[at:].lstrip()
    if sentence:
        yield sentence
