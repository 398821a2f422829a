"""Assemble a streamed reply of the Responses API.

Each item arrives whole when it is done, so only the deltas of messages are collected.
"""

from collections import defaultdict

import attrs

from coordinator.dialects.responses.rules import without_its_id
from coordinator.dialects.streams import Assembler
from coordinator.dialects.writing import whole_arguments
from coordinator.errors import ErrorInReply
from coordinator.items.bodies import Item

_MESSAGE = {"type": "message", "role": "assistant"}


@attrs.define
class _Draft:
    item: Item
    done: bool = False
    pieces: defaultdict[tuple[int | None, str], list[str]] = attrs.Factory(
        lambda: defaultdict(list)
    )
    """By the index and the type of their part."""
    annotations: defaultdict[int | None, list[Item]] = attrs.Factory(lambda: defaultdict(list))

    def so_far(self) -> Item | None:
        """The item if it is done. Otherwise what a message has said, without its id: the service
        may never have stored that."""
        if self.done:
            return self.item
        content = [
            {"type": kind, "refusal": text}
            if kind == "refusal"
            else {"type": kind, "text": text, "annotations": [*self.annotations[index]]}
            for (index, kind), pieces in self.pieces.items()
            if (text := "".join(pieces)).strip()
        ]
        if not content:
            return None
        return _without_id(self.item) | {"status": "incomplete", "content": content}


class ResponsesAssembler(Assembler):
    def __init__(self) -> None:
        self._response: Item = {"object": "response"}
        self._drafts: list[_Draft] = []
        self._by_index: dict[int | None, _Draft] = {}
        self._by_id: dict[str | None, _Draft] = {}

    def add(self, event: Item) -> str:
        match event.get("type"):
            case "response.output_text.delta":
                return self._say(event, "output_text")
            case "response.refusal.delta":
                self._say(event, "refusal")
            case "response.output_text.annotation.added":
                annotations = self._draft(event, event.get("item_id")).annotations
                annotations[event.get("content_index")].append(event["annotation"])
            case "response.output_item.added" if item := event.get("item"):
                self._open(event, _id(item), item)
                self._notice([item])
            case "response.output_item.done" if item := event.get("item"):
                return self._close(event, item)
            case "response.created" | "response.queued" | "response.in_progress":
                self._response |= event["response"]
            case "response.completed" | "response.incomplete" as kind:
                self._response |= {"status": kind.removeprefix("response.")} | event["response"]
                self.finished = True
                output = self._response.get("output") or []
                self._notice(output)
                shown = any(d.pieces or (d.done and _text([d.item])) for d in self._drafts)
                return "" if shown else _text(output)
            case "response.failed":
                self._response |= event["response"]
                self._notice(self._response.get("output") or [])
                raise ErrorInReply(self._response.get("error") or {})
            case "error" | None if event.get("error"):
                raise ErrorInReply(event["error"])
            case "error":
                raise ErrorInReply({name: event[name] for name in event if name != "type"})
            case _ if event.get("delta"):
                self.has_output = True
        return ""

    def reply(self) -> Item:
        if not self.finished:
            cut = {"status": "incomplete", "error": None, "output": self._safe_output()}
            return _without_id(self._response) | cut
        # Some servers leave the output out of their last event.
        output = self._response.get("output") or [
            item for draft in self._drafts if (item := draft.so_far())
        ]
        return self._response | {"output": output}

    def _say(self, event: Item, kind: str) -> str:
        text: str = event.get("delta") or ""
        if text:
            self.has_output = True
            draft = self._draft(event, event.get("item_id"))
            draft.pieces[event.get("content_index"), kind].append(text)
        return text

    def _draft(self, event: Item, item_id: str | None) -> _Draft:
        """llama.cpp gives no index, and some gateways change an item's id with each event."""
        draft = self._by_index.get(event.get("output_index")) or self._by_id.get(item_id)
        return draft or self._open(event, item_id, _MESSAGE)

    def _open(self, event: Item, item_id: str | None, item: Item) -> _Draft:
        draft = self._by_id[item_id] = _Draft(item)
        if (index := event.get("output_index")) is not None:
            self._by_index[index] = draft
        self._drafts.append(draft)
        return draft

    def _close(self, event: Item, item: Item) -> str:
        draft = self._draft(event, _id(item))
        if draft.done:
            if draft.item == item:
                return ""
            # It was never announced, and nothing tells it from an earlier item.
            draft = self._open(event, _id(item), item)
        draft.item, draft.done = item, True
        self._notice([item])
        return "" if draft.pieces else _text([item])

    def _notice(self, items: list[Item]) -> None:
        self.has_output = self.has_output or any(map(_holds_output, items))

    def _safe_output(self) -> list[Item]:
        """The service takes reasoning only with the very item that followed it, and that item's id
        only with the reasoning. It may not have stored a response that was cut, so reasoning also
        needs its encrypted content."""
        output: list[Item] = []
        reasoning: list[_Draft] = []
        orphaned = False
        for draft in self._drafts:
            if draft.item.get("type") == "reasoning":
                reasoning.append(draft)
                continue
            item = draft.so_far()
            if item is None or not _is_usable(item):
                reasoning, orphaned = [], orphaned or bool(reasoning)
                continue
            if reasoning:
                signed = all(r.done and r.item.get("encrypted_content") for r in reasoning)
                orphaned = not (signed and draft.done)
                output += [] if orphaned else [r.item for r in reasoning]
                reasoning = []
            # A compaction item is valid only with its own id.
            keeps_id = not orphaned or item.get("type") == "compaction"
            output.append(item if keeps_id else without_its_id(item))
        return output


def _id(item: Item) -> str | None:
    return item.get("id") or item.get("call_id")


def _text(items: list[Item]) -> str:
    """For servers that send a message whole, with no deltas."""
    return "".join(
        part["text"]
        for item in items
        if item.get("type") == "message"
        for part in item.get("content") or ()
        if part.get("type") == "output_text"
    )


def _words(item: Item) -> str:
    parts = [*(item.get("summary") or ()), *(item.get("content") or ())]
    return "".join(part.get("text") or part.get("refusal") or "" for part in parts)


def _holds_output(item: Item) -> bool:
    if item.get("type") in ("message", "reasoning"):
        return bool(_words(item) or item.get("encrypted_content"))
    return True


def _is_usable(item: Item) -> bool:
    """A call that ran into the limit on output is done, and llama.cpp even calls it completed."""
    if item.get("type") == "message":
        return bool(_words(item).strip())
    if item.get("type") == "function_call" and whole_arguments(item["arguments"] or "{}") is None:
        return False
    return item.get("status") != "incomplete"


def _without_id(fields: Item) -> Item:
    return {name: value for name, value in fields.items() if name != "id"}
