"""A rough token count: four characters each, and flat amounts for what is not text."""

from .items import parts_of, texts_of
from .summaries import CHAT_MARK, CHAT_SUMMARY, is_server_side
from .wire import Json

IMAGE_TOKENS = 765
SUMMARY_TOKENS = 20
REASONING_TOKENS = 8

_FLAT_ITEMS = {
    "compaction": SUMMARY_TOKENS,
    "reasoning": REASONING_TOKENS,
    "image_generation_call": IMAGE_TOKENS,
}
_MEDIA_PARTS = (
    "input_image",
    "input_file",
    "computer_screenshot",
    "image_url",
    "input_audio",
    "file",
    "image",
    "document",
)
_FLAT_PARTS = {
    **dict.fromkeys(_MEDIA_PARTS, IMAGE_TOKENS),
    "compaction": SUMMARY_TOKENS,
    "thinking": REASONING_TOKENS,
    "redacted_thinking": REASONING_TOKENS,
}


def text_tokens(text: str) -> int:
    summaries = 0
    if CHAT_MARK in text:
        # The record is for audits, and no part of what a model would read.
        text, summaries = CHAT_SUMMARY.subn("", text)
    return (len(text) + 3) // 4 + summaries * SUMMARY_TOKENS


def item_tokens(item: Json) -> int:
    if flat := _FLAT_ITEMS.get(item.get("type", "")):
        return flat
    tokens = sum(map(text_tokens, texts_of(item)))
    for part in parts_of(item):
        for piece in (part, *parts_of(part)):
            tokens += _FLAT_PARTS.get(str(piece.get("type")), 0)
    return tokens


def window_tokens(window: list[Json]) -> int:
    """The size of what the model reads, which starts at the last server-side compaction."""
    tokens = 0
    for item in reversed(window):
        tokens += item_tokens(item)
        if is_server_side(item):
            break
    return tokens
