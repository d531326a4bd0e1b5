"""Labeling an archive segment by segment, and fitting a head to the labels."""
