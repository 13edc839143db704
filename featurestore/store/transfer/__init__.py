"""`import` and `dump`."""
