"""What the model was sent in a bare run. `tests/agents/test_contract.py` pins how we know.

Nothing public tells a bare session what the model was finally sent, but the Runner leaves digests
of its latest exchange on the run context. If that changes, we cannot tell, and nothing is folded.
"""

import functools
import logging
from collections.abc import Callable
from typing import Any

import attrs
from agents import RunContextWrapper

from coordinator.items.bodies import Item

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


def called_by_runner(wrapper: RunContextWrapper[Any]) -> bool:
    return bool(getattr(wrapper, "_session_compaction_is_automatic", True))


@functools.cache
def warn_once() -> None:
    logger.warning(
        "this version of openai-agents does not show what the model was sent, so its runs are "
        "not compacted; call AgentSession.run in place of Runner.run"
    )
