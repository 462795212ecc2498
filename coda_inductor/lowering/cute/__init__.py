"""Hopper kernels in CuTe DSL: one persistent, warp-specialised mainloop, and any program as its epilogue."""
