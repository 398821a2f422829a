"""Load a real store with racing calls, and audit what it kept. The model is simulated.

plan, workload    what to do
calls, station    the calls, and the host that performs them
fleet, worker     the same in other processes, which get killed and paused
ledger            what the answers promised, held against what is stored
driver            rounds of calls on each session
neighbours        a huge, a damaged and an expiring session among them
confinement       the store, with other sessions out of reach
meters, run       the figures, and the run that ties it all together
"""
