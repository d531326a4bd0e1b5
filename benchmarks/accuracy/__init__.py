"""Benchmarks of accuracy, calibration and statistical error rates."""
