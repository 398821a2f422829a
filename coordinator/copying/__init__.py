"""Whole sessions as exports, forks, imports and descriptions. Pure."""
