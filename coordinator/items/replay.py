"""Make a stored window valid to send. What is stored never changes."""

from collections.abc import Callable, Container, Sequence

import msgspec

from coordinator.items.entry import Entry, Item, Kind, entry_of
from coordinator.items.pairing import MODEL_MADE, leaders, pair_calls, program_of

# Unanswered calls of other families may be hosted ones that need no output, so they pass through.
_PAIRED_FAMILIES = frozenset(
    {
        "function_call",
        "custom_tool_call",
        "shell_call",
        "local_shell_call",
        "apply_patch_call",
        "computer_call",
        "tool_search_call",
        "program",
        "mcp_approval_request",
        "clock_call",
        "video_read_call",
        "video_metadata_call",
    }
)
_OUTPUT_ONLY = ("created_by", "parsed_arguments", "provider_data")
_MEDIA_PARTS = ("input_image", "input_file", "input_audio", "computer_screenshot")
PLACEHOLDER_ID = "__fake_id__"  # the Agents SDK gives it to every item of a chat model


class Style(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """How a session's runs replay reasoning."""

    omit_reasoning_ids: bool = False
    unstored: bool = False
    """Some responses were not stored, so the service cannot look their reasoning up by id."""


PLAIN = Style()


def needs_no_output(call: Entry) -> bool:
    item = call.item()
    return item.get("async") is True or item.get("execution") == "server"


def replay(
    entries: Sequence[Entry],
    style: Style = PLAIN,
    *,
    without: Container[int] = (),
    keep_open: Callable[[Entry], bool] = needs_no_output,
) -> list[Entry]:
    """The entries as they can be sent, less those at the indexes in `without`.

    `keep_open` says which unanswered calls stay.
    """
    kept = survivors(entries, style, without=without, keep_open=keep_open)
    led = leaders(entries)
    ids: set[str] = set()
    sendable = []
    for index in sorted(kept):
        entry = entries[index]
        drop_id = False
        if entry.id is not None:
            if entry.kind is Kind.REASONING:
                drop_id = style.omit_reasoning_ids
            elif entry.kind in (Kind.ASSISTANT, Kind.CALL) and index in led:
                reasoning = led[index]
                named = entries[reasoning].id is not None and not style.omit_reasoning_ids
                drop_id = not (named and reasoning in kept)
            drop_id = drop_id or entry.id in ids or entry.id == PLACEHOLDER_ID
            ids.add(entry.id)
        sendable.append(scrub(entry, drop_id=drop_id))
    return sendable


def survivors(
    entries: Sequence[Entry],
    style: Style = PLAIN,
    *,
    without: Container[int] = (),
    keep_open: Callable[[Entry], bool] = needs_no_output,
) -> set[int]:
    """The indexes that are left once duplicates, orphans and dangling reasoning are dropped."""
    order = []
    first_with_id: dict[str, bytes | Item] = {}
    for index, entry in enumerate(entries):
        if index in without or _is_unreadable(entry, style):
            continue
        if entry.id is not None and entry.id != PLACEHOLDER_ID:
            if first_with_id.get(entry.id) == entry.held:
                continue
            first_with_id.setdefault(entry.id, entry.held)
        order.append(index)

    present = [entries[index] for index in order]
    mates = pair_calls(present)
    has_program = any(entry.link and entry.link.startswith("program:") for entry in present)
    running_programs = {program_of(present[at]) for at in mates} if has_program else ()
    kept: set[int] = set()
    for at in reversed(range(len(order))):
        index, entry = order[at], present[at]
        if entry.kind is Kind.REASONING:
            follower = index + 1
            while follower < len(entries) and _is_unreadable(entries[follower], style):
                follower += 1
            survives = follower in kept and entries[follower].kind in MODEL_MADE
        elif (
            entry.link is None
            or at in mates
            or entry.link.partition(":")[0] not in _PAIRED_FAMILIES
        ):
            survives = True
        else:
            survives = entry.kind is Kind.CALL and (
                keep_open(entry) or entry.link in running_programs
            )
        if survives:
            kept.add(index)
    return kept


def scrub(entry: Entry, *, drop_id: bool = False) -> Entry:
    """The entry without the fields that the service returns but does not accept."""
    drop_id = drop_id and entry.id is not None and not _id_is_link(entry)
    if entry.scrubbed and not drop_id:
        return entry
    item = entry.item()
    parts = _parts(item)
    fields = sum(map(len, (item, *parts)))
    for key in [key for key in item if key in _OUTPUT_ONLY or key.startswith("_agents_")]:
        del item[key]
    if drop_id or item.get("id") is None:
        item.pop("id", None)
    if entry.kind is Kind.COMPACTION or item.get("status") is None:
        item.pop("status", None)
    for part in parts:
        _scrub_part(part)
    if sum(map(len, (item, *parts))) < fields:
        return entry_of(item, entry.serial)
    entry.scrubbed = True
    return entry


def _parts(item: Item) -> list[Item]:
    parts = []
    for value in (item.get("content"), item.get("output")):
        if isinstance(value, list):
            parts += [part for part in value if isinstance(part, dict)]
        elif isinstance(value, dict):
            parts.append(value)
    return parts


def _scrub_part(part: Item) -> None:
    part.pop("created_by", None)
    if part.get("type") == "output_text":
        part.pop("parsed", None)
    elif part.get("type") in _MEDIA_PARTS:
        for key in [key for key, value in part.items() if value is None]:
            del part[key]


def _id_is_link(entry: Entry) -> bool:
    return entry.link is not None and entry.link.partition(":")[2] == entry.id


def _is_unreadable(entry: Entry, style: Style) -> bool:
    """Reasoning that the service can neither look up nor decrypt, or that is another provider's."""
    if entry.kind is not Kind.REASONING:
        return False
    if style.unstored and not entry.item().get("encrypted_content"):
        return True
    if entry.scrubbed or b'"provider_data"' not in entry.body:
        return False
    return bool(entry.item().get("provider_data"))


def fingerprint(item: Item) -> bytes:
    """What an item says, apart from ids, status and the form that its text takes."""
    said = {
        key: value
        for key, value in item.items()
        if value is not None and key not in ("id", "status", *_OUTPUT_ONLY)
    }
    if said.get("type") == "message":
        del said["type"]
    match said.get("content"):
        case [{"type": "input_text" | "output_text", "text": text}]:
            said["content"] = text
    return msgspec.json.encode(said, order="sorted")
