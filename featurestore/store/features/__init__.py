"""Versions of features: writing, reading, and reusing their vectors."""
