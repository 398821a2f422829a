"""One call to a model, through however many tries it takes. Every way in makes its calls here.

open       the run's entries -> a request that fits
send       by the way in's adapter: see `adapters.py`
refused    guess at the cause, and compile another request
accept     the reply proves the guess, which the run then learns
"""

from collections.abc import Callable
from functools import partial
from typing import NoReturn, Self

import attrs
from msgspec.structs import replace

from coordinator.clients.errors import is_unreadable
from coordinator.clients.overflow import Overflow, may_be_busy, overflow_of
from coordinator.clients.refusals import is_about_caching, is_of_form, quote
from coordinator.core import spans
from coordinator.dialects.protocol import ModelReply
from coordinator.errors import UnreadableSummary
from coordinator.requests.repairs import guesses_to_try
from coordinator.requests.request import Draft, Guess, Request, WayIn
from coordinator.requests.too_large import TooLarge
from coordinator.runtime.environment import encode
from coordinator.sending.run import ActiveRun

MOST_TRIES = 12
"""For all reasons together. Halving a million tokens down to a small context takes nine."""
MOST_PAID_TRIES = 2


@attrs.define
class _Repairs:
    """How far a call has come since a refusal that we do not understand."""

    error: BaseException
    refusal: str
    """Its message, without the conversation's words."""
    tried: int = 0


@attrs.define
class ModelCall:
    run: ActiveRun
    draft: Draft
    request: Request
    """The one to send next, and in the end the one that was answered."""
    reply: ModelReply = attrs.Factory(ModelReply)
    as_sent: Callable[[Request], object] = lambda request: [e.body for e in request.entries]
    """Equal for two requests if the service would get the same. A framework converts them."""
    _repairs: _Repairs | None = None
    _tries: int = 1
    _paid_tries: int = 0

    @classmethod
    async def open(cls, run: ActiveRun, draft: Draft) -> Self:
        return cls(run, draft, await run.prepare(draft))

    async def leave_out_deleted(self) -> None:
        """For a request that has waited to be sent, while any worker may have deleted an item
        or changed a pin."""
        pins = self.run.cursor.pins
        await self.run.refresh()
        cursor = self.run.cursor
        if cursor.holds_deleted or cursor.was_cleared or cursor.pins != pins:
            self.request = await self.run.prepare(self.draft, is_same_request=True)

    async def refused(self, error: BaseException) -> bool:
        """Whether there is now another request to try."""
        if (overflow := overflow_of(error)) is not None:
            return await self._shrink(overflow, may_be_busy(error))
        guess = self.draft.guess
        if self.run.cursor.target.marks_cache and not guess.unmarked and is_about_caching(error):
            await self.run.refresh()
            unmarked = replace(self.draft, guess=replace(guess, unmarked=True))
            return self._go_on_with(await self.run.prepare(unmarked))
        return (is_of_form(error) or is_unreadable(error)) and await self._repair(error)

    def give_up(self, error: BaseException) -> NoReturn:
        """If no level helped, the caller gets the first error, which is about the real history."""
        if is_unreadable(error) and self.draft.way_in is WayIn.TURN:
            raise UnreadableSummary(UnreadableSummary.REMEDY, permanent=True) from error
        if self._repairs is not None and is_of_form(error) and overflow_of(error) is None:
            raise self._repairs.error from self._repairs.error.__cause__
        raise error

    async def accept(self, reply: ModelReply) -> bool:
        """False if the reply filled the context, and there is now a smaller request to try."""
        self._paid_tries += 1
        may_repeat = not reply.hosted and self._paid_tries < MOST_PAID_TRIES
        if reply.ran_out and may_repeat and await self._shrink(Overflow(), busy=False):
            self.run.bill(reply)
            self.run.send_bills()  # the next try may fail, and a framework then tells us nothing
            return False
        await self.keep(reply)
        return True

    async def keep(self, reply: ModelReply) -> None:
        """This is the reply to the request in hand, and the call is over."""
        self.run.bill(reply, self.request)
        self.reply = replace(reply, entries=await encode(reply.items, self.run.engine.limits))
        self.run.learn(self.request, self.reply)

    def _go_on_with(self, request: Request | None) -> bool:
        self._tries += 1
        if request is None or self._tries > MOST_TRIES:
            return False
        self.request, self.draft = request, replace(self.draft, guess=request.guess)
        return True

    async def _repair(self, error: BaseException) -> bool:
        """A passing fault would make any change look like the cure, so first nothing changes."""
        run, entries, is_first = self.run, self.request.entries, self._repairs is None
        await run.refresh()
        if self._repairs is None:
            refusal = await run.engine.runtime.compute(entries, partial(quote, error, entries))
            self._repairs = _Repairs(error, refusal)
        if (level := await self._next_level(self._repairs)) is None:
            return False
        if is_first and not is_unreadable(error):
            return self._go_on_with(await run.prepare(self.draft))
        self._repairs.tried, draft = level
        return self._go_on_with(await run.prepare(draft))

    async def _next_level(self, repairs: _Repairs) -> tuple[int, Draft] | None:
        """The next guess that changes the request, and how many have then been tried.

        The latest guess comes once more at the end. After it was made, a newer window may have
        brought in items of other turns, which it has yet to cover.
        """
        # A pin that was set meanwhile changes every request, which is no guess's doing.
        refused = (self.as_sent(self.request), self.as_sent(await self.run.compile(self.draft)))
        cursor, unreadable = self.run.cursor, is_unreadable(repairs.error)
        guesses = [*enumerate(guesses_to_try(cursor, self.draft, unreadable, repairs.refusal), 1)]
        for tried, guess in guesses[repairs.tried :] + guesses[: repairs.tried][-1:]:
            draft = replace(self.draft, guess=guess)
            try:
                if self.as_sent(await self.run.compile(draft)) not in refused:
                    return tried, draft
            except UnreadableSummary:
                # This level needs originals that are gone, but the summary may not be to blame.
                if unreadable:
                    raise
        return None

    async def _shrink(self, overflow: Overflow, busy: bool) -> bool:
        run, refused, earlier = self.run, self.request, self.draft.guess
        await run.refresh()
        guess = await self.guess_from(overflow, busy, blames_uploads=run.cursor.policy().shorten)
        draft = replace(self.draft, guess=guess)
        if guess.uploads != earlier.uploads:
            return self._go_on_with(await run.prepare(draft))
        if earlier.trial and (await run.compile(draft)).estimate >= refused.estimate:
            return False  # the turn's own input is too long by itself
        retry = await run.prepare(draft)
        return self._go_on_with(retry if retry.estimate < refused.estimate else None)

    async def guess_from(self, overflow: Overflow, busy: bool, blames_uploads: bool) -> Guess:
        """What to try after the request in hand was too large."""
        cursor, request, guess = self.run.cursor, self.request, self.request.guess
        compute = partial(self.run.engine.runtime.compute, request.entries)
        refusal = TooLarge(
            request.entries,
            request.estimate,
            guess.gauge or cursor.gauge,
            cursor.first_own,
            cursor.written_by_others,
            overflow,
        )
        known = spans.union(cursor.refused_uploads, guess.uploads)
        if blames_uploads and (new := spans.minus(await compute(refusal.old_uploads), known)):
            return replace(guess, uploads=spans.union(guess.uploads, new))
        again = guess.trial is not None and self._tries > 1
        trial, gauge = await compute(partial(refusal.trial, again))
        if busy and cursor.ceiling is not None:
            trial = replace(trial, lasts=False)
        return replace(guess, trial=trial, gauge=gauge)
