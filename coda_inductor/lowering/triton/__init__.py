"""Triton kernels: `tiling` plans one, `kernel` and `epilogue` write it, `compiler` builds it, `launch` runs it."""
