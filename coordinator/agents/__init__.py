"""The session for the OpenAI Agents SDK. Only this package imports `agents`.

These are the private parts of the SDK that we rely on, and why:

- `run_loop.get_model` is wrapped, since no hook can resend a request. If the Runner stops calling
  it, `AgentSession.run` raises `TurnError`.
- `run_loop.start_streaming` is wrapped, to hear that a streamed run was cancelled.
- `resume_pending_session_write` is wrapped, to learn which `RunState` a bare run resumes.
- `_agent_instance` gives the agent behind a tool.
- `_session_compaction_model_exchange` tells what a bare run sent: see `exchange.py`. The Runner
  leaves it empty if the input holds a `configuration_update` or an item reference, so such sessions
  need `AgentSession.run`.
- `shortcuts.py` overrides two methods for speed, and `failures.py` reads a traceback.

Release 0.23.1 of the SDK resumes a call that an output guardrail held back by writing its output
alone, which we refuse with `SessionCleared`.
"""

from importlib.util import find_spec

from coordinator.errors import MissingExtra

if find_spec("agents") is None:
    raise MissingExtra("agents")

from coordinator.agents.recall import recall_tools
from coordinator.agents.session import AgentSession

__all__ = ["AgentSession", "recall_tools"]
