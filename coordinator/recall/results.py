"""What the tools say: a heading, then one JSON object a line, within a number of bytes."""

from collections.abc import Sequence
from datetime import UTC, datetime

from coordinator.core import spans
from coordinator.items.bodies import encode_json
from coordinator.items.entry import Kind
from coordinator.recall.index import best_passage
from coordinator.recall.texts import READ, SEARCH
from coordinator.recall.views import Page
from coordinator.requests.stubs import RECALL_HEADING

PASSAGE = 400
"""Characters of each hit."""
FRAME_BYTES = 340
"""Set aside for the heading and the last line."""
FIELD_BYTES = 140
"""Set aside for what a line holds besides its text."""
SMALLEST = FRAME_BYTES + FIELD_BYTES + PASSAGE

_SPEAKERS = {Kind.CALL: "tool call", Kind.OUTPUT: "tool output"}


def hits(page: Page, ids: Sequence[int], terms: Sequence[str], size: int) -> str:
    lines: list[bytes] = []
    room = size - FRAME_BYTES
    for id in ids:
        offset = best_passage(page.texts[id], terms, PASSAGE)
        line, _ = _line(page, id, offset, PASSAGE, size - FRAME_BYTES)
        if (room := room - len(line) - 1) < 0:
            break
        lines.append(line)
    if not lines:
        return "No history item matches. Try other words, or fewer."
    return _framed(lines, f"Best first. For more of an item, or its neighbours, call {READ}.")


def passages(page: Page, id: int, offset: int, stop: int, last: int, size: int) -> str:
    """The item `id` from `offset`, as many before it as fit, and those after it up to `last`.

    The page ends before `stop`.
    """
    room = size - FRAME_BYTES
    before: list[bytes] = []
    note = "" if id in page.texts else f"History item {id} is not available. "
    for other in [other for other in reversed(page.texts) if other < id]:
        line, _ = _line(page, other, 0, PASSAGE * 2, size)
        if room - len(line) < max(size // 2, FIELD_BYTES + PASSAGE):
            note += f"There was no room for item {other} and those before it. "
            break
        before.append(line)
        room -= len(line) + 1

    lines = before[::-1]
    for other in [other for other in page.texts if other >= id]:
        reached = offset if other == id else 0
        if room >= FIELD_BYTES + PASSAGE:
            line, reached = _line(page, other, reached, room, room)
            lines.append(line)
            room -= len(line) + 1
        if reached < len(page.texts[other]):
            return _framed(lines, note + _go_on(other, reached, last))
    if later := spans.within(page.view.ids, stop, last + 1):
        return _framed(lines, note + _go_on(later[0], 0, last))
    return _framed(lines, f"{note}That is all.") if lines else f"{note}Try {SEARCH}."


def _go_on(id: int, offset: int, last: int) -> str:
    arguments = encode_json({"id": id, "offset": offset, "after": last - id}).decode()
    return f"To go on, call {READ} with {arguments}"


def _line(page: Page, id: int, offset: int, length: int, size: int) -> tuple[bytes, int]:
    """With the offset at which its text stops."""
    entry, whole = page.entries[id], page.texts[id]
    text, room = whole[offset : offset + length], size - FIELD_BYTES
    while (taken := len(encode_json(text))) > room:
        text = text[: len(text) * room // taken]
    fields: dict[str, object] = {
        "id": id,
        "from": _SPEAKERS.get(entry.kind, entry.kind.name.lower()),
    }
    if (time := page.times.get(id)) is not None:
        fields["time"] = f"{datetime.fromtimestamp(time, UTC):%Y-%m-%dT%H:%MZ}"
    if len(text) < len(whole):
        fields |= {"offset": offset, "total_characters": len(whole)}
    return encode_json(fields | {"text": text}), offset + len(text)


def _framed(lines: Sequence[bytes], last: str) -> str:
    return "\n".join([RECALL_HEADING, *(line.decode() for line in lines), last])
