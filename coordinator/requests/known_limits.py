"""What a host remembers of models' limits, apart from what each session stores."""

from collections.abc import Hashable
from typing import TypeVar

from coordinator.clients.accounts import names_an_account
from coordinator.core.records import Ceiling
from coordinator.requests.sizing import Trial

T = TypeVar("T")

MOST_MODELS = MOST_SESSIONS = 1_024

_ANY_INPUT = object()


class KnownLimits:
    def __init__(self) -> None:
        self._stated: dict[str, Ceiling] = {}
        self._waiting: dict[str, tuple[Hashable, Trial]] = {}

    def stated_by(self, model: str) -> Ceiling | None:
        return self._stated.get(model)

    def share(self, model: str, ceiling: Ceiling) -> None:
        """For the sessions that have yet to meet it, if we know whose model it is."""
        if names_an_account(model):
            _put(self._stated, model, ceiling, MOST_MODELS)

    # We cannot send a caller's own request again. So its trial waits for the caller to try the same
    # input, or for any input once two refusals in a row have pointed to the history.

    def postpone(self, session_id: str, input: Hashable, trial: Trial) -> None:
        _, earlier = self._waiting.get(session_id, (None, None))
        twice = earlier is not None and earlier.folds and trial.folds
        _put(self._waiting, session_id, (_ANY_INPUT if twice else input, trial), MOST_SESSIONS)

    def postponed(self, session_id: str, input: Hashable) -> Trial | None:
        awaited, trial = self._waiting.get(session_id, (None, None))
        return trial if awaited in (input, _ANY_INPUT) else None

    def forget_postponed(self, session_id: str) -> None:
        self._waiting.pop(session_id, None)


def _put(latest: dict[str, T], key: str, value: T, most: int) -> None:
    latest.pop(key, None)
    latest[key] = value
    if len(latest) > most:
        del latest[next(iter(latest))]
