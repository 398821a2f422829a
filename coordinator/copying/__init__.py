"""Whole sessions as exports, forks and imports. Pure."""
