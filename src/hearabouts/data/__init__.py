"""Load, split, validate and download data sets."""
