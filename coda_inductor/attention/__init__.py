"""Attention in any spelling, the structure of its mask, and which kernel serves it."""
