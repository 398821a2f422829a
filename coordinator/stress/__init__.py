"""Load a real store with racing calls, and audit what it kept. The model is simulated.

plan, workload    what to do
calls, station    the calls, and the host that performs them
fleet, worker     the same in other processes, which get killed and paused
ledger            what the answers promised, held against what is stored
driver            rounds of calls on each session
neighbours        a huge, a damaged and an expiring session among them
confinement       the store, with other sessions out of reach
meters, run       the figures, and the run that ties it all together

It is a test, not a benchmark. Callers never rest, so latencies are mostly queueing, and throughput
includes the simulated service and the audit. A fifth of the turns go through the `openai` client,
or 1% in a soak, and the others record a ready-made response. On a database that the user names, a
run writes only under its own random prefix, and leaves its sessions there.

The audit counts these violations:

    lost        an acknowledged item is not in the transcript, or neither shown nor folded
    doubled     an item is there twice, though a question may be both folded and shown
    revived     a cleared, popped or refused item is in the transcript, window or a summary
    paid twice  two summaries began at one item, in a round without pops or faults
    errors      a call failed, unless a clear or a pop ended its turn, or a request was refused

A write that raced a clear, or whose worker was killed, may be present once or absent, but not in
part. The order of items is not audited.
"""
