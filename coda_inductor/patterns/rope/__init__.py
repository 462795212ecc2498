"""Rotary position embeddings, known by their result and not by their spelling."""
