"""A valid window in any grammar: one to send, or one to keep as a checkpoint."""

from collections import defaultdict
from collections.abc import Callable, Container, Sequence

from msgspec.structs import replace

from coordinator.grammars import anthropic, chat
from coordinator.grammars.payloads import fingerprint
from coordinator.grammars.responses import replay as responses
from coordinator.grammars.responses.pinned import distinct, merged_configuration
from coordinator.items.entry import (
    ANTHROPIC,
    ANY_API,
    CHAT,
    NO_ID,
    PINNED,
    RESPONSES,
    Entry,
    Kind,
    Style,
)
from coordinator.items.pairing import leaders

PLAIN = Style()


def replay(
    entries: Sequence[Entry],
    apis: int = ANY_API,
    style: Style = PLAIN,
    *,
    without: Container[int] = (),
    keep_open: Callable[[Entry], bool] = lambda call: False,
    for_sdk: bool = False,
) -> list[Entry]:
    """The entries as they can be sent, less those at the indexes in `without`.

    `keep_open` says which unanswered calls stay.
    """
    if apis & RESPONSES:
        window = responses.replay(entries, style, without, keep_open, for_sdk)
        return responses.with_ours_typed(window) if apis == RESPONSES else window
    return (chat.replay if apis & CHAT else anthropic.replay)(entries, without, keep_open)


def assemble(
    prefix: Sequence[Entry],
    carry: set[int],
    summary: Sequence[Entry],
    apis: int,
    sent: Sequence[Entry] = (),
    live: Entry | None = None,
) -> list[Entry]:
    """The window that stands for `prefix`: the whole summary amid what was carried.

    `live` is the request that the model is still working on, which stays word for word.
    """
    kept = [prefix[index] for index in sorted(carry)]
    adopted = _adopt(summary, apis, sent, kept)
    if live is not None and all(entry.id != live.id for entry in adopted):
        carry = carry | {index for index, entry in enumerate(prefix) if entry is live}
    left_out = {i for i, entry in enumerate(prefix) if i not in carry or entry.kind in PINNED}
    pinned = [
        distinct(kept, Kind.INSTRUCTION),
        distinct(kept, Kind.TOOLS),
        merged_configuration(kept),
    ]
    instructions, tools, configuration = (replay(entries, apis) for entries in pinned)
    others = replay(prefix, apis, without=left_out, keep_open=lambda call: True)
    if apis & RESPONSES:  # what was carried before stands after what was retained since
        others.sort(key=lambda entry: entry.id)
    # Anthropic takes no system message first, unless that is where the caller had it.
    late = apis & ANTHROPIC and prefix and prefix[0].kind is not Kind.INSTRUCTION
    opening = [*adopted, *instructions] if late else [*instructions, *adopted]
    return _sharing_rows([*opening, *tools, *others, *configuration], prefix)


def _adopt(
    summary: Sequence[Entry], apis: int, sent: Sequence[Entry], kept: Sequence[Entry]
) -> list[Entry]:
    """Make a compactor's reply valid to send, less its copies of what we carry ourselves."""
    pinned = {fingerprint(entry) for entry in kept if entry.kind in PINNED}
    window = replay(summary, apis)
    led = leaders(window)
    # A retained message may have had reasoning that was not retained, so its id must go.
    adopted = [
        responses.scrub(entry, rename=True)
        if entry.name and entry.kind in (Kind.ASSISTANT, Kind.CALL) and index not in led
        else entry
        for index, entry in enumerate(window)
        if entry.kind not in PINNED or fingerprint(entry) not in pinned
    ]
    return recognise(adopted, sent)


def recognise(copies: Sequence[Entry], originals: Sequence[Entry]) -> list[Entry]:
    """Give each copy its original's id, so that a mark on either holds for both."""
    kinds = {entry.kind for entry in copies}
    ids: dict[bytes, list[int]] = defaultdict(list)
    for entry in reversed(originals):
        if entry.kind in kinds:
            ids[fingerprint(entry)].append(entry.id)
    matches = (ids[fingerprint(entry)] for entry in copies)
    return [
        replace(entry, id=same.pop() if same else NO_ID, key=0)
        for entry, same in zip(copies, matches, strict=True)
    ]


def _sharing_rows(window: list[Entry], prefix: Sequence[Entry]) -> list[Entry]:
    """Point to the rows that hold these items, or each checkpoint would store them again."""
    stored = {entry.id: entry for entry in prefix if entry.key}
    shared = []
    for entry in window:
        old = stored.get(entry.id, entry)
        recopied = (  # the service gives a retained message a new id each time
            old.key < 0 and old.name and entry.name and fingerprint(old) == fingerprint(entry)
        )
        shared.append(old if old.body == entry.body or recopied else entry)
    return shared
