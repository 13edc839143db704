"""Bytes in a folder or on S3: Zarr arrays, sealed documents and the publish protocol."""
