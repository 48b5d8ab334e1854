"""The kernels, as functions that write LLVM vector IR for any instruction set. Only this needs Numba."""
