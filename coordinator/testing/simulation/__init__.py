"""Deterministic simulation: the production host under faults, judged by an independent checker.

    runner, cluster, scenario, world, clock                one run, chosen by one seed
    process, machine, disk, compactor                      a real host, and the faults around it
    client, visit, turns, asking, framework, following     the workload
    conversation, apis, streams, refusals                  the user, the filter and the model
    history, names, tally                                  what was seen
    checker, linearizability, model, folds, shown, rivals  the verdict

Needs the extra `trio`.

A trace's columns are the tick, the host and the session. `open` starts a turn, `write` is one of
its writes, and `!` marks a fault. A commit shows the window, with the checkpoint in brackets.
`run_seed(seed).history.trace()` gives the whole trace. Its names begin so:

    u, t, p  user      a  assistant    d  developer         r  reasoning
    c        call      o  output       x  a made-up result  n  our notice
    S        summary   k  pin          u1'2 is a form that a filter gave to u1
"""

from coordinator.testing.simulation.history import Violation
from coordinator.testing.simulation.runner import Result, run_seed
from coordinator.testing.simulation.tally import tabulate

__all__ = ["Result", "Violation", "run_seed", "tabulate"]
