"""What a client's error says, whichever client raised it, and whether we can use that client."""

from collections.abc import Iterable

from coordinator.clients.overflow import causes, error_body
from coordinator.dialects.protocol import is_client_of
from coordinator.errors import InvalidInput
from coordinator.items.bodies import Item


def is_a(value: object, name: str) -> bool:
    """By name, since `openai` and `anthropic` share theirs and either is slow to import."""
    return any(kind.__name__ == name for kind in type(value).__mro__)


def is_unreadable(error: BaseException | None) -> bool:
    return any(
        error_body(link).get("code") == "invalid_encrypted_content" for link in causes(error)
    )


def check_client(client: object, options: Item, ours: Iterable[str]) -> None:
    if is_a(client, "SyncAPIClient"):
        wanted = "AsyncAnthropic" if is_client_of("anthropic", client) else "AsyncOpenAI"
        raise InvalidInput(f"pass an {wanted} client; the blocking one would stall every session")
    for name in ours:
        if options.get(name):
            raise InvalidInput(f"the option {name!r} cannot be used here")
