"""Model files, prediction and its output formats. Nothing here imports torch."""
