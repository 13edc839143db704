"""CPU kernels that do in one pass what torch does in several. Numba compiles them once for each processor."""
