"""Read a resumed run's own items from its `RunState`. `tests/agents/test_contract.py` pins this."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import cache
from typing import Any

from agents import ItemHelpers, RunState

from coordinator.agents import private
from coordinator.sending.resuming import SavedRun

_settling: ContextVar[RunState[Any] | None] = ContextVar("settling", default=None)


def saved_run(state: RunState[Any]) -> SavedRun:
    made = (item for item in state._session_items if item.type != "tool_approval_item")
    return SavedRun(
        input=ItemHelpers.input_to_new_input_list(state._original_input),
        made=[item.to_input_item() for item in made],
        unsettled=unsettled_items(state),
        handed_off=state._current_agent is not state._starting_agent,
    )


def unsettled_items(state: RunState[Any]) -> list[Any]:
    return list(state._pending_session_write["items"]) if state._pending_session_write else []


def settling_run() -> RunState[Any] | None:
    """The state of the run, if the Runner is calling its session in order to settle a write.

    It then reads the session's last items with the same arguments as a run that begins under a
    read limit, so nothing in the call itself tells the two apart.
    """
    return _settling.get()


@cache
def watch_settling() -> None:
    private.wrap("session_persistence", "resume_pending_session_write", _noting_the_state)


async def _noting_the_state(
    settle: Callable[..., Any], state: RunState[Any], *args: Any, **options: Any
) -> Any:
    token = _settling.set(state)
    try:
        return await settle(state, *args, **options)
    finally:
        _settling.reset(token)
