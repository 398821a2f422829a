"""From a prefix to what a compactor is sent: nothing withheld, nothing that it would reject."""

from collections.abc import Iterable, Sequence

import attrs

from coordinator.contain import settle
from coordinator.core import spans
from coordinator.core.cuts import carried, marked
from coordinator.core.messages import Assignment, Order
from coordinator.core.pieces import recognise
from coordinator.core.policy import InputFilter
from coordinator.items.encoding import encode_items
from coordinator.items.entry import Entry, items_of
from coordinator.items.replay import Style, replay
from coordinator.limits import Limits
from coordinator.runtime import Runtime


@attrs.frozen
class Request:
    prefix: Sequence[Entry]
    carry: set[int]
    sent: list[Entry]


def select(prefix: Sequence[Entry], held_back: Iterable[int], style: Style) -> Request:
    carry = carried(prefix, held_back)
    return Request(prefix, carry, replay(prefix, style, without=carry))


@attrs.frozen
class Selector:
    order: Order
    assignment: Assignment
    input_filter: InputFilter | None
    limits: Limits
    runtime: Runtime

    async def request(self, prefix: Sequence[Entry]) -> Request:
        withheld = () if self.order.include_withheld else self.assignment.withheld
        if self.input_filter is not None:
            return await self._filtered(prefix, withheld, self.input_filter)
        held_back = marked(prefix, spans.union(withheld, self.assignment.unconfirmed))
        return await self._select(prefix, held_back)

    async def _select(self, prefix: Sequence[Entry], held_back: Iterable[int]) -> Request:
        style = self.assignment.style
        return await self.runtime.compute(prefix, lambda: select(prefix, held_back, style))

    async def _filtered(
        self, prefix: Sequence[Entry], withheld: spans.Spans, input_filter: InputFilter
    ) -> Request:
        """A withheld item goes as the filter leaves it, unless that is unchanged."""
        held_back: list[int] = []
        while True:
            request = await self._select(prefix, held_back)
            sent = await self._apply(input_filter, request.sent)
            unchanged = spans.of(sent[index].serial for index in marked(sent, withheld))
            if not unchanged:
                return Request(prefix, request.carry, replay(sent, self.assignment.style))
            # A filter that keeps the last few items would show us one more on every pass.
            held_back = marked(prefix, withheld if held_back else unchanged)

    async def _apply(self, input_filter: InputFilter, entries: list[Entry]) -> list[Entry]:
        """The filter's output, each unchanged item under its own serial."""
        compute = self.runtime.compute
        output = await settle(input_filter(await compute(entries, lambda: items_of(entries))))
        return await compute(entries, lambda: recognise(encode_items(output, self.limits), entries))
