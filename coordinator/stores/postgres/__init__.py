"""The PostgreSQL store."""

from coordinator.stores.postgres.store import PostgresStore

__all__ = ["PostgresStore"]
