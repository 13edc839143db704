"""Saved runs, and their ranking."""
