"""Run with `python -m benchmarks`. The method is in docs/contributing/benchmarks.md."""
