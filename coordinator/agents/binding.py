"""Which session's run is a tool being called in?"""

import weakref
from typing import TYPE_CHECKING, Any

from agents import RunContextWrapper

if TYPE_CHECKING:
    from coordinator.agents.session import AgentSession

_OWNER = "_coordinator_session"

_by_usage: dict[int, "AgentSession | None"] = {}
"""Under the bare Runner, a run's usage is all that its tools' contexts share with the run's own.
None if runs of two sessions have used one context, since a tool must not guess between them."""


def bind_tool_call(session: "AgentSession", context: RunContextWrapper[Any]) -> None:
    vars(context)[_OWNER] = session


def bind_bare_run(session: "AgentSession", context: RunContextWrapper[Any]) -> None:
    key = id(context.usage)
    if key not in _by_usage:
        _by_usage[key] = session
        weakref.finalize(context.usage, _by_usage.pop, key).atexit = False
    elif (known := _by_usage[key]) is not None and not _same(known, session):
        _by_usage[key] = None


def _same(one: "AgentSession", other: "AgentSession") -> bool:
    return one.session_id == other.session_id and one._host is other._host


def session_of(context: RunContextWrapper[Any]) -> "AgentSession | None":
    return vars(context).get(_OWNER) or _by_usage.get(id(context.usage))
