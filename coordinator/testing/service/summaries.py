"""Summaries that hold a full record of what they folded, so that a test can audit them.

Nothing here is secret: "encrypted" content is compressed and carries a checksum over the
account and the item's id. A real summary does not grow with its history, so a large record stays
in this process and the summary holds a reference to it.
"""

import base64
import hashlib
import re
import zlib
from collections import Counter
from collections.abc import Iterable

import msgspec

from .gist import gist
from .items import INSTRUCTION_ROLES, ItemLike, as_dicts, kind_of, parts_of, text_of, texts_of
from .wire import Json, Rejection

CHAT_MARK = "simulated-summary."
# Made only of characters that JSON escaping leaves alone.
CHAT_SUMMARY = re.compile(re.escape(CHAT_MARK) + r"([A-Za-z0-9_-]+)\.")

_REASONING = "sim-reasoning."
_COMPACTED = "sim-compacted."
_SERVER_SIDE = "sim-server-side."
_REFERENCE = "ref-"
_INLINE_IN_TEXT = 600
_INLINE_IN_ITEM = 8_000


class _Record(msgspec.Struct, array_like=True):
    texts: list[str]
    # Fingerprints of folded items that a client may rightly send again ahead of the summary.
    repeatable: list[str] = []


# Successive records of a history share their strings, so this grows slowly.
_LARGE_RECORDS: dict[str, _Record] = {}


def folded_texts(items: Iterable[ItemLike]) -> list[str]:
    """The texts of all that the summaries among `items` folded, transitively and in order.

    Messages that a compaction also retained are included, once. System and developer messages
    are not: a summary does not preserve them.
    """
    found: list[str] = []
    for item, record in _without_repeats(as_dicts(items)):
        if record is not None:
            found += record.texts
        elif (summary := _summary_block(item)) is not None:
            found = _expand_quotes(summary)  # it covers any earlier summary
        elif kind_of(item) == "message":
            for payload in CHAT_SUMMARY.findall(text_of(item)):
                if quoted := _unpack(payload):
                    found += quoted.texts
    return found


def compaction_item(
    item_id: str, account: str, window: list[Json], retained: list[Json], inline: bool = True
) -> Json:
    """What the compact endpoint makes of `window`."""
    record = _Record(_fold(_without_repeats(window)), [_fingerprint(item) for item in retained])
    return _sealed_item(_COMPACTED, item_id, account, record, inline)


def server_side_item(item_id: str, account: str, window: list[Json], inline: bool) -> Json:
    """A compaction made during a response. Clients need not prune what precedes it."""
    fresh = _without_repeats(window)
    record = _Record(_fold(fresh), [_fingerprint(item) for item, _ in fresh])
    return _sealed_item(_SERVER_SIDE, item_id, account, record, inline)


def block_summary(messages: list[Json], inline: bool) -> str:
    record = _Record(_fold(_without_repeats(messages)))
    return f"{CHAT_MARK}{_pack(record, None if inline else _INLINE_IN_TEXT, one_word=True)}."


def chat_summary(messages: list[Json], inline: bool) -> str:
    topic = gist(CHAT_SUMMARY.sub("", text_of(messages[-1])))
    return f"{block_summary(messages, inline)} {topic}".strip()


def since_last_summary(messages: list[Json]) -> list[Json]:
    """What Anthropic's model reads: all that precedes a compaction block is ignored."""
    starts = [at for at, message in enumerate(messages) if _summary_block(message) is not None]
    return messages[max(starts, default=0) :]


def encrypted_reasoning(item_id: str, account: str) -> str:
    return _seal(_REASONING, "", item_id, account)


def is_server_side(item: Json) -> bool:
    return (item.get("encrypted_content") or "").startswith(_SERVER_SIDE)


def check_encrypted_content(item: Json, account: str) -> None:
    content = item.get("encrypted_content") or ""
    if item["type"] == "reasoning" and not content.startswith(_REASONING):
        return  # Lets tests replay histories that were recorded from a real model.
    sealed, _, checksum = content.rpartition(".")
    owner = sealed.split(".", 2)[-1]
    if checksum != _checksum(sealed, account):
        problem = "could not be verified for this account"
    elif item.get("id") not in (None, owner):
        problem = "belongs to another item"
    else:
        return
    message = f"The encrypted content of item '{item.get('id')}' {problem}."
    raise Rejection(400, "invalid_encrypted_content", message)


