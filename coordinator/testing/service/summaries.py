"""Summaries that hold a full record of what they folded, so that a test can audit them.

Nothing here is secret: "encrypted" content is compressed and carries a checksum over the
account and the item's id.
"""

import base64
import hashlib
import re
import zlib
from collections import Counter
from collections.abc import Iterable

import msgspec

from .items import INSTRUCTION_ROLES, ItemLike, as_dicts, kind_of, text_of
from .wire import Json, Rejection

CHAT_MARK = "simulated-summary."
# Made only of characters that JSON escaping leaves alone.
CHAT_SUMMARY = re.compile(re.escape(CHAT_MARK) + r"([A-Za-z0-9_-]+)\.")

_REASONING = "sim-reasoning."
_COMPACTED = "sim-compacted."
_SERVER_SIDE = "sim-server-side."


class _Record(msgspec.Struct, array_like=True):
    texts: list[str]
    # Fingerprints of folded items that a client may rightly send again ahead of the summary.
    repeatable: list[str] = []


def folded_texts(items: Iterable[ItemLike]) -> list[str]:
    """The texts of all that the summaries among `items` folded, transitively and in order.

    Messages that a compaction also retained are included, once. System and developer messages
    are not: a summary does not preserve them.
    """
    found: list[str] = []
    for item, record in _without_repeats(as_dicts(items)):
        if record is not None:
            found += record.texts
        elif kind_of(item) == "message":
            for payload in CHAT_SUMMARY.findall(text_of(item)):
                if quoted := _unpack(payload):
                    found += quoted.texts
    return found


def compaction_item(item_id: str, account: str, window: list[Json], retained: list[Json]) -> Json:
    """What the compact endpoint makes of `window`."""
    record = _Record(_fold(_without_repeats(window)), [_fingerprint(item) for item in retained])
    return _sealed_item(_COMPACTED, item_id, account, record)


def server_side_item(item_id: str, account: str, window: list[Json]) -> Json:
    """A compaction made during a response. Clients need not prune what precedes it."""
    fresh = _without_repeats(window)
    record = _Record(_fold(fresh), [_fingerprint(item) for item, _ in fresh])
    return _sealed_item(_SERVER_SIDE, item_id, account, record)


def chat_summary(messages: list[Json]) -> str:
    return f"{CHAT_MARK}{_pack(_Record(_fold((item, None) for item in messages)))}."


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
        elif item.get("role") not in INSTRUCTION_ROLES and (text := text_of(item)):
            found += _expand_quotes(text) if CHAT_MARK in text else [text]
    return found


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


def _sealed_item(mark: str, item_id: str, account: str, record: _Record) -> Json:
    content = _seal(mark, _pack(record), item_id, account)
    return {"id": item_id, "type": "compaction", "encrypted_content": content}


def _seal(mark: str, payload: str, item_id: str, account: str) -> str:
    sealed = f"{mark}{payload}.{item_id}"
    return f"{sealed}.{_checksum(sealed, account)}"


def _checksum(sealed: str, account: str) -> str:
    return f"{zlib.crc32(sealed.encode(), zlib.crc32(account.encode())):08x}"


def _pack(record: _Record) -> str:
    packed = zlib.compress(msgspec.json.encode(record), 1)
    return base64.urlsafe_b64encode(packed).decode().rstrip("=")


def _unpack(payload: str) -> _Record | None:
    """The record, or None if it was damaged, as by a client that shortened the text."""
    try:
        packed = base64.urlsafe_b64decode(payload + "==")
        return msgspec.json.decode(zlib.decompress(packed), type=_Record)
    except (ValueError, zlib.error, msgspec.DecodeError):
        return None
