"""One `Dialect` for each API. Nothing outside a dialect knows the fields of its items.

    protocol    what a dialect must say, and the list of them
    parts       what items are made of
    reading     from an item to its parts
    envelopes   from its parts to its entry
    rules       the rules of validity that several APIs share

Nothing here does I/O.
"""

from coordinator.dialects import anthropic, chat, responses
from coordinator.dialects.protocol import register

register(responses.DIALECT, chat.DIALECT, anthropic.DIALECT)
