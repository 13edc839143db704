"""Presets, recipes and loading: one small file per model family."""
