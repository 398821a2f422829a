"""One model call of a framework: its messages as items, and the window as its messages again.

Messages are converted afresh for every call. They are mutable, and checking that one has not
changed would cost as much as converting it.
"""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import ClassVar, Generic, TypeVar
from zlib import crc32

from msgspec.structs import replace

from coordinator.blocking import BlockingCoordinator
from coordinator.dialects.anthropic.replies import RAN_OUT
from coordinator.dialects.protocol import ModelReply
from coordinator.engine import Engine
from coordinator.errors import InvalidInput
from coordinator.frameworks.items import as_text, estimate, has_provider_parts
from coordinator.host import Coordinator
from coordinator.items.bodies import BYTES_PER_TOKEN, Item, encode_json
from coordinator.items.entry import CHAT
from coordinator.items.pairing import SHORT_RULE_TOKENS
from coordinator.requests.request import Request, Target
from coordinator.sending.following import FollowedCall
from coordinator.usage import Usage

Message = TypeVar("Message")

STAMP = "coordinator_window"
"""The key, in a reply's metadata, of the checksum of how its request differed from the history.
A provider may bind a reply to all that came before it, and then refuse it in any other window."""


def check_host(host: object) -> None:
    if not isinstance(host, Coordinator | BlockingCoordinator):
        raise InvalidInput(
            f"expected a Coordinator or a BlockingCoordinator, not {type(host).__name__}"
        )


class Converter(ABC, Generic[Message]):
    """How to read and make one framework's messages."""

    asides_open_the_window: ClassVar[bool]
    """Where those go whose places were folded. Otherwise they follow the summary."""

    @abstractmethod
    def item(self, message: Message) -> Item | None:
        """None for an aside, such as a system prompt, which is neither stored nor summarised."""

    @abstractmethod
    def instruction(self, aside: Message) -> str | None:
        """Its text, if it is a plain system message."""

    @abstractmethod
    def subject(self, aside: Message) -> Hashable | None:
        """Of the asides on one subject, the latest outlasts compaction. None if it need not."""

    @abstractmethod
    def wording(self, aside: Message) -> object:
        """What it adds to a request."""

    @abstractmethod
    def new(self, item: Item) -> Message:
        """A message of a summary or a notice."""

    @abstractmethod
    def changed(self, message: Message, item: Item) -> Message:
        """A copy that says what `item` does, without reasoning or ids that need the original."""

    @abstractmethod
    def is_portable(self, message: Message) -> bool:
        """Whether it sends nothing but what its item says."""

    @abstractmethod
    def stamp(self, message: Message) -> int | None:
        """None unless the message is bound to its window. Zero if it has no stamp."""

    @abstractmethod
    def unbound(self, message: Message) -> Message:
        """A copy that is valid in any window."""

    def opening(self, history: Iterable[Message]) -> str:
        """How a history begins, which tells agents that run inside another apart."""
        return as_text(next(filter(None, map(self.item, history)), None))


def _as_retrieved_context(text: str | None) -> Item | None:
    """A long system message amid the history is an item, so that it can fold once it is stale."""
    is_long = text is not None and len(text) > SHORT_RULE_TOKENS * BYTES_PER_TOKEN
    return {"role": "system", "content": text} if is_long else None


class FrameworkHistory(Generic[Message]):
    """The messages of one model call."""

    call: FollowedCall

    def __init__(
        self,
        converter: Converter[Message],
        session_id: str,
        history: Iterable[Message],
        target: Target,
    ) -> None:
        self.model = target.model
        self._checksum = 0
        """Of the latest window. Zero if that was the whole history."""
        self._converter, self._session_id = converter, session_id
        self._messages: list[Message] = []
        self._items: list[Item] = []
        self._asides: dict[int, list[Message]] = {}
        """By the position of the item that follows them."""
        for message in history:
            item = converter.item(message)
            if item is None and self._items:
                item = _as_retrieved_context(converter.instruction(message))
            if item is None:
                self._asides.setdefault(len(self._items), []).append(message)
            else:
                self._messages.append(message)
                self._items.append(item)
        asides = estimate(map(converter.wording, self._lasting(self._asides)))
        self._target = replace(target, apis=CHAT, fixed=target.fixed + asides)

    async def open(self, engine: Engine) -> None:
        self.call = await FollowedCall.following(
            engine, self._session_id, self._items, self._target
        )
        self.call.as_sent = self._as_sent

    def read(self, reply: Message, usage: Usage, stop_reason: object) -> ModelReply:
        item = self._converter.item(reply)
        hosted = item is not None and has_provider_parts(item)
        ran_out = stop_reason == RAN_OUT
        return ModelReply(tokens=usage.input_tokens, ran_out=ran_out, hosted=hosted, usage=usage)

    def _as_sent(self, request: Request) -> object:
        converter = self._converter
        return [(converter.item(m), converter.is_portable(m)) for m in self.window(request)]

    def window(self, request: Request | None = None) -> list[Message]:
        """The messages of the call's request in hand, unless another is given."""
        converter, end, places = (
            self._converter,
            len(self._items),
            self.call.places(request or self.call.request),
        )
        asides = self._placed_asides({0, end, *[place.position or 0 for place in places]})
        window = asides.pop(0, []).copy()
        checksum = expected = stale = 0
        for place in places:
            position, item = place
            if item is not None or position != expected:
                checksum = crc32(encode_json(place), checksum)
            if position is None:
                assert item is not None
                window.append(converter.new(item))
                continue
            expected, message = position + 1, self._messages[position]
            if position in asides:
                window += asides[position]
            window.append(message if item is None else converter.changed(message, item))
            if converter.stamp(message) not in (None, checksum):
                stale = len(window)
        self._checksum = checksum if expected == end else crc32(encode_json((end, None)), checksum)
        # The oldest thinking may be dropped, but no gap may be left in it.
        window[:stale] = [
            message if converter.stamp(message) is None else converter.unbound(message)
            for message in window[:stale]
        ]
        return window + asides.get(end, [])

    def _placed_asides(self, shown: set[int]) -> dict[int, list[Message]]:
        """By the position of the item that they precede in the window.

        Those whose places were folded move together with all that came before them, even ahead of
        an item that is still shown. Otherwise an old instruction would follow the new, and win.
        """
        asides = dict(self._asides)
        last_folded = max((at for at in asides if at not in shown), default=0)
        moving = [at for at in asides if 0 < at <= last_folded]
        moved = self._lasting(moving)
        for at in moving:
            asides[at] = [aside for aside in asides[at] if self._converter.subject(aside) is None]
        if self._converter.asides_open_the_window:
            asides[0] = [*asides.get(0, ()), *moved]
        elif moved:
            fold_ends = min(at for at in shown if at > last_folded)
            asides[fold_ends] = [*moved, *asides.get(fold_ends, ())]
        return asides

    def stamp_for(self, reply: Message) -> int:
        """Zero if it needs none."""
        return 0 if self._converter.stamp(reply) is None else self._checksum

    def _lasting(self, positions: Iterable[int]) -> Sequence[Message]:
        latest: dict[Hashable, Message] = {}
        for position in positions:
            for aside in self._asides[position]:
                if (subject := self._converter.subject(aside)) is not None:
                    latest.pop(subject, None)
                    latest[subject] = aside
        return list(latest.values())
