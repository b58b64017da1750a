"""Benchmarks. Run one from the folder `tests`, as in `python -m benchmarks.heads`."""
