"""Labelling rows with a saved run."""
