"""Generators of the data sets that other benchmarks take as input."""
