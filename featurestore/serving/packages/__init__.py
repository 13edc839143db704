"""A run and its encoders in one folder, which needs no store."""
