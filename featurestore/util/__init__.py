"""Plumbing that knows nothing of datasets, stores or models."""
