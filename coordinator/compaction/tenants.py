"""Each session's policy and compactor: the host's own, or what a function of its id gives."""

from collections.abc import Awaitable, Callable, Hashable
from typing import Any, TypeVar

import attrs

from coordinator.clients.accounts import names_an_account
from coordinator.compactors.protocol import Compactor, ResponseCompactor
from coordinator.core.messages import Setup
from coordinator.dialects.protocol import DIALECTS
from coordinator.errors import CompactionError, InvalidInput
from coordinator.policy import Policy, check_mode
from coordinator.runtime.hooks import Hooks

T = TypeVar("T")

BySession = Callable[[str], T | Awaitable[T]]

_UNKNOWN_POLICY = Policy(should_compact=lambda context: True)
"""Stands in when the function fails, so that a job asks it again and records the failure."""


@attrs.frozen
class Tenant:
    compactor: Compactor | None
    setup: Setup

    @property
    def account(self) -> Hashable:
        """Compactors with the same one share a rate limit."""
        return getattr(self.compactor, "account", None) or id(self.compactor)

    @property
    def apis(self) -> int:
        apis = getattr(self.compactor, "apis", None)
        return sum(dialect.bit for dialect in DIALECTS if apis is None or dialect.name in apis)

    def is_readable_by(self, apis: int, model: str) -> bool:
        """A compactor that takes response ids encrypts its summaries for its own account."""
        is_other_account = names_an_account(model) and str(self.account) not in model
        encrypts = self.setup.by_response
        return bool(self.compactor and self.apis & apis) and not (encrypts and is_other_account)


class Tenants:
    def __init__(
        self,
        compactor: Compactor | BySession[Compactor | None] | None,
        policy: Policy | BySession[Policy],
    ) -> None:
        self._compactor: Any = compactor
        self._policy: Any = policy
        self.many = callable(compactor) and not hasattr(compactor, "compact")
        """Sessions may have different compactors."""
        known = _checked(Policy() if callable(policy) else policy, None if self.many else compactor)
        # Only a job looks a compactor up, and until then any order may be worth considering.
        self.default = Setup(known.setup.policy, "input") if self.many else known.setup

    async def setup(self, session_id: str, hooks: Hooks) -> Setup:
        """For a run, which a failing function must not fail."""
        if not callable(self._policy):
            return self.default
        try:
            policy = await self.policy(session_id, hooks)
        except CompactionError:
            policy = _UNKNOWN_POLICY
        return Setup(policy, self.default.mode, self.default.by_response)

    async def policy(self, session_id: str, hooks: Hooks) -> Policy:
        policy = self._policy
        if callable(policy):
            policy = await hooks.call("the policy function", policy, session_id, quick=True)
        if not isinstance(policy, Policy):
            raise CompactionError(f"the policy function returned {type(policy).__name__}")
        return policy

    async def tenant(self, session_id: str, hooks: Hooks) -> Tenant:
        policy, compactor = await self.policy(session_id, hooks), self._compactor
        if self.many:
            compactor = await hooks.call("the compactor function", compactor, session_id)
        try:
            return _checked(policy, compactor)
        except InvalidInput as error:
            raise CompactionError(str(error)) from None


def _checked(policy: Any, compactor: Any) -> Tenant:
    if not isinstance(policy, Policy):
        raise InvalidInput(f"expected a Policy, not {type(policy).__name__}")
    if compactor is None:
        return Tenant(None, Setup(policy, None))
    if not hasattr(compactor, "compact"):
        raise InvalidInput(f"{type(compactor).__name__} is no compactor: it has no compact method")
    mode = check_mode(getattr(compactor, "mode", "auto"))
    by_response = hasattr(compactor, ResponseCompactor.compact_response.__name__)
    return Tenant(compactor, Setup(policy, mode, by_response))
