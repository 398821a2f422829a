"""What an item is made of, on any API.

A part remembers where in its item's JSON it was read from. So code that works on parts can change
an item in place, and every field that it does not understand stays as it was.
"""

from collections.abc import Iterable, Sequence
from enum import Enum, auto
from typing import Any, Literal, TypeVar

import msgspec

from coordinator.items.bodies import Item, encode_json
from coordinator.items.entry import ANY_API, Kind

Slot = tuple[Any, str | int]
"""An object or a list, and a key in it."""


class Part(msgspec.Struct, kw_only=True, eq=False, gc=False):
    block: Item | None = None
    """The JSON object that is this part and nothing else, if there is one."""
    slot: Slot | None = None
    """Where its value is: a text, binary data, or the id of a call."""
    parts: Sequence["Part"] = ()
    """Those inside it."""

    def put(self, value: object) -> None:
        assert self.slot is not None
        holder, key = self.slot
        holder[key] = value


class Text(Part):
    text: str
    is_json: bool = False
    """The service parses it, as it does a call's arguments."""


class Binary(Part):
    """The bytes of some media, or encrypted content."""

    data: str
    encrypted: bool = False
    optional: bool = False
    """Its item is valid with null in its place."""


class Media(Part):
    kind: Literal["image", "file", "audio"]
    media_type: str | None = None
    name: str | None = None

    is_text: bool = False
    """A document whose text stands in the item itself."""

    @property
    def url(self) -> str | None:
        """A link or a data URL. None if only its provider has it."""
        if self.is_text:
            return None
        for part in self.parts:
            if isinstance(part, Binary):
                is_url = part.data.startswith("data:")
                return part.data if is_url else f"data:{self.media_type};base64,{part.data}"
        links = (p.text for p in self.parts if isinstance(p, Text) and len(p.text.split()) == 1)
        return next((link for link in links if link.startswith(("https://", "http://"))), None)


class Linked(Part):
    """A call or its result."""

    link: str
    """`<type of call>:<call id>`, which the two share."""

    @property
    def id(self) -> str:
        return self.link.partition(":")[2]


class ToolCall(Linked):
    name: str
    arguments: Any
    """Text or JSON, as the API has them."""
    hosted: bool = False
    """The service runs it."""

    @property
    def arguments_text(self) -> str:
        arguments = self.arguments
        return arguments if isinstance(arguments, str) else encode_json(arguments).decode()


class ToolResult(Linked):
    failed: bool = False
    hosted: bool = False


class Binding(Enum):
    THINKING = auto()
    SUMMARY = auto()
    CITATION = auto()
    CACHE_MARKER = auto()
    FIELD = auto()
    """Any other field of a message or a block."""


class Bound(Part):
    """It means something only to the provider that made it."""

    kind: Binding


class Other(Part):
    """JSON of a type that we do not take apart, such as the work of a hosted tool."""

    type: str
    value: Item | None = None
    """The whole object, with its numbers and its names, which the parts inside it lack."""


class Content(msgspec.Struct, eq=False, gc=False):
    """An item, read."""

    item: Item
    kind: Kind
    """Going by its role or type alone. Its calls and results may make it another."""
    parts: list[Part]
    apis: int = ANY_API
    label: str = ""
    """Its role, or failing that its type."""
    traits: int = 0
    caller: str | None = None

    @property
    def says_something(self) -> bool:
        return any(p.text.strip() if type(p) is Text else type(p) is not Bound for p in self.parts)

    def remove(self, parts: Iterable[Part]) -> None:
        blocks = set()
        for part in parts:
            if part.block is not None:
                blocks.add(id(part.block))
            elif part.slot is not None and isinstance(part.slot[0], dict):
                part.slot[0].pop(part.slot[1], None)
        if id(self.item) in blocks:
            self.item.clear()
        elif blocks:
            _remove_blocks(self.item, blocks)


def _remove_blocks(value: Any, blocks: set[int]) -> None:
    if isinstance(value, list):
        value[:] = [member for member in value if id(member) not in blocks]
    for member in value.values() if isinstance(value, dict) else value:
        if isinstance(member, dict | list):
            _remove_blocks(member, blocks)


P = TypeVar("P", bound=Part)


def every(kind: type[P], parts: Iterable[Part]) -> list[P]:
    """The parts of a kind, in order, however deep they lie."""
    found: list[P] = []
    for part in parts:
        if isinstance(part, kind):
            found.append(part)
        if part.parts:
            found += every(kind, part.parts)
    return found


def bound(kind: Binding, parts: Iterable[Part]) -> list[Bound]:
    return [part for part in every(Bound, parts) if part.kind is kind]


def texts_in(parts: Iterable[Part]) -> list[str]:
    """Every string that says something: no ids, media or encrypted content."""
    return [part.text for part in every(Text, parts) if part.text]


def words_of(parts: Iterable[Part]) -> str:
    """The text that stands at the top, without that inside calls, results or thinking."""
    return "\n".join(part.text for part in parts if isinstance(part, Text))
