"""Signatures that bind Anthropic's thinking to all that came before it.

A thinking block's signature holds a digest of its prefix and names the block before it. A
compaction block's holds the digest of what it replaced, so that later thinking can stay valid.
"""

import zlib

import attrs
import msgspec

from .items import blocks_of, text_of, texts_of
from .wire import Json, Rejection

THINKING_BLOCKS = ("thinking", "redacted_thinking")

_MARK = "sim-signed"


@attrs.define
class Prefix:
    """A conversation up to some block."""

    setup: int
    """A digest of `system` and `tools`."""
    history: int = 0
    role: str = ""
    last_thought: str = ""
    after_summary: bool = False

    @classmethod
    def start(cls, body: Json) -> "Prefix":
        tools = [{**tool, "cache_control": None} for tool in body.get("tools") or ()]
        return cls(_digest(text_of({"role": "system", "content": body.get("system")}), tools))

    def add(self, role: str, block: Json) -> None:
        if block["type"] == "compaction":
            self._add_summary(block)
            return
        if self.after_summary and role == self.role:
            self.history = _digest(self.history, "merges into the last summarised message")
        self.role, self.after_summary = role, False
        if block["type"] in THINKING_BLOCKS:
            self.last_thought = (_claims(block) or [""])[0]
        else:
            # Clients may respell a block, and move its cache marker.
            said = block.get("input", texts_of({"role": role, "content": [block]}))
            self.history = _digest(self.history, role, block["type"], block.get("id"), said)

    def _add_summary(self, block: Json) -> None:
        match _claims(block):
            case [setup, history, role]:
                same = int(setup) == self.setup
                self.history = int(history) if same else _digest(history)
                self.role, self.after_summary = role, True
            case _ if block.get("content"):
                self.history, self.last_thought = _digest(block["content"]), ""

    def admits(self, thinking: Json) -> bool:
        """The oldest thinking may be dropped, but no gap may be left."""
        match _claims(thinking):
            case [_, digest, before]:
                in_order = self.last_thought in ("", before)
                return in_order and int(digest) == _digest(self.setup, self.history)
        return True

    def thinking(self, text: str, name: str, account: str) -> Json:
        claims = [name, str(_digest(self.setup, self.history)), self.last_thought]
        return {"type": "thinking", "thinking": text, "signature": _sign(claims, text, account)}

    def compaction(self, text: str, account: str) -> Json:
        claims = [str(self.setup), str(self.history), self.role]
        return {"type": "compaction", "content": text, "signature": _sign(claims, text, account)}


def read_prefix(body: Json, messages: list[Json]) -> tuple[Prefix, list[str]]:
    """The whole conversation, and the paths of the thinking blocks that do not belong in it."""
    prefix = Prefix.start(body)
    strangers = []
    for index, message in enumerate(messages):
        for position, block in enumerate(blocks_of(message)):
            if block["type"] in THINKING_BLOCKS and not prefix.admits(block):
                strangers.append(f"messages.{index}.content.{position}")
            else:
                prefix.add(message["role"], block)
    return prefix, strangers


def check_signatures(messages: list[Json], account: str) -> None:
    for index, message in enumerate(messages):
        for block in blocks_of(message):
            text = block.get("thinking", block.get("content"))
            if (claims := _claims(block)) and block["signature"] != _sign(claims, text, account):
                said = f"messages.{index}: Invalid `signature` in `{block['type']}` block."
                raise Rejection(400, "invalid_signature", said)


def _claims(block: Json) -> list[str] | None:
    """None for a real model's signature, so that tests can replay recorded histories."""
    mark, *fields = str(block.get("signature")).split(".")
    return fields[:-1] if mark == _MARK else None


def _sign(claims: list[str], text: object, account: str) -> str:
    return ".".join([_MARK, *claims, str(_digest(claims, text, account))])


def _digest(*values: object) -> int:
    return zlib.crc32(msgspec.json.encode(values, order="sorted"))
