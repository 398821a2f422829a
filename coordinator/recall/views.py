"""Which originals a reader may have, and in what form. `core/marks.py` has the marks."""

from typing import Self

import attrs

from coordinator.core import spans
from coordinator.core.records import Head, Log
from coordinator.core.spans import Spans
from coordinator.items.entry import Entry
from coordinator.policy import InputFilter


@attrs.frozen
class View:
    incarnation: int = 0
    log: Log = attrs.Factory(Log)
    ids: Spans = ()
    forms: dict[int, int] = attrs.Factory(dict)
    """The row to read in place of an original that a filter changed."""
    input_filter: InputFilter | None = None

    @classmethod
    def of_application(cls, head: Head) -> Self:
        return cls(head.incarnation, head.log, head.log.ids)

    @classmethod
    def of_model(cls, head: Head, input_filter: InputFilter | None) -> Self:
        marks = head.marks
        # A filter may be hiding a loose item from the very request that calls the tool.
        unjudged = spans.union(marks.unseen, spans.within(marks.appended, head.checkpoints.cut))
        ids = spans.minus(head.log.ids, spans.union(marks.withheld, unjudged))
        forms = {id: form.key for id, form in marks.forms.items() if not form.ours}
        return cls(head.incarnation, head.log, ids, forms, input_filter)

    def continues(self, old: "View", held: Spans) -> bool:
        """It is the same session under the same filter, and none of `held` was deleted."""
        same = (self.incarnation, self.input_filter) == (old.incarnation, old.input_filter)
        return same and not spans.minus(held, self.log.ids)

    def changes_from(self, old: "View") -> Spans:
        """The ids that have been hidden since, or given another form."""
        reformed = spans.of(id for id, _ in self.forms.items() ^ old.forms.items())
        return spans.union(spans.minus(old.ids, self.ids), reformed)


@attrs.frozen
class Page:
    """Some items, as one view has them."""

    view: View
    ids: Spans = ()
    """Those of the view that were asked for. A filter may have left some out of what follows."""
    entries: dict[int, Entry] = attrs.Factory(dict)
    texts: dict[int, str] = attrs.Factory(dict)
    times: dict[int, float | None] = attrs.Factory(dict)
    """The originals', which a changed form does not carry."""
