"""What we read of the Agents SDK's private state. `tests/test_agents_contract.py` pins it.

Nothing public tells a bare session what the model was finally sent, but the Runner leaves digests
of its latest exchange on the run context. If that changes, we cannot tell, and nothing is folded.
"""

import functools
import inspect
import logging
from collections.abc import Callable
from typing import Any

import attrs
from agents import ItemHelpers, RunContextWrapper, RunState

from coordinator.grammars.payloads import Item

digest_input_item: Callable[[Any], str | None] | None
try:
    from agents.run_internal.items import digest_input_item
except ImportError:
    digest_input_item = None

logger = logging.getLogger("coordinator")


@attrs.frozen
class ModelExchange:
    digests: tuple[str, ...] = ()
    """Of the input, then the output. Empty if the Runner could not inspect the request."""
    omits_reasoning_ids: bool = False


def latest_exchange(wrapper: RunContextWrapper[Any]) -> ModelExchange | None:
    match getattr(wrapper, "_session_compaction_model_exchange", None):
        case (tuple(digests), policy) if digest_input_item is not None:
            return ModelExchange(digests, policy == "omit")
    return None


def digest(item: Item) -> str | None:
    return digest_input_item(item) if digest_input_item is not None else None


def settling_run() -> RunState[Any] | None:
    """The state of the run, if the Runner is calling its session in order to settle a write.

    It then reads the session's last items with the same arguments as a run that begins under a
    read limit, and only the caller tells the two apart.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "resume_pending_session_write":
        frame = frame.f_back
    return None if frame is None else frame.f_locals.get("run_state")


def unsettled_items(state: RunState[Any]) -> list[Any]:
    return list((getattr(state, "_pending_session_write", None) or {}).get("items", ()))


def run_items(state: RunState[Any] | None) -> list[Any]:
    """The last item of the run's input, and all that the run has made since."""
    input = ItemHelpers.input_to_new_input_list(getattr(state, "_original_input", []))[-1:]
    made = [i for i in getattr(state, "_session_items", ()) if i.type != "tool_approval_item"]
    return [*input, *(item.to_input_item() for item in made)]


def called_by_runner(wrapper: RunContextWrapper[Any]) -> bool:
    return bool(getattr(wrapper, "_session_compaction_is_automatic", True))


@functools.cache
def warn_once() -> None:
    logger.warning(
        "this version of openai-agents does not show what the model was sent, so its runs are "
        "not compacted; call AgentSession.run in place of Runner.run"
    )
