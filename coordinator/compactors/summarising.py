"""One summary of one record: the requests that it takes, and what their replies teach."""

import re

import attrs

from coordinator.clients.overflow import may_be_busy, overflow_of
from coordinator.compactors import truncation
from coordinator.compactors.budget import LEAST_TOKENS, Budget, budget_for
from coordinator.compactors.chat import Chat, Completion, Ending
from coordinator.compactors.excerpt import Excerpt, excerpt_of
from coordinator.compactors.form import FoundSummary, form_for
from coordinator.compactors.judging import LONG_REPLY_BYTES, TINY_BYTES, fault_of
from coordinator.compactors.lessons import KnownContext, Lessons, Memory
from coordinator.compactors.protocol import Summary
from coordinator.errors import CompactionError, ContextOverflow, ServerBusy
from coordinator.requests.our_messages import summary_items
from coordinator.usage import NO_USAGE

_ABOUT_THE_LIMIT = re.compile(
    r"max_(new_|completion_)?tokens|(output|completion) tokens|in the completion"
)
# With these a service states an account's rate limit or a limit on uploads, not a model's context.
_NOT_THE_MODELS = (413, 429)
_PROBE_TOKENS = 16
_SMALLEST_CONTEXT = 1_000


@attrs.frozen
class Settings:
    prompt: str = attrs.field(repr=False)
    max_input_tokens: int | None
    max_tokens: int | None
    """The user's own limit on a reply."""


@attrs.frozen
class _Outcome:
    reading: FoundSummary
    ending: Ending
    lacked_room_to_think: bool


