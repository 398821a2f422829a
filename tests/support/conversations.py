"""Conversations of each API: drawn from a seed, or recorded.

Every drawn text begins with a word of its own, such as `w17x`, by which a test can follow it.
"""

import base64
import itertools
import json
import lzma
import random
import re

from tests.support.validity import id_after, reasoning_id

APIS = ("responses", "chat", "anthropic")
MARKER = {"cache_control": {"type": "ephemeral"}}

TRAITS = frozenset(
    {
        "reasoning",
        "parallel calls",
        "orphans",
        "unanswered calls",
        "repeated call ids",
        "repeated items",
        "media",
        "system messages",
        "cache markers",
        "cache markers in results",
        "large outputs",
        "blank text",
        "cut arguments",
        "citations",
        "input of several messages",
    }
)
"""What a drawn conversation may hold, besides text and calls."""


def words(value):
    return set(re.findall(r"w\d+x", value if isinstance(value, str) else json.dumps(value)))


def writer(api, seed, traits=TRAITS):
    return {"responses": _Responses, "chat": _Chat, "anthropic": _Anthropic}[api](seed, traits)


class _Writer:
    """Decides what happens. A subclass spells it in one API, always as a list of items."""

    def __init__(self, seed, traits):
        self.random, self._traits = random.Random(seed), traits
        self._numbers, self._call_ids = itertools.count(), []

    def has(self, trait, chance):
        assert trait in TRAITS
        return self.random.random() < chance and trait in self._traits

    def word(self):
        return f"w{next(self._numbers)}x"

    def text(self, repeats=1):
        filler = self.random.choice([" and so on", ' "é"\n\\ 字 🙂', " 3.14, 2.72"])
        return self.word() + filler * repeats

    def picture(self):
        return base64.b64encode(b"\x89PNG\r\n\x1a\n" + self.random.randbytes(40)).decode()

    def history(self, turns):
        """Its first turn calls a tool, so the items show which API they are of."""
        items = self.opening() if self.has("system messages", 0.3) else []
        for number in range(turns):
            items += self.turn(rounds=self.random.randint(not number, 2))
        return items

    def turn(self, rounds):
        items = self.question()
        if self.has("system messages", 0.15):
            items += self.system()
        for _ in range(rounds):
            ids = self.call_ids()
            items += self.reply(ids)
            answered = [id for id in ids if not self.has("unanswered calls", 0.15)]
            self.random.shuffle(answered)
            if self.has("orphans", 0.15):
                answered.insert(self.random.randint(0, len(answered)), f"call_{self.word()[1:]}")
            items += self.results(answered)
            if set(ids) - set(answered) and self.random.random() < 0.5:
                return items
        return items + self.reply()

    def input(self):
        """For a live turn."""
        if self.has("input of several messages", 0.2):
            return [{"role": "user", "content": self.text(250)}, *self.question()]
        return self.question()

    def call_ids(self):
        ids = []
        for _ in range(self.random.randint(2, 3) if self.has("parallel calls", 0.4) else 1):
            old = [id for id in self._call_ids if id not in ids]
            repeat = self.has("repeated call ids", 0.2) and old
            ids.append(self.random.choice(old) if repeat else f"call_{next(self._numbers)}")
        self._call_ids += ids
        return ids

    def arguments(self):
        whole = json.dumps({"query": self.text()})
        return whole[:-3] if self.has("cut arguments", 0.1) else whole

    def output(self):
        return self.text(self.random.randint(300, 1_500) if self.has("large outputs", 0.15) else 1)

    def opening(self):
        return self.system()

    def system(self):
        return [{"role": self.random.choice(["system", "developer"]), "content": self.text()}]

    def marker(self, trait="cache markers"):
        return MARKER if self.has(trait, 0.3) else {}


class _Responses(_Writer):
    def _parts(self, text):
        image = {"type": "input_image", "image_url": f"data:image/png;base64,{self.picture()}"}
        return [{"type": "input_text", "text": text}, image | {"detail": "auto"}]

    def question(self):
        text = self.text()
        return [{"role": "user", "content": self._parts(text) if self.has("media", 0.2) else text}]

    def turn(self, rounds):
        items = super().turn(rounds)
        if self.has("repeated items", 0.15) and items[-1].get("role") == "assistant":
            items.append(items[-1])
        return items

    def reply(self, call_ids=(), signature=None):
        said = []
        if not call_ids or self.random.random() < 0.3:
            part = {"type": "output_text", "text": self.text(), "annotations": []}
            said.append(("msg", {"type": "message", "role": "assistant", "content": [part]}))
        for id in call_ids:
            call = {"call_id": id, "name": "look", "arguments": self.arguments()}
            said.append(("fc", {"type": "function_call", **call}))
        name, thinks = next(self._numbers), self.has("reasoning", 0.6)
        items = [
            item
            | {"id": id_after(name, prefix, at) if thinks else f"{prefix}_{name}_{at}"}
            | {"status": "completed"}
            for at, (prefix, item) in enumerate(said)
        ]
        thought = {"type": "reasoning", "id": reasoning_id(name), "summary": []}
        return [thought | {"encrypted_content": self.word()}, *items] if thinks else items

    def results(self, call_ids):
        return [
            {
                "type": "function_call_output",
                "call_id": id,
                "output": self._parts(self.output()) if self.has("media", 0.1) else self.output(),
            }
            for id in call_ids
        ]


