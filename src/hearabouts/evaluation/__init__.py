"""Metrics and confidence intervals, for a model or for any system's predictions."""
