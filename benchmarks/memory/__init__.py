"""What a session still knows after its history was summarised: `python -m benchmarks.memory`."""
