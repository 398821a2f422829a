"""Taking a model's thinking out of its reply, where the server has left it in the text.

Some templates open the thinking in the prompt, so a closing tag needs no opening one. A summary
of a conversation about such tags holds them too, and there we cut only what is certainly thinking.
"""

import re
from collections.abc import Iterable

_NAME = r"(?:\w{1,12}:)?(?:think|thinking|thought|reasoning)(?:[:_]\w{1,16})?"
# The patterns that open and close thinking.
_STYLES = (
    (f"<{_NAME}>", f"</{_NAME}>"),  # DeepSeek, Qwen, GLM, Seed, Gemini and most others
    (r"\[THINK\]", r"\[/THINK\]"),  # Mistral
    ("◁think▷", "◁/think▷"),  # Kimi
    (r"<\|open\|>think<\|sep\|>", r"<\|close\|>think<\|sep\|>"),  # Kimi
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Cohere
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),  # OpenThinker
    (r"<\|channel>thought", r"<channel\|>"),  # Gemma
    (r"<\|channel\|>analysis<\|message\|>", r"<\|channel\|>final<\|message\|>"),  # gpt-oss
    (r"\Aanalysis(?=(?-i:[A-Z]))", "assistantfinal"),  # gpt-oss, without its special tokens
    (r"\AHere(?: is|'s) my thought process:", r"Here(?: is|'s) my response:"),  # Granite
    (r"\AHere are my reasoning steps:", r"\[BEGIN FINAL RESPONSE\]"),  # Apriel
)
_OPENS, _CLOSES = ("|".join(patterns) for patterns in zip(*_STYLES, strict=True))
_TAG = re.compile(rf"(?P<opens>(?:<\|start\|>assistant)?(?:{_OPENS}))|{_CLOSES}", re.IGNORECASE)
_IN_OTHER_WORDS = re.compile(r"(<\\/|&lt;/?|u003c/?)think|\bthink(ing)?[ -](tag|block)", re.I)
# What some templates put around the answer that follows their thinking.
_ANSWER_OPENS = re.compile(
    r"\A(<(answer|response)>|<\|(START_RESPONSE|START_TEXT|begin_of_solution)\|>"
    r"|<\|open\|>response<\|sep\|>)"
)
_ANSWER_CLOSES = re.compile(
    r"(</(answer|response)>|\[END FINAL RESPONSE\]|<\|close\|>\w+<\|sep\|>|<\|\w+\|>){1,4}\Z"
)
_QUOTES = frozenset("`'\"")


def are_discussed(by_assistant: Iterable[str], by_others: Iterable[str]) -> bool:
    """Whether a conversation speaks of thinking tags. The assistant's own thinking, which a
    server may have left at the start of its messages, does not count."""
    texts = (*map(_past_own_thinking, by_assistant), *by_others)
    return any(_TAG.search(text) or _IN_OTHER_WORDS.search(text) for text in texts)


def _past_own_thinking(text: str) -> str:
    text = text.lstrip()
    tag = next((tag for tag in _TAG.finditer(text) if tag.start() or not tag["opens"]), None)
    return text if tag is None or tag["opens"] or _is_word(tag) else text[tag.end() :]


def has_tags(text: str) -> bool:
    return _TAG.search(text) is not None


def last_end(text: str) -> int:
    """The position after the last tag that closes thinking, or 0."""
    return max((tag.end() for tag in _tags(text) if not tag["opens"]), default=0)


def starts_thinking(text: str) -> bool:
    tag = _TAG.match(text.lstrip())
    return bool(tag and tag["opens"])


def without_thinking(text: str, discussed: bool) -> str | None:
    """None if the thinking cannot be told from the answer."""
    text = text.strip()
    answer = _past_certain_thinking(text) if discussed else _outside_tags(text)
    if answer is None or answer == text:
        return answer
    return _ANSWER_CLOSES.sub("", _ANSWER_OPENS.sub("", answer.strip())).strip()


def _outside_tags(text: str) -> str | None:
    kept, start, opened = "", 0, None
    for tag in _tags(text):
        if tag["opens"]:
            opened = opened or tag
            continue
        # A closing tag with no opening one shows that all before it was thinking.
        kept = kept + text[start : opened.start()] if opened else ""
        start, opened = tag.end(), None
    if opened is None:
        return kept + text[start:]
    # A tag that is never closed may be a word of the answer, unless no answer comes before it.
    return None if (kept + text[start : opened.start()]).strip() else ""


def _past_certain_thinking(text: str) -> str | None:
    tags = [tag for tag in _tags(text) if not (tag.start() and _is_word(tag))]
    start = 0
    if tags and not tags[0].start():
        end = next((tag for tag in tags if not tag["opens"]), None)
        if end is None:
            return None
        start = end.end()
    if starts_thinking(text[start:]):
        return None
    is_open = False
    for tag in _TAG.finditer(text, start):
        if not (tag["opens"] or is_open or _is_word(tag)):
            return None  # either an example, or the end of thinking that the prompt opened
        is_open = bool(tag["opens"])
    return text[start:]


def _tags(text: str) -> list[re.Match[str]]:
    """Those that are not in quotation marks."""
    return [tag for tag in _TAG.finditer(text) if not _is_quoted(tag)]


def _is_quoted(tag: re.Match[str]) -> bool:
    before, after = _neighbours(tag)
    return before in _QUOTES and before == after


def _is_word(tag: re.Match[str]) -> bool:
    """Whether the tag stands in a sentence, as in "split the text at </think>, and trim it"."""
    before, after = _neighbours(tag)
    return before in (" ", "(", "/", *_QUOTES) and not after.isalnum()


def _neighbours(tag: re.Match[str]) -> tuple[str, str]:
    start, end = tag.span()
    return tag.string[max(start - 1, 0) : start], tag.string[end : end + 1]
