"""The middleware for LangChain's agents. Only this package imports `langchain`."""

from importlib.util import find_spec

from coordinator.errors import MissingExtra

if find_spec("langchain") is None:
    raise MissingExtra("langchain")

from coordinator.langchain.middleware import CompactionMiddleware

__all__ = ["CompactionMiddleware"]
