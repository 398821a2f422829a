"""From a prefix to what a compactor is sent: only what the model was shown, and valid.

These are carried into the checkpoint as they are:

- the user's input, if the cut falls inside its turn;
- the opening system and developer messages, the newest, and those that change tools or settings;
- other such messages of up to 100 tokens, the newest 500 tokens of them;
- `additional_tools`, and one `configuration_update` merged from all of them;
- withheld and unseen items, with their calls, outputs and reasoning;
- calls whose output has not arrived or lies past the cut, with their reasoning.

With `Policy.input_filter`, a withheld item is folded as the filter leaves it, and is still carried
if it comes out unchanged.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

import attrs
from msgspec.structs import replace

from coordinator.compaction.services import Services
from coordinator.compactors.turn_settings import TurnSettings
from coordinator.core import spans
from coordinator.core.cuts import marked
from coordinator.core.spans import Spans
from coordinator.dialects.encoding import encode_items
from coordinator.dialects.protocol import Conditions
from coordinator.items.bodies import items_of
from coordinator.items.entry import Entry, Kind
from coordinator.items.pairing import carried, last_question, open_calls, with_partners
from coordinator.limits import Limits
from coordinator.policy import InputFilter
from coordinator.requests.windows import recognise, valid
from coordinator.runtime.environment import Runtime
from coordinator.runtime.hooks import Hooks


@attrs.frozen
class Selection:
    prefix: Sequence[Entry]
    carry: set[int]
    sent: list[Entry]


@attrs.frozen
class Selector:
    conditions: Conditions
    withheld: Spans
    held_back: Spans
    forms: Mapping[int, Entry]

    def select(
        self, prefix: Sequence[Entry], absent: Iterable[int], as_stored: bool = False
    ) -> Selection:
        """With `as_stored` nothing is translated, since a filter may know only one API's shapes."""
        shown, absent = self._as_shown(prefix, absent)
        carry = carried(prefix, absent)
        if not all(entry.apis & self.conditions.apis for entry in shown) and as_stored:
            return Selection(prefix, carry, [e for i, e in enumerate(shown) if i not in carry])
        return Selection(prefix, carry, valid(shown, self.conditions, carry))

    def unfiltered(self, prefix: Sequence[Entry]) -> Selection:
        return self.select(prefix, self._private(prefix))

    def as_a_turn_sent_it(self, prefix: Sequence[Entry], settings: TurnSettings) -> list[Entry]:
        """What `unfiltered` sends, with the system messages and thinking that the cache holds."""
        shown, absent = self._as_shown(prefix, self._private(prefix))
        declarations = [
            i for i, e in enumerate(prefix) if e.kind in (Kind.TOOLS, Kind.CONFIGURATION)
        ]
        without = with_partners(prefix, [*absent, *open_calls(prefix)]).union(declarations)
        conditions = replace(self.conditions, apis=settings.dialect.bit, preamble=settings.preamble)
        window, mark = valid(shown, conditions, without), settings.dialect.with_cache_markers
        return mark(window) if mark is not None and settings.marked else window

    def _private(self, prefix: Sequence[Entry]) -> list[int]:
        return marked(prefix, spans.union(self.withheld, self.held_back))

    def _as_shown(
        self, prefix: Sequence[Entry], absent: Iterable[int]
    ) -> tuple[list[Entry], list[int]]:
        shown, absent = list(prefix), list(absent)
        for index, entry in enumerate(prefix if self.forms else ()):
            form = self.forms.get(entry.id, entry)
            if (form.opens, form.closes) == (entry.opens, entry.closes):
                shown[index] = form if form is entry else replace(form, key=0)
            else:  # it would part from its call or output
                absent.append(index)
        return shown, absent


@attrs.frozen
class Filtering:
    """A withheld item goes as `Policy.input_filter` leaves it, unless that is unchanged."""

    input_filter: InputFilter
    hooks: Hooks
    runtime: Runtime
    limits: Limits

    async def select(self, selector: Selector, prefix: Sequence[Entry]) -> Selection:
        held_back, absent = marked(prefix, selector.held_back), list[int]()
        while True:
            chosen = await self.runtime.compute(
                prefix, partial(selector.select, prefix, [*held_back, *absent], as_stored=True)
            )
            sent = await self.apply(chosen.sent)
            unchanged = spans.of(sent[index].id for index in marked(sent, selector.withheld))
            if not unchanged:
                return attrs.evolve(chosen, sent=valid(sent, selector.conditions))
            # A filter that keeps the last few items would show us one more on every pass.
            absent += marked(prefix, selector.withheld if absent else unchanged)

    async def apply(self, entries: list[Entry]) -> list[Entry]:
        """The filter's output, each unchanged item under its own id."""
        what, compute = "Policy.input_filter", self.runtime.compute
        items = await compute(entries, lambda: items_of(entries))
        output = await self.hooks.call(what, self.input_filter, items)
        return await self.hooks.guarded(
            what,
            lambda: compute(entries, lambda: recognise(encode_items(output, self.limits), entries)),
        )


async def select(
    selector: Selector,
    prefix: Sequence[Entry],
    input_filter: InputFilter | None,
    services: Services,
) -> Selection:
    if input_filter is None:
        return await services.runtime.compute(prefix, partial(selector.unfiltered, prefix))
    filtering = Filtering(input_filter, services.hooks, services.runtime, services.limits)
    return await filtering.select(selector, prefix)


def live_request(prefix: Sequence[Entry], following: Entry | None) -> Entry | None:
    """The user's message, if the cut after `prefix` falls inside the turn that it began."""
    inside = (
        prefix[-1].kind is Kind.OUTPUT if following is None else following.kind is not Kind.USER
    )
    # Until a rebuild is applied, its summaries have no ids, and would pass for the user's messages.
    stored = [entry for entry in prefix if entry.id > 0]
    asked = last_question(stored)
    return stored[asked] if inside and asked is not None else None
