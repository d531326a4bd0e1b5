"""Decoding files, streams and arrays into blocks of mono samples."""
