"""Assemble a streamed reply of Anthropic Messages."""

from collections import defaultdict

import attrs

from coordinator.dialects.streams import Assembler
from coordinator.dialects.writing import whole_arguments
from coordinator.errors import ErrorInReply
from coordinator.items.bodies import Item

_HOSTED_CALLS = ("server_tool_use", "mcp_tool_use")
_CANNOT_BE_LAST = ("thinking", "redacted_thinking", "fallback")


@attrs.define
class _Draft:
    start: Item
    stopped: bool = False
    withdrawn: bool = False
    """The service stopped it short, and leaves it out of the content."""
    pieces: defaultdict[str, list[str]] = attrs.Factory(lambda: defaultdict(list))
    """By the field that they add to."""
    json: list[str] = attrs.Factory(list)

    def block(self) -> Item:
        """Half a call has the input None."""
        block = self.start | {
            name: (self.start.get(name) or "") + "".join(pieces)
            for name, pieces in self.pieces.items()
        }
        if json := "".join(self.json):
            block["input"] = whole_arguments(json)
        elif block["type"] == "tool_use":
            block.setdefault("input", {})  # llama.cpp opens a call without one
        return block


class AnthropicAssembler(Assembler):
    def __init__(self) -> None:
        self._message: Item = {"type": "message", "role": "assistant", "stop_reason": None}
        self._usage: Item = {"input_tokens": 0, "output_tokens": 0}
        self._drafts: list[_Draft] = []
        self._by_index: dict[int, _Draft] = {}

    def add(self, event: Item) -> str:
        match event.get("type"):
            case "content_block_delta":
                return self._add_delta(self._by_index[event["index"]], event["delta"])
            case "content_block_start":
                draft = self._by_index[event["index"]] = _Draft(event["content_block"])
                return self._open(draft)
            case "content_block_stop" if event["index"] in self._by_index:
                draft = self._by_index[event["index"]]
                draft.stopped, draft.withdrawn = True, bool(event.get("incomplete"))
            case "message_start":
                self._message |= event["message"]
                self._usage |= event["message"].get("usage") or {}
                # A call that hosted code makes can come whole, in the opening event.
                blocks = event["message"].get("content") or ()
                return "".join(self._open(_Draft(block, stopped=True)) for block in blocks)
            case "message_delta":
                # Counts are totals so far, and a null one means that the earlier one stands.
                fields = _not_null(event)
                del fields["type"]
                self._usage |= _not_null(fields.pop("usage", {}))
                self._message |= _not_null(fields.pop("delta")) | fields
                self.finished = self._message["stop_reason"] is not None
            case "message_stop":
                self.finished = True
            case kind if event.get("error") or str(kind).endswith("error"):
                # llama.cpp sends the error object as the event.
                raise ErrorInReply(event.get("error") or event)
        return ""

    def reply(self) -> Item:
        message = self._message | {"usage": dict(self._usage)}
        content = []
        for draft in self._drafts:
            block = draft.block()
            if draft.withdrawn or block.get("input", {}) is None:
                if self.finished and draft is self._drafts[-1]:
                    message["incomplete_content"] = _incomplete(block, "".join(draft.json))
            elif self.finished or _is_usable(block, draft.stopped):
                content.append(block)
        return message | {"content": content if self.finished else _without_loose_ends(content)}

    def _open(self, draft: _Draft) -> str:
        block = draft.start
        self._drafts.append(draft)
        if block["type"] == "fallback":
            self._message["model"] = block["to"]["model"]
        if block["type"] not in ("text", "thinking") or block.get(block["type"]):
            self.has_output = True
        text: str = block["text"] if block["type"] == "text" else ""
        return text

    def _add_delta(self, draft: _Draft, delta: Item) -> str:
        match delta["type"]:
            case "text_delta":
                text: str = delta["text"]
                draft.pieces["text"].append(text)
                self.has_output = self.has_output or text != ""
                return text
            case "input_json_delta":
                draft.json.append(delta["partial_json"])
            case "citations_delta":
                citations = [*(draft.start.get("citations") or ()), delta["citation"]]
                draft.start = draft.start | {"citations": citations}
            case "signature_delta" | "compaction_delta":
                draft.start = draft.start | delta | {"type": draft.start["type"]}
                self.has_output = self.has_output or bool(delta.get("signature"))
            case kind:
                # Like `thinking_delta`, a newer kind is named for the field that it adds to.
                name = kind.removesuffix("_delta")
                if isinstance(piece := delta.get(name), str) and piece:
                    draft.pieces[name].append(piece)
                    self.has_output = True
        return ""


def _not_null(fields: Item) -> Item:
    return {name: value for name, value in fields.items() if value is not None}


def _incomplete(block: Item, json: str) -> list[Item]:
    """How a whole reply shows the block that it left out."""
    shown = {name: block[name] for name in block if name not in ("id", "input", "signature")}
    if "input" in block:
        shown |= {"tool_use_id": block["id"], "partial_json": json}
    elif block["type"] not in ("text", "thinking"):
        return []
    return [shown | {"type": f"incomplete_{block['type']}"}]


def _is_usable(block: Item, stopped: bool) -> bool:
    if block["type"] == "text":
        return bool(block["text"].strip())
    if block["type"] == "thinking":
        return bool(block.get("signature"))
    return stopped


def _without_loose_ends(blocks: list[Item]) -> list[Item]:
    """Drop hosted calls that have no result, the work that those began, and thinking that leads
    to nothing."""
    answered = {block.get("tool_use_id") for block in blocks}
    running = {block["id"] for block in blocks if block["type"] in _HOSTED_CALLS} - answered
    kept = []
    for block in blocks:
        caller = (block.get("caller") or {}).get("tool_id")
        if running.isdisjoint((block.get("id"), block.get("tool_use_id"), caller)):
            kept.append(block)
        elif "id" in block:
            running.add(block["id"])
    while kept and kept[-1]["type"] in _CANNOT_BE_LAST:
        kept.pop()
    return kept
