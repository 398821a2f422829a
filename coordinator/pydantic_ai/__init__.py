"""The capability for pydantic-ai's agents. Only this package imports `pydantic_ai`."""

from importlib.util import find_spec

from coordinator.errors import MissingExtra

if find_spec("pydantic_ai") is None:
    raise MissingExtra("pydantic-ai")

from coordinator.pydantic_ai.capability import BackgroundCompaction

__all__ = ["BackgroundCompaction"]
