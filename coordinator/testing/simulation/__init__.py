"""Deterministic simulation: the production host under faults, judged by an independent checker.

    runner, cluster, scenario, world, clock                one run, chosen by one seed
    process, machine, disk, compactor                      a real host, and the faults around it
    client, visit, turns, asking, framework, following     the workload
    conversation, apis, streams, refusals                  the user, the filter and the model
    history, names, tally                                  what was seen
    checker, linearizability, model, folds, shown, rivals  the verdict

Needs the extra `trio`.
"""

from coordinator.testing.simulation.history import Violation
from coordinator.testing.simulation.runner import Result, run_seed
from coordinator.testing.simulation.tally import tabulate

__all__ = ["Result", "Violation", "run_seed", "tabulate"]
