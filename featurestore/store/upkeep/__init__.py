"""`verify`, `gc` and `rm`."""
