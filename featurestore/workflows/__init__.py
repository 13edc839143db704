"""Jobs that need both a model and a probe."""
