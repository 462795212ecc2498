"""The second lowering: cuBLAS for the products, and the epilogue as a Triton pass."""
