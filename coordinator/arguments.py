"""Checks on what callers pass, each with an error that names the cause."""

from collections.abc import Mapping

from coordinator.dialects.encoding import encode_object
from coordinator.errors import InvalidInput, InvalidItem
from coordinator.limits import Limits

MAX_ID_BYTES = 1_024


def check_count(name: str, value: int | None, *, required: bool = False) -> None:
    if (required or value is not None) and (type(value) is not int or not 0 <= value < 2**62):
        raise InvalidInput(f"{name} must be a whole number from zero up, not {value!r}")


def check_session_id(session_id: str) -> None:
    if not isinstance(session_id, str) or not session_id:
        raise InvalidInput("a session id must be a string that is not empty")
    check_id_text(session_id)


def check_id_text(text: str) -> None:
    """An id, or the start of one."""
    if not isinstance(text, str):
        raise InvalidInput(f"a session id is a string, not {type(text).__name__}")
    encoded = text.encode(errors="ignore")
    if len(encoded) > MAX_ID_BYTES:
        raise InvalidInput(f"a session id has at most {MAX_ID_BYTES:,} bytes")
    if b"\0" in encoded or encoded.decode() != text:
        raise InvalidInput("a session id cannot hold NUL or a lone surrogate")


def check_pin(name: str, text: str = "") -> None:
    for what, value in (("name", name), ("text", text)):
        if not isinstance(value, str):
            raise InvalidInput(f"a pin's {what} is a string, not {type(value).__name__}")
        if value.encode(errors="ignore").decode() != value:
            raise InvalidInput(f"a pin's {what} cannot hold a lone surrogate")
    if not name:
        raise InvalidInput("a pin's name cannot be empty")


def encode_metadata(metadata: Mapping[str, object], limits: Limits) -> bytes:
    """An empty object is stored as nothing."""
    try:
        item, encoded = encode_object(metadata, 0, limits)
    except InvalidItem as error:
        raise InvalidInput(f"metadata: {error.cause}") from None
    if len(encoded) > limits.metadata_bytes:
        raise InvalidInput(f"metadata is past Limits.metadata_bytes ({limits.metadata_bytes:,})")
    return encoded if item else b""
