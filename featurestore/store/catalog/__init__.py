"""What names versions of datasets and features: refs, tags, runs, the log and model settings."""
