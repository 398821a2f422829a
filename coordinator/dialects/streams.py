"""Put a streamed reply together from its events. Each API has its own assembler."""

from abc import ABC, abstractmethod

from coordinator.items.bodies import Item


class Assembler(ABC):
    """Reads the events of one stream, in order."""

    has_output: bool = False
    """An event carried text, thinking, a call or a hosted tool. Opening events, pings and empty
    deltas do not count."""

    finished: bool = False
    """The service ended the reply properly. Usage may still follow."""

    @abstractmethod
    def add(self, event: Item) -> str:
        """Take an event as plain JSON, leave it unchanged, and return the reply text that it adds.

        Raises `ErrorInReply` if the event reports an error.
        """

    @abstractmethod
    def reply(self) -> Item:
        """The reply so far, in the shape that the API gives when it does not stream.

        Until the stream is finished, it holds only what is safe to store and send again. It may
        share values with the events, so copy it before changing it.
        """
