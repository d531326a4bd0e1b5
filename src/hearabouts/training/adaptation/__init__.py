"""Fitting a saved model to a new device, without its training data."""
