"""The check that a fast path equals one row at a time, and the runner that falls back when it doesn't."""
