"""Running an export with neither torch nor transformers: its rows are prepared by steps that were saved with it."""
