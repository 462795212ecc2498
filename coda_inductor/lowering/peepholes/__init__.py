"""Edits of Inductor's functional graph that fold the tiny kernels around a launch of few rows into that launch."""
