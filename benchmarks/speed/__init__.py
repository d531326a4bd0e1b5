"""Benchmarks of run time and peak memory."""
