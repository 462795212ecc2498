"""How a program runs: the choice of kernel family, the custom op, and the Triton and CuTe DSL kernels."""
