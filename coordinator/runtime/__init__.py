"""The machinery of an open host: tasks, mailboxes and trips to the store. It decides nothing."""

from coordinator.runtime.environment import Runtime

__all__ = ["Runtime"]
