"""Readers, the library and its datasets, layouts and results."""
