"""Files on disk: atomic writes, output paths and the cache."""
