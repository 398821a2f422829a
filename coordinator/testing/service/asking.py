"""A request for a summary that follows the conversation itself, so that it can read the cache."""

import re

import msgspec

from .gist import gist
from .items import INSTRUCTION_ROLES, blocks_of, texts_of
from .summaries import CHAT_SUMMARY, block_summary
from .wire import Json

_ASK = re.compile(r"Begin your reply with <(summary\d*)")


def asked_in_context(window: object) -> tuple[str, list[Json]] | None:
    """The marker that the last user message asks for, and the conversation before that request."""
    if not isinstance(window, list) or not window or not isinstance(last := window[-1], dict):
        return None
    blocks = blocks_of(last) if last.get("role") == "user" else []
    if not blocks or not (markers := _ASK.findall(str(blocks[-1].get("text")))):
        return None
    before = window[:-1] + ([{**last, "content": blocks[:-1]}] if blocks[:-1] else [])
    if all(not isinstance(item, dict) or item.get("role") in INSTRUCTION_ROLES for item in before):
        return None  # the record is in the message itself
    return markers[-1], before


def summary_in_context(marker: str, conversation: list[Json], inline: bool) -> str:
    said = [texts_of(item) for item in conversation if item.get("role") not in INSTRUCTION_ROLES]
    topic = gist(CHAT_SUMMARY.sub("", msgspec.json.encode({"said": said}).decode()))
    return f"<{marker}>{block_summary(conversation, inline)} {topic}</{marker}>"
