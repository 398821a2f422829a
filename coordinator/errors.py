"""Every error that the library raises on purpose. No message of ours quotes conversation text."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the SQLite process imports this module, and starts faster without attrs
    from coordinator.usage import Usage


class CoordinatorError(Exception):
    """The base of all our errors."""


class InvalidInput(CoordinatorError, ValueError):
    """An argument was refused. Nothing of the call was stored."""


class InvalidItem(InvalidInput):
    """An item cannot be stored as JSON, or is past a limit."""

    def __init__(self, index: int, cause: str) -> None:
        super().__init__(index, cause)
        self.index = index
        self.cause = cause

    def __str__(self) -> str:
        return f"item {self.index}: {self.cause}"


class KeyReused(InvalidInput):
    """The key of an append or a turn was repeated with other items."""


class HostClosed(CoordinatorError, RuntimeError):
    """The host is not open."""


class WrongLoop(CoordinatorError, RuntimeError):
    """The call came from another thread or event loop than the host's."""


class TurnError(CoordinatorError, RuntimeError):
    """A turn was used in a way that cannot work, or its response failed."""


class SessionBusy(TurnError):
    """Other turns kept the session for all of `Limits.turn_wait_seconds`. Nothing was stored."""


class TurnTakenOver(TurnError):
    """The turn's lease ran out and another turn began. Its earlier writes stand."""


class TurnIncomplete(TurnError):
    """The key is that of a turn that was cut short, or whose items have since been deleted."""


class AlreadyAnswered(TurnError):
    """The key is that of a turn that has finished."""

    def __init__(self, reply: list[Any] | None = None) -> None:
        super().__init__()
        self.reply = reply
        """The stored items of the model's last reply. None if the turn did not end with one, or if
        its originals were dropped."""

    def __str__(self) -> str:
        return "the turn with this key has already been answered"


class ErrorInReply(TurnError):
    """The service answered 200, and reported an error in the body or the stream.

    Like the clients' own errors, its text is the service's, which may quote the conversation.
    """

    def __init__(self, body: object, has_output: bool = False) -> None:
        super().__init__(body)
        self.body: dict[str, Any] = body if isinstance(body, dict) else {"message": body}
        self.code: str | int | None = self.body.get("code") or self.body.get("type")
        # Gateways give a status as a number or as digits, where others put their own codes.
        stated = (str(self.body.get(name)) for name in ("status_code", "status", "code"))
        self.status_code = next(
            (int(s) for s in stated if s.isdecimal() and 400 <= int(s) < 600), None
        )
        self.has_output = has_output
        """So a hosted tool may have run."""

    def __str__(self) -> str:
        return str(self.body.get("message") or "the service reported an error")


class SessionCleared(CoordinatorError):
    """The session was cleared or deleted after the run read it, so the run can neither store nor
    send any more."""


class HistoryChanged(CoordinatorError):
    """An item that the run holds was deleted: a turn's question, one that its reply was made from,
    or one that the run's next request would have sent again. The run's earlier writes stand."""


class OriginalsDropped(CoordinatorError):
    """The call needs originals that `drop_originals` has deleted."""


class SessionCrashed(CoordinatorError):
    """The session's actor met an unexpected error. The next call reloads from the store."""


class MissingExtra(CoordinatorError, ImportError):
    """An optional dependency is not installed."""

    def __init__(self, extra: str) -> None:
        super().__init__(extra)
        self.extra = extra

    def __str__(self) -> str:
        return (
            f"this needs the {self.extra!r} extra: "
            f"run `pip install '.[{self.extra}]'` in a checkout of compaction-coordinator"
        )


class StoreError(CoordinatorError):
    """The store refused the request. A write that gets this did not happen, unless the error is
    a `StoreUnavailable`."""


class StoreUnavailable(StoreError):
    """The store did not answer in time. A write that gets this happened once or not at all."""


class SessionDamaged(StoreError):
    """Part of a stored session is missing or corrupt. It can still be cleared or deleted."""

    def __init__(self, session_id: str) -> None:
        super().__init__(session_id)
        self.session_id = session_id

    def __str__(self) -> str:
        return (
            f"the stored session {self.session_id!r} is damaged; "
            "restore it from a backup, or clear or delete it"
        )


class IncompatibleStore(StoreError):
    """The database is not ours, or has a newer format. It was left untouched."""


class CompactionError(CoordinatorError):
    """A compaction failed. Compactors raise this to say how the failure should be treated."""

    def __init__(
        self,
        message: str,
        *,
        permanent: bool = False,
        retry_after: float | None = None,
        usage: "Usage | None" = None,
    ) -> None:
        super().__init__(message)
        self.permanent = permanent
        """The same input would fail again."""
        self.retry_after = retry_after
        """All compactions for the same account should pause for this many seconds."""
        self.usage = usage
        """What the failed call was billed."""


class ContextOverflow(CompactionError):
    """The input was too large for the compactor, which will be sent smaller pieces."""


class RetainedOverflow(CompactionError):
    """What earlier summaries retained leaves the compactor no room for more."""


class ServerBusy(CompactionError):
    """Other requests fill a context that the server shares among them."""


class ResponseNotFound(CompactionError):
    """The service no longer holds the response that was to be compacted."""


class UnreadableSummary(CompactionError):
    """The service cannot decrypt an item of the window. `Session.rebuild` repairs that."""

    REMEDY = (
        "the window holds encrypted content from another account or provider; "
        "call session.rebuild() to fold the originals afresh"
    )
