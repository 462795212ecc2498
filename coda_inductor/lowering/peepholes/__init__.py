"""Edits of Inductor's functional graph that spare launches and traffic around the fused kernels."""
