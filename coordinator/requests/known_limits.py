"""What a host remembers of models' limits, apart from what each session stores.

A limit belongs to one model of one account: an address with its key, organisation and project, and
any header or query parameter with `auth`, `key`, `token` or `tenant` in its name. One that comes
from a refusal is kept only once a smaller request with the same input was answered. It is shared
with other sessions only if the service stated it and we can see the client's key. A larger request
that is answered raises it.

A framework's profile is a table by model name, which says nothing of another server. So it counts
only if the user set it, or the client is on OpenAI's own address, or is neither OpenAI's nor
Anthropic's.
"""

from collections.abc import Hashable
from typing import TypeVar

from coordinator.clients.accounts import names_an_account
from coordinator.clients.servers import ModelContext
from coordinator.core.records import Ceiling
from coordinator.policy import Policy
from coordinator.requests.sizing import Trial

T = TypeVar("T")

MOST_MODELS = MOST_SESSIONS = 1_024

_ANY_INPUT = object()


class KnownLimits:
    def __init__(self, relearn_seconds: float) -> None:
        self._relearn_seconds = relearn_seconds
        self._stated: dict[str, Ceiling] = {}
        self._lookups: dict[str, tuple[ModelContext | None, float]] = {}
        """What each found, and when."""
        self._waiting: dict[str, tuple[Hashable, Trial]] = {}

    def ceiling(
        self, model: str, policy: Policy, now: float, profile_tokens: int | None = None
    ) -> Ceiling | None:
        """For a session that has none of its own. What a refusal stated comes first, and then the
        user's word, a framework's profile of the model, and a look-up."""
        if (stated := self._stated.get(model)) and stated.until > now:
            return stated
        found = self.looked_up(model)
        tokens = profile_tokens or (found and found.tokens)
        if policy.context_tokens or not tokens:
            return None
        return Ceiling(tokens, now + self._relearn_seconds)

    def looked_up(self, model: str) -> ModelContext | None:
        """An old answer serves until the next has come."""
        return self._lookups.get(model, (None, 0))[0]

    def needs_lookup(self, model: str, now: float) -> bool:
        return model not in self._lookups or self._lookups[model][1] + self._relearn_seconds <= now

    def note_lookup(self, model: str, found: ModelContext | None, now: float) -> None:
        _put(self._lookups, model, (found, now), MOST_MODELS)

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
