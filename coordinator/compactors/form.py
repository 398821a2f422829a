"""The form that a summary is asked in, and the summary that a reply holds.

Markers around a summary set it apart from thinking in any style, and show that it is whole. Small
models ignore them, so a reply without markers is read too.
"""

import re
from itertools import count

import attrs

from coordinator.compactors import thinking
from coordinator.compactors.excerpt import Excerpt, texts_of

_CLOSING = (
    "\n\nThe record ends here. Summarise it in at most {words} words.{reminder} "
    "Begin your reply with <{marker}> and end it with </{marker}>."
)
_AFTER_A_SETBACK = " Be brief, and state its facts, names and numbers."


@attrs.frozen
class FoundSummary:
    text: str | None = attrs.field(repr=False)
    """None if the summary cannot be told from the thinking around it."""
    opened: bool
    """Whether the summary follows an opening marker."""
    closed: bool
    """Whether it stands between both markers."""
    thought: bool


@attrs.frozen
class SummaryForm:
    marker: str
    """A tag's name that the record does not hold, so that no quotation is taken for a marker."""
    excerpt: Excerpt = attrs.field(repr=False)

    def closing(self, words: int, after_a_setback: bool) -> str:
        """It follows the record, so that it holds under a user's own prompt too."""
        reminder = _AFTER_A_SETBACK if after_a_setback else ""
        return _CLOSING.format(words=words, reminder=reminder, marker=self.marker)

    def read(self, reply: str) -> FoundSummary:
        head, inside, tail = self._parts(reply)
        # A model that takes the marker for HTML puts only a title in it.
        closed = tail is not None and len(tail.strip()) <= len(inside)
        body = (inside if closed else inside + (tail or "")).strip()
        # Searching a long record is slow, and most replies hold no tag.
        discussed = thinking.has_tags(body) and self._are_tags_discussed()
        if closed and discussed and not thinking.starts_thinking(body):
            text: str | None = body
        else:
            text = thinking.without_thinking(body, discussed)
        thought = text != body or thinking.last_end(head or "") > 0
        if text is not None:
            text = re.sub(f"</?{self.marker}>", "", text, flags=re.IGNORECASE).strip()
        return FoundSummary(text, head is not None, closed, thought)

    def _are_tags_discussed(self) -> bool:
        said = [item for item in self.excerpt.items if item.get("role") == "assistant"]
        others = [item for item in self.excerpt.items if item.get("role") != "assistant"]
        return thinking.are_discussed(texts_of(said), texts_of(others))

    def _parts(self, reply: str) -> tuple[str | None, str, str | None]:
        """What is before, between and after the markers. None stands for a missing marker."""
        # A marker in the middle of a sentence is the model speaking of its instructions.
        pattern = rf"(?:^|(?<=[^\w\s`'\"(,])|(?<=assistantfinal))[ \t*]{{0,8}}<{self.marker}>"
        openings = list(re.finditer(pattern, reply, re.IGNORECASE | re.MULTILINE))
        if not openings:
            return None, reply, None
        thought_to = thinking.last_end(reply[: openings[-1].end()])
        opening = next(found for found in openings if found.end() > thought_to)
        head, rest = reply[: opening.start()], reply[opening.end() :]
        closings = list(re.finditer(f"</{self.marker}>", rest, re.IGNORECASE))
        inside = rest[: closings[-1].start()] if closings else rest
        tail = rest[closings[-1].end() :] if closings else None
        is_a_draft = thinking.starts_thinking(head) and not thought_to
        if is_a_draft or thinking.last_end(tail or ""):
            return None, reply, None
        return head, inside, tail


def form_for(excerpt: Excerpt) -> SummaryForm:
    text = excerpt.text.lower()
    names = ("summary" if number == 1 else f"summary{number}" for number in count(1))
    taken = set(re.findall(r"</?(summary\d*)", text))
    return SummaryForm(next(name for name in names if name not in taken), excerpt)
