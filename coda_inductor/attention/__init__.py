"""A mask's structure, and which of PyTorch's attention kernels serves it."""