def _without_repeats(window: list[Json]) -> list[tuple[Json, _Record | None]]:
    """Drop the items that a later summary accounts for, one copy for each that it folded."""
    fresh = []
    repeatable: Counter[str] = Counter()
    for item in reversed(window):
        record = _record_of(item)
        if repeatable and repeatable[fingerprint := _fingerprint(item)] > 0:
            repeatable[fingerprint] -= 1
        else:
            fresh.append((item, record))
        if record is not None:
            repeatable.update(record.repeatable)
    return fresh[::-1]


def _fold(entries: Iterable[tuple[Json, _Record | None]]) -> list[str]:
    found: list[str] = []
    for item, record in entries:
        if record is not None:
            found += record.texts
        elif item.get("role") not in INSTRUCTION_ROLES:
            found += _expand_quotes(_summary_block(item) or "")
            for text in texts_of(item):
                found += _expand_quotes(text) if CHAT_MARK in text else [text]
    return found


def _summary_block(message: Json) -> str | None:
    blocks = (part for part in parts_of(message) if part.get("type") == "compaction")
    return next((block["content"] for block in blocks if block.get("content")), None)


def _expand_quotes(text: str) -> list[str]:
    """Split a text around the chat summaries it quotes, and put their records in between."""
    pieces = []
    start = 0
    for match in CHAT_SUMMARY.finditer(text):
        if record := _unpack(match[1]):
            pieces += [text[start : match.start()], *record.texts]
            start = match.end()
    return [piece for piece in (*pieces, text[start:]) if piece]


def _fingerprint(item: Json) -> str:
    # Not by id: clients have to drop the ids of some retained messages.
    kind = kind_of(item)
    text = item.get("encrypted_content") if kind == "compaction" else text_of(item)
    identity = f"{kind}:{item.get('role')}:{text}".encode(errors="surrogatepass")
    return hashlib.blake2b(identity, digest_size=8).hexdigest()


def _record_of(item: Json) -> _Record | None:
    content = item.get("encrypted_content") or ""
    return (
        _unpack(content.split(".")[1]) if content.startswith((_COMPACTED, _SERVER_SIDE)) else None
    )


def _sealed_item(mark: str, item_id: str, account: str, record: _Record, inline: bool) -> Json:
    content = _seal(mark, _pack(record, None if inline else _INLINE_IN_ITEM), item_id, account)
    return {"id": item_id, "type": "compaction", "encrypted_content": content}


def _seal(mark: str, payload: str, item_id: str, account: str) -> str:
    sealed = f"{mark}{payload}.{item_id}"
    return f"{sealed}.{_checksum(sealed, account)}"


def _checksum(sealed: str, account: str) -> str:
    return f"{zlib.crc32(sealed.encode(), zlib.crc32(account.encode())):08x}"


def _pack(record: _Record, most: int | None, one_word: bool = False) -> str:
    encoded = msgspec.json.encode(record)
    encode = base64.b32encode if one_word else base64.urlsafe_b64encode
    payload = encode(zlib.compress(encoded, 1)).decode().rstrip("=")
    if most is None or len(payload) <= most:
        return payload
    reference = _REFERENCE + hashlib.blake2b(encoded, digest_size=12).hexdigest()
    _LARGE_RECORDS[reference] = record
    return reference


def _unpack(payload: str) -> _Record | None:
    """The record, or None if it was damaged, as by a client that shortened the text."""
    if payload.startswith(_REFERENCE):
        elsewhere = _Record([f"[{payload} is in another process; see inline_records]"])
        return _LARGE_RECORDS.get(payload, elsewhere)
    try:
        if payload.isupper():
            packed = base64.b32decode(payload + "=" * (-len(payload) % 8))
        else:
            packed = base64.urlsafe_b64decode(payload + "==")
        return msgspec.json.decode(zlib.decompress(packed), type=_Record)
    except (ValueError, zlib.error, msgspec.DecodeError):
        return None
