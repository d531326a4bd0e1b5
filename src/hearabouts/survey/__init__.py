"""A report on an archive without labels: what was heard, when and where, and the recorders' health."""
