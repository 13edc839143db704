"""The numerical work of the linear probes, in NumPy and SciPy."""
