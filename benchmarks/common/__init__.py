"""Code that several groups of benchmarks share."""
