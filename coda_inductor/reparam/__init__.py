"""What equals a match: regions of GEMM-epilogue programs, forward and backward, and the rewrite that inserts them."""