class Summarising:
    def __init__(self, chat: Chat, settings: Settings, memory: Memory, excerpt: Excerpt) -> None:
        self._chat, self._settings, self._memory, self._excerpt = chat, settings, memory, excerpt
        self._form = form_for(excerpt)
        lessons = memory.take(excerpt)
        self._own_context, self._setbacks = lessons.context, lessons.setbacks
        # A refused limit may be due to this input, and it costs nothing to be refused again.
        self._longest_reply: int | None = None
        self._billed = NO_USAGE

    async def run(self) -> Summary:
        try:
            text = await self._summarise()
        except BaseException as error:
            setbacks = self._setbacks
            if isinstance(error, CompactionError) and self._billed.calls:
                error.usage = self._billed
                setbacks += 0 if isinstance(error, ContextOverflow) else self._billed.calls
            self._memory.keep(self._excerpt, Lessons(self._own_context, setbacks))
            raise
        items = summary_items(text)
        self._memory.summarised(excerpt_of(items), self._own_context)
        return Summary(items, self._billed)

    async def _summarise(self) -> str:
        outcome = await self._try(self._setbacks)
        if outcome.ending == "cut off" and outcome.lacked_room_to_think:
            outcome = await self._try(self._setbacks + bool(self._settings.max_tokens))
        elif outcome.ending == "cut off" and len(self._excerpt.text) > TINY_BYTES:
            outcome = await self._try(self._setbacks + 1)
        if outcome.ending != "finished":
            raise CompactionError(f"the summary was {outcome.ending}")
        text, in_form = outcome.reading.text, outcome.reading.closed
        if text is None:
            raise CompactionError("the summary cannot be told from the model's thinking")
        instructions = self._settings.prompt + self._closing(self._setbacks)
        if fault := fault_of(text, self._excerpt, in_form=in_form, instructions=instructions):
            raise CompactionError(fault)
        # The form tells a refusal in any words. A long reply without it ends the habit.
        if self._memory.keeps_the_form and not in_form and len(text.encode()) < LONG_REPLY_BYTES:
            raise CompactionError("the reply is short and out of form; the model may have declined")
        self._memory.saw_summary(in_form)
        return text

    async def _try(self, setbacks: int) -> _Outcome:
        budget, had_room = self._budget(setbacks), self._memory.thinks
        max_tokens = budget.max_tokens
        text = self._excerpt.text + self._closing(setbacks)
        try:
            answer = await self._ask(text, max_tokens)
        except CompactionError as error:
            if not self._refused_our_limit(error, max_tokens):
                raise
            self._longest_reply = max_tokens // 2
            return await self._try(setbacks)
        reading, usage = self._form.read(answer.text), answer.usage
        if thought := answer.thought or reading.thought:
            self._memory.saw_thinking()
        if await self._was_truncated(text, usage.input_tokens):
            # A server may keep only half of its context, so a larger one that we know of stands.
            known = self._own_context.tokens if self._own_context else 0
            self._own_context = KnownContext(max(known, usage.input_tokens), stated=False)
            raise ContextOverflow("the server read only part of the history")
        self._memory.saw_answer(usage)
        self._own_context = self._own_context and self._own_context.after(usage)
        if self._budget(setbacks).words > 2 * budget.words:
            # The answer disproves the context that made us ask for so short a summary.
            return await self._try(setbacks)

        outcome = _Outcome(reading, _ending(answer, reading, max_tokens), thought and not had_room)
        if not outcome.lacked_room_to_think and _filled_the_context(answer, max_tokens):
            self._own_context = KnownContext(usage.total_tokens, stated=False)
            if self._budget(setbacks).max_tokens > usage.output_tokens:
                raise ContextOverflow("the history leaves no room for a summary")
        return outcome

    async def _was_truncated(self, text: str, counted: int) -> bool:
        if not truncation.is_doubtful(counted, text):
            return False
        try:
            probe = await self._ask(text + truncation.PADDING, _PROBE_TOKENS)
        except CompactionError as error:
            if error.permanent:
                return False  # a hosted model that will not reply so briefly; those never truncate
            raise
        return truncation.is_truncated(counted, probe.usage.input_tokens)

    async def _ask(self, text: str, max_tokens: int) -> Completion:
        try:
            answer = await self._chat.ask(self._settings.prompt, text, max_tokens)
        except CompactionError as error:
            self._billed += error.usage or NO_USAGE
            if not isinstance(error, ContextOverflow):
                raise
            if context := _context_in(error):
                self._own_context = context
            elif may_be_busy(error) and any(known.stated for known in self._contexts()):
                raise ServerBusy("other requests fill the server's context") from None
            raise
        self._billed += answer.usage
        return answer

    def _refused_our_limit(self, error: CompactionError, max_tokens: int) -> bool:
        ours = self._settings.max_tokens is None and max_tokens > LEAST_TOKENS
        return ours and error.permanent and bool(_ABOUT_THE_LIMIT.search(str(error.__cause__)))

    def _contexts(self) -> list[KnownContext]:
        return [known for known in (self._own_context, self._memory.context) if known]

    def _closing(self, setbacks: int) -> str:
        return self._form.closing(self._budget(setbacks).words, setbacks > 0)

    def _budget(self, setbacks: int) -> Budget:
        sizes = [known.tokens for known in self._contexts()]
        if declared := self._settings.max_input_tokens:
            sizes.append(declared * 4 // 3)
        return budget_for(
            self._excerpt,
            context=min(sizes, default=None),
            longest=self._longest_reply,
            thinks=self._memory.thinks,
            chosen=self._settings.max_tokens,
            setbacks=setbacks,
        )


def _ending(answer: Completion, reading: FoundSummary, max_tokens: int) -> Ending:
    """Some servers state no ending, or say "stop" at the limit too. Then the reply must show it."""
    if answer.ending not in ("finished", "unstated"):
        return answer.ending
    if reading.closed:
        return "finished"
    if answer.usage.output_tokens == max_tokens:
        return "cut off"
    return "not finished" if answer.ending == "unstated" and reading.opened else "finished"


def _filled_the_context(answer: Completion, max_tokens: int) -> bool:
    usage = answer.usage
    stopped_early = answer.ending == "cut off" and usage.output_tokens < max_tokens * 0.9
    return stopped_early and usage.total_tokens >= _SMALLEST_CONTEXT


def _context_in(error: ContextOverflow) -> KnownContext | None:
    overflow = overflow_of(error)
    if overflow is None or not overflow.limit:
        return None
    if getattr(error.__cause__, "status_code", None) not in _NOT_THE_MODELS:
        return KnownContext(overflow.limit, stated=True)
    # This history's requests must still fit the limit, with their replies.
    return (
        KnownContext(overflow.limit, stated=False) if overflow.limit >= _SMALLEST_CONTEXT else None
    )
