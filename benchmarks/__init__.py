"""Benchmarks of hearabouts. Run one from the repository root as `python -m benchmarks.GROUP.NAME`."""
