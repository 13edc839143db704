"""Finding, digesting and decoding image files."""
