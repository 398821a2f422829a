"""Bring back the originals behind a summary that a model cannot read, and fold them again."""

from collections.abc import Sequence

from coordinator.compaction.selection import Selector, select
from coordinator.compaction.services import Services
from coordinator.core import spans
from coordinator.core.records import Head
from coordinator.dialects.protocol import Conditions
from coordinator.errors import UnreadableSummary
from coordinator.items.entry import Entry
from coordinator.policy import Policy
from coordinator.runtime.reading import Snapshot, read_rows

_DROPPED = "the model cannot read this session's summary, and the originals behind it were dropped"


async def originals_behind(
    services: Services, session_id: str, head: Head, policy: Policy, apis: int
) -> Sequence[Entry]:
    """As a compactor for `apis` gets them: as shown, less what was withheld, and filtered."""
    if not policy.auto_rebuild:
        raise UnreadableSummary(UnreadableSummary.REMEDY, permanent=True)

    def behind(known: Snapshot) -> spans.Spans:
        if known.head.log.dropped:
            raise UnreadableSummary(_DROPPED, permanent=True)
        return spans.within(known.head.log.ids, stop=head.checkpoints.cut)

    def forms(known: Snapshot) -> spans.Spans:
        return spans.of(form.key for form in known.head.marks.forms.values())

    stored = await read_rows(services.store, session_id, behind, forms)
    marks = stored.head.marks
    shown = {form.id: form for form in stored.entries(spans.members(forms(stored)))}
    selector = Selector(Conditions(apis, head.runs.style), marks.withheld, marks.unseen, shown)
    originals = stored.entries(spans.members(behind(stored)))
    return (await select(selector, originals, policy.input_filter, services)).sent
