"""Readers of published fact-checking datasets, in the layouts of their archives."""
