"""The records of format 1, as its release wrote them. They never change.

A serial is what format 2 calls an id, a life an incarnation, and a shape a revision.
"""

import re
from typing import Annotated

import msgspec

Count = Annotated[int, msgspec.Meta(ge=0, lt=2**59)]
Spans = tuple[int, ...]


class Value(msgspec.Struct, frozen=True, array_like=True, gc=False):
    pass


class Usage(msgspec.Struct, frozen=True, gc=False):
    input_tokens: int = 0
    output_tokens: int = 0
    calls: int = 1


class CheckpointRef(Value, frozen=True):
    number: Count = 0
    """Its place in the session's chain, from 1. Zero means none."""
    serial: int = 0
    covers: Count = 0


class Checkpoint(Value, frozen=True):
    ref: CheckpointRef
    parent: CheckpointRef
    made_at: float
    tokens_before: int
    tokens_after: int
    usage: Usage
    items: list[tuple[int, bytes]]
    """The whole of its window, with serials."""


class Style(Value, frozen=True):
    omit_reasoning_ids: bool = False
    unstored: bool = False


class Run(Value, frozen=True):
    life: int
    shape: int
    read: int
    whole: bool
    own: Spans = ()


class Pause(Value, frozen=True):
    links: tuple[str, ...]
    run: Run
    had: Spans


class ResponseRef(Value, frozen=True):
    id: str
    holds: Spans
    exact: bool


class Failure(Value, frozen=True):
    count: int
    at: float
    backoff: float
    refused_tokens: int
    error: str


class Head(msgspec.Struct, frozen=True, gc=False):
    """Without `writers` and `attempt`, which speak of workers that can no longer write."""

    life: int
    cleared: bool = False
    shape: Count = 0
    length: Count = 0
    next_serial: Count = 1
    last_made: Annotated[int, msgspec.Meta(gt=-(2**59), le=0)] = 0
    floor: Count = 0
    """The originals before this position were dropped."""
    first_checkpoint: Count = 0
    """The checkpoints before this number were dropped with them."""
    checkpoint: CheckpointRef = CheckpointRef()
    keys: bytes = b""

    loose: Spans = ()
    pending: Spans = ()
    withheld: Spans = ()
    frontier: int = 0
    coverage: str | None = None
    """Of the latest run result: full, limit_only, transformed or unknown."""
    undecided: bool = False
    style: Style = Style()
    responses: tuple[ResponseRef, ...] = ()
    pauses: tuple[Pause, ...] = ()
    bias: int = 0
    """What the last response's usage counted, less `estimate_tokens` of the same items."""
    overhead: int = 0

    asked: bool = False
    failure: Failure | None = None
    last_skip: str | None = None
    stalls: int = 0
    usage: Usage = Usage(calls=0)


decode_head = msgspec.msgpack.Decoder(Head).decode
decode_checkpoint = msgspec.msgpack.Decoder(Checkpoint).decode

_INLINE_MEDIA = re.compile(rb'"data:[\w.+/-]{1,100};base64,([^"]*)')
_MEDIA_BYTES = 4_000


def estimate_tokens(body: bytes) -> int:
    size = len(body)
    if size > _MEDIA_BYTES:
        for media in _INLINE_MEDIA.finditer(body):
            size -= max(0, media.end(1) - media.start(1) - _MEDIA_BYTES)
    return size // 4 + 1
