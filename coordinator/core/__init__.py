"""Every decision about a session. Pure: no I/O, no clock, no randomness of its own, no await."""
