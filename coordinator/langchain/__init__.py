"""The middleware for LangChain's agents. Only this package imports `langchain`.

Of sibling sub-agents that begin alike, the first keeps its session from turn to turn, and each
other one gets a new session. A reply's `response_metadata` gets two fields. `coordinator_history`
names the history that recall may answer from; if another run has replaced that, the model is told
to ask again. `coordinator_window` tells which thinking is still valid, and restarts a
`use_previous_response_id` chain at each summary.
"""

from importlib.util import find_spec

from coordinator.errors import MissingExtra

if find_spec("langchain") is None:
    raise MissingExtra("langchain")

from coordinator.langchain.middleware import CompactionMiddleware

__all__ = ["CompactionMiddleware"]