class _Chat(_Writer):
    def question(self):
        parts = [{"type": "text", "text": self.text(), **self.marker()}]
        if self.has("media", 0.2):
            url = f"data:image/png;base64,{self.picture()}"
            parts.append({"type": "image_url", "image_url": {"url": url}})
        plain = len(parts) == 1 and "cache_control" not in parts[0]
        return [{"role": "user", "content": parts[0]["text"] if plain else parts}]

    def reply(self, call_ids=(), signature=None):
        speaks = not call_ids or self.random.random() < 0.3
        message = {"role": "assistant", "content": self.text() if speaks else None}
        if self.has("reasoning", 0.6):
            message["reasoning_content"] = self.text()
        for id in call_ids:
            function = {"name": "look", "arguments": self.arguments()}
            call = {"id": id, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        return [message]

    def results(self, call_ids):
        return [{"role": "tool", "tool_call_id": id, "content": self.output()} for id in call_ids]


class _Anthropic(_Writer):
    _cites = False

    def _image(self):
        source = {"type": "base64", "media_type": "image/png", "data": self.picture()}
        return {"type": "image", "source": source}

    def opening(self):
        return []  # the request's `system` has that job

    def system(self):
        return [{"role": "system", "content": self.text()}]

    def question(self):
        content = [{"type": "text", "text": self.text(), **self.marker()}]
        if self.has("media", 0.2):
            content.insert(0, self._image())
        if self.has("citations", 0.15):
            source = {"type": "text", "media_type": "text/plain", "data": self.text()}
            document = {"type": "document", "source": source, "citations": {"enabled": True}}
            content, self._cites = [document, *content], True
        plain = len(content) == 1 and "cache_control" not in content[0]
        return [{"role": "user", "content": content[0]["text"] if plain else content}]

    def reply(self, call_ids=(), signature=None):
        content = []
        if self.has("reasoning", 0.6):
            thinking = {"thinking": self.text(), "signature": signature or "opaque"}
            content.append({"type": "thinking", **thinking})
        if self.has("blank text", 0.1):
            content.append({"type": "text", "text": self.random.choice(["", "\n\n"])})
        if not call_ids or self.random.random() < 0.3:
            content.append({"type": "text", "text": self.text()})
            if self._cites and not call_ids:
                where = {"document_index": 0, "start_char_index": 0, "end_char_index": 1}
                cited = {"type": "char_location", "cited_text": "w", "document_title": None}
                content[-1]["citations"], self._cites = [cited | where], False
        for id in call_ids:
            call = {"id": id, "name": "look", "input": {"query": self.text()}}
            content.append({"type": "tool_use", **call})
        return [{"role": "assistant", "content": content}]

    def results(self, call_ids):
        content = []
        for id in call_ids:
            inside = [{"type": "text", "text": self.output()}]
            inside[0] |= self.marker("cache markers in results")
            if self.has("media", 0.1):
                inside.append(self._image())
            content.append({"type": "tool_result", "tool_use_id": id, "content": inside})
        if content and self.random.random() < 0.15:
            content.append({"type": "text", "text": self.text(), **self.marker()})
        return [{"role": "user", "content": content}] if content else []


RECORDED = {
    "conversations.jsonl": "responses",
    "coding.jsonl": "responses",
    "recall.jsonl": "responses",
    "agents.jsonl.xz": "responses",
    "chat.jsonl": "chat",
    "anthropic/conversations.jsonl": "anthropic",
    "more/responses.jsonl.xz": "responses",
    "more/coding.jsonl.xz": "responses",
    "more/recall.jsonl.xz": "responses",
    "more/chat.jsonl.xz": "chat",
    "more/anthropic.jsonl.xz": "anthropic",
}
"""The files in the folder of recordings, and the API of each."""


def recorded(path):
    """The items of each conversation in the file, by its line number and name."""
    with (lzma.open if path.suffix == ".xz" else open)(path, "rt", encoding="utf-8") as lines:
        rows = enumerate(map(json.loads, lines), 1)
        return {f"{number}-{row['session_id']}": row["items"] for number, row in rows}
