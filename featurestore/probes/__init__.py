"""Classifiers of vectors."""
