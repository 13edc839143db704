"""Running a model in torch: packing, kernels, pooling, and the check of each fast path."""
