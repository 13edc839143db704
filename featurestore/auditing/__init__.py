"""What could make a dataset's scores mislead."""
