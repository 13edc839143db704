"""NF4, int8 and FP8 layers."""
