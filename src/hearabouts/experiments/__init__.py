"""Experiments that train and evaluate several models, or run the whole workflow."""
