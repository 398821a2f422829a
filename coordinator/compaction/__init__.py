"""Compactors, and the tasks that call them on behalf of sessions."""
