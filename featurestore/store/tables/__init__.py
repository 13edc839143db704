"""Versions of datasets: publishing and opening their tables."""
