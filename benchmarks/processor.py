"""Processor time, with that of the child processes that open SQLite files."""

import time

from coordinator.stress.footprint import sqlite_children


def clock():
    """A function that gives seconds, for this process and the children that it has now.

    `/proc` counts in ticks of 10 ms. Linux also has a clock for each process, which counts
    nanoseconds; its id is made as `clock_getcpuclockid` makes it.
    """
    children = [(~pid << 3) | 2 for pid in sqlite_children()]
    return lambda: time.process_time() + sum(map(time.clock_gettime, children))
