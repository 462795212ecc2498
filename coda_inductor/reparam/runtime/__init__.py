"""How a region reaches autograd and the kernels."""
