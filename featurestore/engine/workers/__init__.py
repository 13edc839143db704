"""Spreading a job over several processes or a Ray cluster."""
