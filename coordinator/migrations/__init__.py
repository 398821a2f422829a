"""Bring a database of an earlier format up to date, as a host opens it."""

from coordinator.migrations.opening import open_store

__all__ = ["open_store"]
