"""What replies have shown of the model, and whose knowledge that is. Pure.

One compactor serves many sessions, so a lesson belongs to the history whose request taught it.
Only those of the model itself are shared: a context that the server stated and then kept to, that
it thinks, and that it keeps to our form. Each goes when later replies do not bear it out.
"""

from typing import Self

import attrs

from coordinator.compactors.excerpt import Excerpt
from coordinator.usage import Usage

CONTEXT_LASTS = 50
"""Summaries asked for. Learning a context again costs a refused or a wasted request."""
THINKING_LASTS = 20
"""Summaries asked for. Some models think only now and then."""
FORM_IS_A_HABIT = 3
"""Summaries in a row that came in the form."""

_REMEMBERED_HISTORIES = 1_000
_LINES_THAT_TELL = 64
_KEPT_BY_CLAMPING = 100
"""Characters at the start of an item, which stay when it is cut down for a smaller piece."""

Opening = tuple[int, ...]
"""The hashes of a record's earlier summary and first lines."""


@attrs.frozen
class KnownContext:
    tokens: int
    stated: bool
    """Whether the server named it as the model's limit. Otherwise it is our inference."""
    uses_left: int = CONTEXT_LASTS

    def used(self) -> Self | None:
        return attrs.evolve(self, uses_left=self.uses_left - 1) if self.uses_left > 1 else None

    def after(self, answered: Usage) -> Self | None:
        """A request that was read whole disproves a smaller context."""
        if self.stated:
            return self if answered.input_tokens <= self.tokens else None
        return attrs.evolve(self, tokens=max(self.tokens, answered.total_tokens))


@attrs.frozen
class Lessons:
    """Those of one history."""

    context: KnownContext | None = None
    setbacks: int = 0
    """How many paid replies have been of no use since its last summary."""


class Memory:
    def __init__(self) -> None:
        self.context: KnownContext | None = None
        self._thinking_left = 0
        self._in_form = 0
        self._histories: dict[Opening, Lessons] = {}

    @property
    def thinks(self) -> bool:
        return self._thinking_left > 0

    def saw_thinking(self) -> None:
        self._thinking_left = THINKING_LASTS

    @property
    def keeps_the_form(self) -> bool:
        return self._in_form >= FORM_IS_A_HABIT

    def saw_summary(self, in_form: bool) -> None:
        self._in_form = self._in_form + 1 if in_form else 0

    def saw_answer(self, usage: Usage) -> None:
        self.context = self.context and self.context.after(usage)

    def take(self, excerpt: Excerpt) -> Lessons:
        """The lessons of the record's history, which are forgotten unless they are kept again."""
        self.context = self.context and self.context.used()
        self._thinking_left = max(self._thinking_left - 1, 0)
        opening = _opening(excerpt)
        # A retry has a longer record, and a smaller piece a shorter one, with the same start.
        for known in reversed(self._histories):
            if known[: len(opening)] == opening[: len(known)]:
                lessons = self._histories.pop(known)
                return attrs.evolve(lessons, context=lessons.context and lessons.context.used())
        return Lessons()

    def keep(self, excerpt: Excerpt, lessons: Lessons) -> None:
        if lessons != Lessons():
            self._histories[_opening(excerpt)] = lessons
        if len(self._histories) > _REMEMBERED_HISTORIES:
            del self._histories[next(iter(self._histories))]

    def summarised(self, summary: Excerpt, context: KnownContext | None) -> None:
        """The history goes on from its summary. Its answer is the proof of a stated context."""
        if context is not None and context.stated:
            self.context = context
        else:
            self.keep(summary, Lessons(context))


def _opening(excerpt: Excerpt) -> Opening:
    lines = excerpt.text.split("\n", _LINES_THAT_TELL)[:_LINES_THAT_TELL]
    return (hash(excerpt.earlier_summary), *(hash(line[:_KEPT_BY_CLAMPING]) for line in lines))
